"""Replaying a decoding step as a CUDA graph, which takes the host out of it."""

import atexit
import weakref
from collections.abc import Callable

import torch

_recorded: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


@atexit.register  # which runs before the process groups are closed, as that was registered earlier
def _release() -> None:
    """NCCL cannot close a communicator while a graph holds one of its collectives."""
    for graph in list(_recorded):
        graph.reset()


class GraphRecorder:
    """Records graphs into one memory pool, since no two of them run at once."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._newest: torch.cuda.CUDAGraph | None = None  # a pool lasts only while one of its graphs does

    def run_and_record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` once, which also warms it up. Returns a function that runs it again on the same memory."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
            # `torch.cuda.graph` would empty the allocator's cache, and be upset by NCCL's watchdog thread.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._newest = graph
        _recorded.add(graph)
        return graph.replay
