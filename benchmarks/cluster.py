"""What a GRPO step costs the host of one rank in a large world, under the `70b` layout.

The rank is real: the one of the first replica that computes the loss and reports results. Its peers are simulated
beneath `torch.distributed`, and send what real ones would. The model's passes are left out, those of decoding too: the
sampler gives ready-made completions, and a micro-batch's log-probs are zeros.
"""

import gc
import pickle
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import preparing
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import append_rows

import nemo_rl
from nemo_rl.data.rows import Row
from nemo_rl.engine.parallel.topology import Topology
from nemo_rl.engine.train.policy import MegatronPolicy
from nemo_rl.models.layout import Layout
from nemo_rl.models.spec import MemoryChoice, ModelSpec
from nemo_rl.run.stopwatch import Stopwatch
from nemo_rl.types.context import RunContext
from nemo_rl.types.sampler import Completion, Request

TENSOR, PIPELINE, GROUP, PROMPT, LONGEST = 8, 4, 16, 1000, 32768


class World:
    """Every rank but one. Prompts are equally long, so replica r decodes the groups r, r + replicas, and so on."""

    def __init__(self, ranks: int, completions: int, mean_length: int, vocabulary: int) -> None:
        self.size, self.replicas = ranks, ranks // (TENSOR * PIPELINE)
        self.rank = ranks - ranks // PIPELINE
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(0, 0.7, completions)
        for _ in range(9):  # until the mean holds with the longest truncated
            lengths = np.minimum(lengths * mean_length / lengths.mean(), LONGEST)
        self.lengths = lengths.astype(int).clip(1)
        self.ids = rng.integers(2, vocabulary, LONGEST, np.int32)
        self.prompts = rng.integers(2, vocabulary, (completions // GROUP, PROMPT), np.int32)
        self.received: Counter[str] = Counter()

    def requests_of(self, rank: int) -> np.ndarray:
        """Those that a rank reports."""
        replica, tensor_rank = divmod(rank - self.rank, TENSOR)
        numbers = np.arange(len(self.lengths)).reshape(-1, GROUP)
        return numbers[replica :: self.replicas].ravel() if replica >= 0 and not tensor_rank else numbers[:0, 0]

    def sizes(self, requests: np.ndarray) -> np.ndarray:
        """Of the arrays that are being shared: one for each token, or a single finish reason."""
        return np.ones_like(requests) if self._dtype == np.int8 else self.lengths[requests]

    def value_of(self, rank: int, own: Any) -> Any:
        if isinstance(own, tuple) and isinstance(own[-1], str):  # the sizes of flat arrays
            self._dtype, requests = np.dtype(own[-1]), self.requests_of(rank)
            return (len(requests), int(self.sizes(requests).sum()), own[-1]) if len(requests) else None
        if isinstance(own, dict) and self.rank in own:  # the rewards of its groups
            return {rank: own[self.rank]}
        return own

    def all_gather_object(self, values: list[Any], own: Any, group: Any = None) -> None:
        payloads = [pickle.dumps(self.value_of(rank, own)) for rank in range(self.size)]
        self.received["objects"] += (self.size - 1) * max(map(len, payloads))  # each is padded to the largest
        values[:] = map(pickle.loads, payloads)

    def broadcast(self, tensor: torch.Tensor, source: int, group: Any, async_op: bool) -> Any:
        if source != self.rank:
            self.received["tensors"] += tensor.nbytes
            requests = self.requests_of(source)
            sizes = self.sizes(requests)
            if tensor.dim() == 2:
                tensor.numpy()[:] = np.stack([requests, sizes], 1)
            elif tensor.dtype == torch.int32:
                np.concatenate([self.ids[:size] for size in sizes], out=tensor.numpy())
            else:
                tensor.fill_(1)
        return SimpleNamespace(wait=lambda: None)

    def rows(self) -> list[Row]:
        """As rank 0 broadcasts them."""
        payload = pickle.dumps([Row("a" * 4 * PROMPT, "a" * 4 * PROMPT, prompt) for prompt in self.prompts])
        self.received["objects"] += len(payload)
        return pickle.loads(payload)

    @contextmanager
    def sampler(self, *_: Any) -> Iterator[Any]:
        """Every request is finished as soon as it is made."""
        lengths, done = iter(self.lengths[self.requests_of(self.rank)]), list[tuple[int, Completion]]()

        def submit(request: Request) -> None:
            length = next(lengths)
            done.append((request.episode, Completion(self.ids[:length].copy(), np.full(length, -1, np.float32), "eos")))
            sampler.busy = True

        def advance() -> list[tuple[int, Completion]]:
            sampler.busy = False
            return done

        yield (
            sampler := SimpleNamespace(
                busy=False, passes=0, submit=submit, advance=advance, release=lambda _: None, finish=lambda: None
            )
        )

    @property
    def payload_bytes(self) -> int:
        """What this rank needs of the others: an id and a log-prob for each token that they sampled, and the rows."""
        tokens = self.lengths.sum() - self.lengths[self.requests_of(self.rank)].sum()
        return int(8 * tokens + 2 * self.prompts.nbytes)

    def join(self, stack: ExitStack) -> None:
        fake_world(stack, self.rank, self.size)
        stand_ins = {
            "torch.distributed.all_gather_object": self.all_gather_object,
            "torch.distributed.broadcast": self.broadcast,
            "nemo_rl.engine.generate.sampler.Decoder.open": self.sampler,
            "nemo_rl.engine.train.schedule.get_forward_backward_func": lambda *_: _schedule_with_no_model,
        }
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))


def fake_world(stack: ExitStack, rank: int, size: int) -> None:
    """Process groups whose collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    new_group = dist.new_group

    def own_subgroup(groups: list[list[int]], *_: Any) -> list[Any]:
        return [new_group(next(group for group in groups if rank in group))]

    stack.enter_context(patch.object(dist, "new_group", lambda ranks=None, **_: new_group(ranks)))
    stack.enter_context(patch.object(dist, "new_subgroups_by_enumeration", own_subgroup))


def _schedule_with_no_model(forward_step_func: Any, data_iterator: Any, num_microbatches: int, **_: Any) -> list[Any]:
    def model(micro_batch: Any, _: int) -> dict[str, torch.Tensor]:
        return {name: torch.zeros(len(micro_batch.labels), requires_grad=True) for name in ("logprobs", "entropy")}

    results = []
    for _ in range(num_microbatches):
        loss, read = forward_step_func(data_iterator, model)
        loss.backward()
        results.append(read(loss)[2])
    return results


def measure(ranks: int, completions: int, mean_length: int, home: Path) -> dict[str, Any]:
    """The second of two steps is timed."""
    heads = {"num_attention_heads": TENSOR, "num_key_value_heads": TENSOR, "head_dim": 8}
    model = preparing.make_model(home, num_hidden_layers=PIPELINE, max_position_embeddings=PROMPT + LONGEST, **heads)
    decoded: list[int] = []

    def reward(outputs: list[str]) -> list[int]:
        decoded.append(len(outputs))
        return [len(output) % 2 for output in outputs]

    algorithm = nemo_rl.GRPO(model, reward_fn=reward, group_size=GROUP, generation={"max_new_tokens": LONGEST})
    world, device = World(ranks, completions, mean_length, len(algorithm.encoder.tokenizer)), torch.device("cpu")
    with ExitStack() as stack:
        world.join(stack)
        topology, timer = Topology(Layout(TENSOR, PIPELINE, True), device), Stopwatch(device)

        def build(spec: ModelSpec) -> MegatronPolicy:
            return MegatronPolicy(spec, topology, torch.float32, MemoryChoice(8192), 0, timer)

        run = RunContext(0, None, 2, 2, False, device, torch.float32, topology.layout, topology.world, timer, build)
        algorithm.join(run, None)
        algorithm.trainer = SimpleNamespace(global_step=0)
        algorithm.configure_model()
        gc.freeze()  # as the command line does
        for _ in range(2):
            world.received.clear()
            began = time.perf_counter()
            metrics = algorithm._run_step(world.rows())
            seconds = time.perf_counter() - began
    assert metrics["train/updates"] == 1 and metrics["train/episodes"] == completions
    return {
        "seconds": seconds,
        "mean_length": metrics["rollout/length"],
        "decoded": decoded[-1],
        "received": world.received.total(),
        "payload": world.payload_bytes,
    }


def main(ranks: int, completions: int, mean_length: int, run: Path) -> None:
    append_rows(run / "metrics.jsonl", [measure(ranks, completions, mean_length, run / "model")])
    signal.pause()  # so that its memory can be read
