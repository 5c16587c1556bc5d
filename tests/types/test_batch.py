"""Seeded property tests of batches and their columns."""

import numpy as np
import pytest
import torch
from engines import random_episodes
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.types.batch import Batch, Ragged
from nemo_rl.types.episode import Episode

SEEDS = range(25)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_terms_of_any_split_add_up_to_the_mean(seed):
    rng = np.random.default_rng(seed)
    batch = Batch.of(random_episodes(rng))
    values, rows = torch.tensor(rng.normal(size=batch.mask.shape)), torch.tensor(rng.normal(size=len(batch)))
    batch = batch.add(values=values.masked_fill(~batch.mask, torch.nan), rows=rows)
    splits = np.array_split(rng.permutation(len(batch)), rng.integers(1, len(batch) + 1))
    micro_batches = [batch.micro_batch(split.tolist(), torch.device("cpu")) for split in splits]
    assert sum(micro_batch.token_mean(micro_batch["values"]) for micro_batch in micro_batches) == pytest.approx(
        values[batch.mask].mean()
    )
    assert sum(micro_batch.row_mean(micro_batch["rows"]) for micro_batch in micro_batches) == pytest.approx(rows.mean())
    assert [e for part in batch.split(int(rng.integers(1, 40))) for e in part.episodes] == batch.episodes


def test_one_token_of_loss_four_and_three_of_none_make_one():
    batch = Batch.of([Episode.of([1], [5]), Episode.of([1], [5, 6, 7])]).add(
        loss=torch.tensor([[4.0, 9, 9], [0, 0, 0]])
    )
    micro_batches = [batch.micro_batch([row], torch.device("cpu")) for row in (0, 1)]
    assert sum(micro_batch.token_mean(micro_batch["loss"]) for micro_batch in micro_batches) == 1


def with_ragged_column(seed):
    rng = np.random.default_rng(seed)
    batch = Batch.of(random_episodes(rng))
    rows = [rng.normal(size=len(episode.actions)) for episode in batch.episodes]
    return batch.add(values=Ragged(rows)), rows, rng


@pytest.mark.parametrize("seed", SEEDS)
def test_a_micro_batch_is_as_wide_as_its_own_rows_unless_the_step_has_a_padded_column(seed):
    batch, rows, rng = with_ragged_column(seed)
    some = rng.permutation(len(batch))[:3].tolist()
    want = pad_sequence([torch.from_numpy(rows[row]) for row in some], batch_first=True)
    assert torch.equal(batch.micro_batch(some, batch.device)["values"], want)
    wide = batch.add(twice=2 * batch["values"]).micro_batch(some, batch.device)
    assert wide.mask.shape == (len(some), max(map(len, rows)))
    assert torch.equal(wide["twice"][wide.mask], 2 * torch.from_numpy(np.concatenate([rows[row] for row in some])))


@pytest.mark.parametrize("elements", [1, 70, 1 << 20])
@pytest.mark.parametrize("seed", range(8))
def test_columns_that_are_made_by_chunk_equal_those_made_row_by_row(seed, elements, monkeypatch):
    monkeypatch.setattr("nemo_rl.types.batch._CHUNK_ELEMENTS", elements)
    batch, rows, _ = with_ragged_column(seed)
    batch = batch.add(number=batch.per_token(torch.arange(len(batch))))
    batch = batch.add_by_chunk(lambda x: {"sums": x.discounted_sums(x["values"], 1.0) + x["number"]})
    assert batch.variance_and_mean("values") == pytest.approx((np.concatenate(rows).var(), np.concatenate(rows).mean()))
    assert all(isinstance(column, Ragged) for column in batch.columns.values())
    want = [torch.from_numpy(row[::-1].cumsum()[::-1] + number) for number, row in enumerate(rows)]
    torch.testing.assert_close(batch["sums"], pad_sequence(want, batch_first=True))
