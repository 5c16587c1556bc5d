"""What surrounds FlashAttention, with its two operators replaced by their formulas, so that it runs on a CPU."""

from itertools import pairwise

import engines
import numpy as np
import pytest
import torch

from nemo_rl.engine import kernels
from nemo_rl.engine.kernels.cuda import flash
from nemo_rl.engine.train.packing import pack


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


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (9, False), (9, True)])
def test_shared_prefixes_windows_sinks_and_long_rows(seed, window, has_sinks, operators, monkeypatch):
    monkeypatch.setattr(flash, "LONG_ROW", 33)
    torch.manual_seed(seed)
    packed = pack(engines.random_episodes(np.random.default_rng(seed))).sequence
    inputs = [torch.randn(packed.length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    (query, key, value), sinks, want = inputs, torch.randn(4, requires_grad=True) if has_sinks else None, []
    for segment in packed.segments:
        scores = scores_of(
            query[segment.tokens],
            key[segment.keys],
            [0, len(segment.tokens)],
            [0, segment.num_keys],
            True,
            window and window - 1,
        )
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], 2) if has_sinks else scores
        chances = scores.softmax(2)[:, :, : segment.num_keys]
        want.append(torch.einsum("hqk,khd->qhd", chances, value[segment.keys].repeat_interleave(2, 1)))
    attention = flash.FlashAttention(packed.segments, window, kernels.on(query.device).upload, cudnn=not has_sinks)
    results, grad = [attention(*inputs, sinks), torch.cat(want)], torch.randn_like(query)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, inputs + [sinks] * has_sinks, grad)] for x in results))
