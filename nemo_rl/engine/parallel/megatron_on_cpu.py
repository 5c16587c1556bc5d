"""What Megatron, which assumes CUDA, needs in order to run on a CPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from nemo_rl.engine.parallel import gloo


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(self._module, name)
        return value


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: factory(*args, **kwargs | {"device": "cpu"})


_TORCH = _Overlay(
    torch,
    zeros=_on_cpu(torch.zeros),
    tensor=_on_cpu(torch.tensor),
    distributed=_Overlay(dist, all_reduce=gloo.all_reduce),
    cuda=_Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda *_: None,
        current_stream=lambda *_: torch.cpu.current_stream(),
        is_current_stream_capturing=lambda: False,
    ),
)
_STAND_INS = {  # a name in Megatron's modules: what it has, and what a CPU gets
    "torch": (torch, _TORCH),
    "dist_all_gather_func": (dist.all_gather_into_tensor, gloo.all_gather),
    "dist_reduce_scatter_func": (dist.reduce_scatter_tensor, gloo.reduce_scatter),
}


def adapt(device: torch.device) -> None:
    """Give Megatron's modules, and no others, the `torch` and the collectives that suit the device."""
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("megatron.core")]
    for names in modules:
        for name, choices in _STAND_INS.items():
            if names.get(name) in choices:
                names[name] = choices[device.type == "cpu"]


@contextmanager
def building(device: torch.device) -> Iterator[None]:
    """Covers two tensor methods that Megatron calls while it builds a model and its optimizer."""
    if device.type != "cpu":
        yield
        return
    tensor: Any = torch.Tensor
    true_type = tensor.type

    def cuda_type(self: torch.Tensor, *args: Any) -> Any:
        return true_type(self, *args) if args else f"torch.cuda.{true_type(self).rpartition('.')[2]}"

    tensor.cuda, tensor.type = lambda self: self, cuda_type
    try:
        yield
    finally:
        del tensor.cuda, tensor.type


def config_options(device: torch.device) -> dict[str, Any]:
    """For Megatron's `TransformerConfig`."""
    return {"use_cpu_initialization": device.type == "cpu"}
