"""What surrounds FlashAttention. On a CPU its two operators are replaced by their formulas."""

from itertools import pairwise

import engines
import numpy as np
import pytest
import torch

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.cuda import flash
from nemo_rl.engine.train.packing import pack
from nemo_rl.types.episode import Episode


def scores_of(query, key, query_starts, key_starts, causal, left):
    """[heads, queries, keys], with minus infinity where a query may not look."""
    allowed = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (top, bottom), (first, end) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        behind = torch.arange(end - (bottom - top), end)[:, None] - torch.arange(first, end)
        allowed[top:bottom, first:end] = ((behind >= 0) | (not causal)) & (
            behind <= (len(key) if left is None else left)
        )
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / query.shape[2] ** 0.5
    return scores.masked_fill(~allowed, -torch.inf)


def forward(query, key, value, *arguments, window_size_left=None, **_):
    scores = scores_of(query, key, *arguments[:2], arguments[5], window_size_left)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(2), value.repeat_interleave(2, 1))
    return output, scores.logsumexp(2), torch.empty(0), torch.empty(0), torch.empty(0)


def backward(grad, query, key, value, output, normalizers, *arguments, window_size_left=None, **_):
    """As in the paper, the probabilities come from the given normalizers, and their correction from the output."""
    chances = (scores_of(query, key, *arguments[:2], arguments[5], window_size_left) - normalizers[:, :, None]).exp()
    for_chances = torch.einsum("qhd,khd->hqk", grad, value.repeat_interleave(2, 1))
    for_scores = chances * (for_chances - (grad * output).sum(2).T[:, :, None]) / query.shape[2] ** 0.5
    shared = [torch.einsum("hqk,qhd->khd", *pair) for pair in ((for_scores, query), (chances, grad))]
    for_query = torch.einsum("hqk,khd->qhd", for_scores, key.repeat_interleave(2, 1))
    return for_query, *(x.unflatten(1, (-1, 2)).sum(2) for x in shared)


@pytest.fixture
def operators():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def by_formula(segments, window, query, key, value, sinks=None):
    outputs = []
    for segment in segments:
        sizes = [0, len(segment.tokens)], [0, segment.num_keys]
        scores = scores_of(query[segment.tokens], key[segment.keys], *sizes, True, window and window - 1)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], 2)
        chances = scores.softmax(2)[:, :, : segment.num_keys]
        outputs.append(torch.einsum("hqk,khd->qhd", chances, value[segment.keys].repeat_interleave(2, 1)))
    return torch.cat(outputs)


def ours_and_wanted(episodes, window, has_sinks, device, dtype, size):
    """Each is the output, and the gradients of the queries, keys, values and any sinks."""
    torch.manual_seed(0)
    packed = pack(episodes).sequence
    shapes = [(packed.length, heads, size) for heads in (4, 2, 2)] + [(4,)] * has_sinks
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().cpu().float().requires_grad_() for x in inputs]
    attention = flash.FlashAttention(packed.segments, window, kernels.on(inputs[0].device).upload, cudnn=not has_sinks)
    grad = torch.randn_like(inputs[0])
    return [
        [x.cpu().float() for x in (output, *torch.autograd.grad(output, leaves, grad.to(output)))]
        for output, leaves in ((attention(*inputs), inputs), (by_formula(packed.segments, window, *exact), exact))
    ]


KINDS = [(None, False), (None, True), (9, False), (9, True)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "has_sinks"), KINDS)
def test_shared_prefixes_windows_sinks_and_long_rows(seed, window, has_sinks, operators, monkeypatch):
    monkeypatch.setattr(flash, "LONG_ROW", 33)
    episodes = engines.random_episodes(np.random.default_rng(seed))
    torch.testing.assert_close(*ours_and_wanted(episodes, window, has_sinks, "cpu", torch.float32, 8))


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "has_sinks"), KINDS)
def test_the_real_operators_are_within_a_few_roundings_of_bf16(window, has_sinks, monkeypatch):
    """Segments of a single token take another path through FlashAttention."""
    monkeypatch.setattr(flash, "LONG_ROW", 33)
    single_tokens = [Episode.of([prompt], [token, 0]) for prompt in (1, 2) for token in (3, 4, 5)]
    for episodes in (single_tokens, *(engines.random_episodes(np.random.default_rng(seed)) for seed in range(2))):
        for ours, want in zip(*ours_and_wanted(episodes, window, has_sinks, "cuda", torch.bfloat16, 64), strict=True):
            assert (ours - want).norm() <= 2**-6 * want.norm()
