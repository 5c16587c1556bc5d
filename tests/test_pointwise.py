"""Backward passes that are written out, against autograd on the formula in fp64."""

from types import SimpleNamespace

import pytest
import torch
from transformers.activations import ACT2FN

from nemo_rl.mcore.pointwise import ACTIVATIONS, Norm, rotate

ROTATIONS = [(40, 64, 64), (3, 8, 8), (5, 80, 20), (9, 96, 96), (1, 256, 256)]  # heads, their size, the part turned


def assert_same(ours, formula, *inputs):
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, want = ours(*inputs), formula(*exact)
    grad = torch.randn_like(found)
    grads = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(want, exact, grad.double())
    torch.testing.assert_close((found, *grads[0]), tuple(x.float() for x in (want, *grads[1])))


def assert_gated(name, rows, device):
    torch.manual_seed(0)
    function = ACT2FN["gelu_pytorch_tanh" if name == "gelu_tanh" else name]
    for width in (48, 1100):
        x = torch.randn(rows, 2 * width, device=device, requires_grad=True)
        assert_same(ACTIVATIONS[name].gate, lambda x: function(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], x)


def assert_rotated(heads, size, turned, device):
    """On some heads of a wider tensor, as in a layer. The formula is a product of complex numbers."""
    torch.manual_seed(0)
    x, angles = torch.randn(7, heads + 2, size, device=device), torch.randn(7, 1, turned // 2, device=device)
    cos, sin = torch.cat([angles.cos()] * 2, 2), torch.cat([-angles.sin(), angles.sin()], 2)

    def formula(x):
        z = torch.complex(*x[:, :heads, :turned].chunk(2, 2)) * (1j * angles.double()).exp()
        return torch.cat([z.real, z.imag, x[:, :heads, turned:]], 2)

    assert_same(lambda x: rotate(x[:, :heads], cos, sin), formula, x.requires_grad_())


@pytest.mark.parametrize("rows", [1, 37])  # one row's halves are contiguous, which selects other kernels
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gated_activation(name, rows):
    assert_gated(name, rows, "cpu")


@pytest.mark.parametrize("shape", ROTATIONS)
def test_the_rotation(shape):
    assert_rotated(*shape, "cpu")


@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
def test_the_root_mean_square_norm(size):
    torch.manual_seed(0)
    norm = Norm(SimpleNamespace(normalization="RMSNorm", params_dtype=torch.float32, sequence_parallel=False), 24, 0.1)
    torch.nn.init.normal_(norm.weight)
    x = (size * torch.randn(9, 24)).requires_grad_()
    assert_same(lambda x, _: norm(x), lambda x, w: w * x / (x.square().mean(1, True) + 0.1).sqrt(), x, norm.weight)
