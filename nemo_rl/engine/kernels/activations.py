"""The activation functions, each with its derivative."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # takes the output's gradient and the input, and fills `grad_input`


ACTIVATIONS = {
    "gelu": Activation(functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(*(partial(f, approximate="tanh") for f in (functional.gelu, _aten.gelu_backward))),
    "relu": Activation(functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "silu": Activation(functional.silu, _aten.silu_backward),
}
