"""Each back end's kernels, against their formulas in fp64. With no GPU, Triton's run in its interpreter."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import engines
import pytest
import torch
from dense import noise
from transformers.activations import ACT2FN

import nemo_rl
from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.activations import ACTIVATIONS
from nemo_rl.engine.kernels.attention import DecodeStep
from nemo_rl.engine.model.attention import apply_rope
from nemo_rl.engine.model.mlp import glu
from nemo_rl.models.budgets import BLOCK_TOKENS
from nemo_rl.types.sampler import random_seeds

ROTATIONS = [(40, 64, 64), (3, 8, 8), (5, 80, 20), (9, 96, 96), (1, 256, 256)]  # heads, their size, the part rotated


@pytest.fixture(params=["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "interpreted":
        request.getfixturevalue("as_on_a_gpu")
    torch.manual_seed(0)
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


def assert_same(ours, formula, *inputs):
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, want = ours(*inputs), formula(*exact)
    grad = torch.randn_like(found)
    grads = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(want, exact, grad.double())
    torch.testing.assert_close((found, *grads[0]), tuple(x.float() for x in (want, *grads[1])))


@pytest.mark.parametrize("rows", [1, 37])  # one row's halves are contiguous, which selects other kernels
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gated_activation(name, rows, device):
    function = ACT2FN["gelu_pytorch_tanh" if name == "gelu_tanh" else name]
    for width in (48, 1100):
        x = torch.randn(rows, 2 * width, device=device, requires_grad=True)
        assert_same(lambda x: glu(x, ACTIVATIONS[name]), lambda x: function(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], x)


@pytest.mark.parametrize(("heads", "size", "turned"), ROTATIONS)
def test_rope(heads, size, turned, device):
    """On some heads of a wider tensor, as in a layer. The formula is a product of complex numbers."""
    x, angles = torch.randn(7, heads + 2, size, device=device), torch.randn(7, 1, turned // 2, device=device)
    cos, sin = torch.cat([angles.cos()] * 2, 2), torch.cat([-angles.sin(), angles.sin()], 2)

    def formula(x):
        z = torch.complex(*x[:, :heads, :turned].chunk(2, 2)) * (1j * angles.double()).exp()
        return torch.cat([z.real, z.imag, x[:, :heads, turned:]], 2)

    assert_same(lambda x: apply_rope(x[:, :heads], cos, sin), formula, x.requires_grad_())


@pytest.mark.parametrize("width", [5, 9001])  # the second takes several blocks
@pytest.mark.parametrize("biased", [False, True])
def test_the_statistics_of_logits_and_their_gradient(width, biased, device):
    """The last label is in another tile."""
    logits, bias = 4 * torch.randn(4, width, device=device), torch.randn(width, device=device) if biased else None
    labels, grads = torch.tensor([0, width // 2, width - 1, width], device=device), torch.randn(4, 3, device=device)
    exact = logits.double().requires_grad_()
    z = (exact + (bias if biased else 0)) / 0.7
    entropy = torch.distributions.Categorical(logits=z).entropy()
    at_label = (z * (torch.arange(width, device=device) == labels[:, None])).sum(1)
    want = torch.stack([at_label, z.logsumexp(1), entropy], 1)
    peak, mass, moment, picked = kernels.on(device).logit_statistics(logits, bias, 1 / 0.7, labels, True)
    torch.testing.assert_close(torch.stack([picked, peak + mass.log(), mass.log() - moment / mass], 1), want.float())
    about = torch.cat([torch.stack([want[:, 1], want[:, 1] - entropy], 1).detach().float(), grads], 1)
    found = kernels.on(device).logit_gradient(logits.clone(), bias, 1 / 0.7, labels, about, True, torch.float32)
    torch.testing.assert_close(found, torch.autograd.grad(want, exact, grads.double())[0].float())


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.9, 0.999])
@pytest.mark.parametrize("size", [5, 50_257])
def test_top_p_keeps_the_fewest_tokens_that_make_up_its_fraction(top_p, size, device):
    """From flat rows to sharp ones, the first with ties. The margin is the rounding of a sum in fp32."""
    logits = torch.randn(6, size + 3) * torch.tensor([1, 0, 0.1, 1, 5, 100])[:, None]
    logits[0].round_()
    mass = (logits - logits[:, :size].amax(1, keepdim=True)).exp().to(device)[:, :size]
    least, shares = kernels.on(device).top_p_threshold(mass, top_p), mass.double() / mass.double().sum(1, keepdim=True)
    assert (mass == least).any(1).all()
    assert ((shares * (mass >= least)).sum(1) > top_p - 1e-6).all()
    assert ((shares * (mass > least)).sum(1) < top_p + 1e-6).all()


@pytest.mark.parametrize(
    ("rows", "length", "heads", "kv_heads", "size", "window"),
    [
        (70, 300, 32, 8, 64, None),
        (7, 3000, 14, 2, 128, None),  # so few that each row's past is split into parts
        (7, 3000, 4, 4, 80, 1100),
        (9, 100, 40, 1, 256, 7),
        (4, 9, 2, 1, 8, 1),
    ],
)
def test_a_decoding_steps_attention(rows, length, heads, kv_heads, size, window, device):
    """Blocks lie in any order, and all that the kernel should not read is NaN. The interpreter has no bf16.

    After the first four rows come groups of 1, 2, 3... rows that have one prompt.
    """
    dtype, margin = (torch.bfloat16, 2**-8) if device.type == "cuda" else (torch.float32, 1e-5)
    positions = torch.tensor([length - 1, length // 2, length // 3, 0, *torch.randint(length, (rows - 4,))])
    slots, blocks = torch.randperm(rows), -(-length // BLOCK_TOKENS)
    table = torch.randperm(rows * blocks).view(rows, blocks)
    new = torch.randn(rows, heads + 2 * kv_heads, size).to(device, dtype).split([heads, kv_heads, kv_heads], 1)
    past = torch.randn(2, rows, blocks * BLOCK_TOKENS, kv_heads, size).to(device, dtype)
    members, shared = torch.zeros(2, rows, dtype=torch.int64)
    for group in torch.arange(4, rows).tensor_split(torch.arange(1, 12).cumsum(0))[1:]:
        if len(group) > 1:
            members[group], shared[group] = torch.arange(len(group)), (prompt := positions[group].min())
            past[:, group, :prompt] = past[:, group[:1], :prompt]
    past[:, torch.arange(past.shape[2]) >= positions[:, None]] = torch.nan
    indices = (table[slots, :, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten(1)
    cache = past.flatten(1, 2)[:, indices.flatten().argsort()]
    addresses = torch.tensor([x.data_ptr() for x in cache])
    inputs = (x.to(device) for x in (addresses, table.int(), slots, positions, members, shared))
    step = DecodeStep(cache, *inputs, length, [window])
    found = kernels.on(device).decode_attention(step)(0, *new, None)
    for row, position in enumerate(positions.tolist()):
        past[:, row, position] = torch.stack([new[1][row], new[2][row]])
        assert torch.equal(cache[:, indices[row, position]], past[:, row, position])
        seen = past[:, row, : position + 1][:, -(window or length) :]
        key, value = seen.double().repeat_interleave(heads // kv_heads, 2)
        weights = (torch.einsum("hd,thd->ht", new[0][row].double(), key) / size**0.5).softmax(1)
        want = torch.einsum("ht,thd->hd", weights, value)
        assert (found[row] - want).norm() <= margin * want.norm()


@pytest.mark.parametrize(("heads", "queries", "size"), [(24, 16, 128), (4, 3, 6)])
def test_the_norms_of_the_heads_with_rope(heads, queries, size, device):
    x, gains = torch.randn(5, heads + 2, size, device=device)[:, :heads], torch.randn(2, size, device=device)
    angles = torch.randn(5, 1, size // 2, device=device)
    cos, sin = torch.cat([angles.cos()] * 2, 2), torch.cat([-angles.sin(), angles.sin()], 2)

    def formula(x, gains):
        normed = x / (x.square().mean(2, True) + 0.1).sqrt() * gains[[0] * queries + [1] * (heads - queries)]
        z = torch.complex(*normed.chunk(2, 2)) * (1j * angles.double()).exp()
        return torch.cat([z.real, z.imag], 2)

    def ours(x, gains):
        return kernels.on(device).head_norms_and_rope(x, list(gains), queries, 0.1, cos, sin)

    assert_same(ours, formula, x.requires_grad_(), gains.requires_grad_())


@pytest.mark.parametrize("size", [7, 512, 5003])
def test_a_sample_is_the_winner_of_the_race_between_blocks_and_then_within_one(size, device):
    logits, seeds, positions = (
        3 * torch.randn(20, size + 3, device=device)[:, :size],
        random_seeds((0,), 20),
        range(0, 2000, 100),
    )
    want, width = [], min(size, 256)
    for chances, seed, position in zip((logits.double() / 0.7).softmax(1).tolist(), seeds, positions, strict=True):
        first = max(
            range(0, size, 256), key=lambda n: sum(chances[n : n + 256]) / noise(seed, position, width + n // 256)
        )
        token = max(range(first, min(size, first + 256)), key=lambda n: chances[n] / noise(seed, position, n - first))
        want.append((token, math.log(chances[token])))
    tokens, logprobs = kernels.on(device).sample(logits, 0.7, *torch.tensor([seeds, positions], device=device))
    assert tokens.tolist() == [token for token, _ in want]
    assert logprobs.tolist() == pytest.approx([logprob for _, logprob in want], abs=1e-5)


def test_logits_that_are_not_finite_give_a_token_and_a_logprob_that_shows_it(device):
    logits, zeros = torch.randn(2, 700, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    logits[0], logits[1, 3] = torch.nan, torch.inf
    tokens, logprobs = kernels.on(device).sample(logits, 1.0, zeros, zeros)
    assert logprobs.isnan().all() and set(tokens.tolist()) <= set(range(700))


# The shared memory that a block may have. GPUs of compute capability 8.6 and 8.9 have less than an A100.
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 99), (90, 227)])
def test_every_triton_kernel_compiles(capability, shared_kib, tmp_path):
    script = Path(engines.__file__).with_name("compile_kernels.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = json.loads(subprocess.check_output([sys.executable, script, str(capability)], env=env))
    source = "".join(path.read_text() for path in Path(nemo_rl.__file__).parent.rglob("*.py"))
    launched = {name for name in re.findall(r"@triton.jit.*?\ndef (\w+)", source, re.S) if f"{name}[" in source}
    assert {kernel["name"] for kernel in compiled} == launched
    assert all(kernel["wide_loads"] for kernel in compiled if kernel["name"] == "_attend")
    assert all(x["capability"] == capability and x["bytes"] and x["shared"] <= shared_kib << 10 for x in compiled)
