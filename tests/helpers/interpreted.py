"""The GPU's back end on a CPU: Triton's interpreter, bursts of decoding, and stand-ins for CUDA graphs."""

from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.engine.kernels.cuda.fused import TritonKernels
from nemo_rl.engine.kernels.interface import Kernels, has_grouped_mm

_HOST_READS = {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}


class NoHostReads(TorchDispatchMode):
    """A CUDA graph cannot hold an operation that waits for the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in _HOST_READS
        return function(*args, **kwargs or {})


class InterpretedKernels(TritonKernels):
    """All that needs CUDA itself is the plain form."""

    upload, download, offloaded = Kernels.upload, Kernels.download, Kernels.offloaded
    kv_cache_bytes, take_peak_bytes = Kernels.kv_cache_bytes, Kernels.take_peak_bytes
    recorded = replays = 0

    def can_record_experts(self, dtype, *widths):
        return has_grouped_mm(dtype, *widths)

    def graph_recorder(self):
        def run_and_record(step):
            """As in a graph, the step is given nothing new: all that changes must be in its buffers."""

            def replay():
                self.replays += 1
                with NoHostReads():
                    step()

            step()
            self.recorded += 1
            return replay

        return run_and_record
