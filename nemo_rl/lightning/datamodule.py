"""The rows of each step. Rank 0 holds the data, and gives every rank the whole of each batch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from nemo_rl import console
from nemo_rl.algorithms.base import DATA_STREAM, Algorithm
from nemo_rl.data import files
from nemo_rl.data.rows import Reader, Row, fingerprint
from nemo_rl.errors import UserError
from nemo_rl.lightning.settings import BatchSettings, DataSettings

Data = str | PathLike[str] | Iterable[Any] | None

_SPARE_EVAL_ROWS = 64


class DataModule(LightningDataModule):
    """`train` and `eval` are each a file, or a list of records. The other `data.*` settings are keywords.

    A record is a mapping of columns, or a bare prompt. Several files go in `train_files` and `eval_files`.
    """

    def __init__(
        self,
        train: Data = None,
        eval: Data = None,
        batch_size: int | None = None,
        *,
        train_files: Iterable[str] = (),
        eval_files: Iterable[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__()
        self._records: dict[str, list[files.Record]] = {}
        for key, given, paths in (("train", train, train_files), ("eval", eval, eval_files)):
            named = isinstance(given, str | PathLike)
            settings[key] = [given, *paths] if named else list(paths)
            if isinstance(given, Mapping):
                raise UserError(f"data.{key} must be a file or a list of rows, not a mapping")
            self._records[key] = [] if named or given is None else files.numbered(given, f"data.{key}")  # type: ignore[arg-type]
        self.settings = DataSettings.parse(settings, "data")
        self.batch_size = BatchSettings.parse({} if batch_size is None else {"size": batch_size}, "batch").size
        self._files = {key: files.resolve(getattr(self.settings, key), f"data.{key}") for key in self._records}
        self._rows: list[Row] = []
        self._first_records: list[files.Record] = []
        self.task_prompts: list[Any] = []

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        self._host = host = trainer.strategy
        summary = host.topology.from_first(lambda: self._load(trainer.lightning_module, trainer.max_steps != 0))
        self.size, self.reward_moments, self.fingerprint, self.eval_rows = summary
        limits = [trainer.max_steps, trainer.max_epochs * self.steps_per_epoch if trainer.max_epochs >= 0 else -1]
        if max(limits) < 0:
            raise UserError("the learning rate's schedule needs an end: set trainer.max_steps or trainer.max_epochs")
        host.steps = min(limit for limit in limits if limit >= 0)

    def _load(self, algorithm: Algorithm, training: bool) -> tuple[int, tuple[float, float], str, list[Row]]:
        online, generation = algorithm.online, algorithm.generation
        if training:
            self._rows = self._read("train", self._reader(algorithm, online, not online, generation.max_new_tokens))
            if not self._rows:
                raise UserError("there is nothing to train on: data.train has no rows")
        reader = self._reader(algorithm, True, not online and training, generation.evaluation.max_new_tokens)
        held_out = self._read("eval", reader)
        if not held_out and not (training or self.task_prompts):
            raise UserError("there is nothing to evaluate: data.eval has no rows")
        if algorithm.panel and all(row.prompt is None for row in held_out):
            held_out += self._spare_prompts(reader)
        rewards = np.array([row.episode.reward for row in self._rows if row.episode] or [0.0])
        moments = float(rewards.mean()), float(rewards.std()) if np.ptp(rewards) else 0.0
        return len(self._rows), moments, fingerprint(self._rows), held_out

    def _reader(self, algorithm: Algorithm, prompts: bool, episodes: bool, reply_length: int) -> Reader:
        context = algorithm.source.architecture.context
        max_length = min(self.settings.max_length or context, context)
        columns = self.settings.columns.model_dump(exclude_none=True)
        return Reader(algorithm.codec, prompts, episodes, max_length, reply_length, columns)

    def _read(self, key: str, reader: Reader) -> list[Row]:
        split = "train" if key == "train" else "test"
        records = self._records[key] + [record for name in self._files[key] for record in files.read(name, split)]
        if key == "train":
            self._first_records = records[: 16 * _SPARE_EVAL_ROWS]
        rows = [row for row in reader.read(records, self.settings.num_proc) if row]
        if len(rows) < len(records):
            room = f", with room for generation.max_new_tokens={reader.reply_length}," if reader.prompts else ""
            cause = f"rows of data.{key}{room} are longer than data.max_length={reader.max_length} tokens"
            if not rows:
                raise UserError(f"all {len(records)} {cause}")
            console.say(f"warning: {len(records) - len(rows)} of {len(records)} {cause}, and are left out")
        return rows

    def _spare_prompts(self, reader: Reader) -> list[Row]:
        """For a reward or metric function, where `data.eval` gives it nothing to reply to."""
        records = files.numbered(self.task_prompts, "the task's prompts") or self._first_records
        rows = [row for row in reader.read(records) if row and row.prompt is not None]
        distinct = list({row.prompt_text: replace(row, episode=None) for row in rows}.values())
        if not distinct:
            raise UserError("a reward or metric function needs prompts to reply to: give data.eval a prompt column")
        if self.task_prompts:
            return distinct
        console.say(f"data.eval has no prompts, so evaluation uses {len(distinct[:_SPARE_EVAL_ROWS])} from training.")
        return distinct[:_SPARE_EVAL_ROWS]

    def train_dataloader(self) -> Iterable[list[Row]]:
        return _Epoch(self)

    @property
    def steps_per_epoch(self) -> int:
        """The last may have fewer rows."""
        return -(-self.size // self.batch_size)

    def epoch(self) -> Iterator[list[Row]]:
        """The rest of the current epoch. The rows of a step depend only on the seed and its number."""
        assert self.trainer
        epoch, done = divmod(self.trainer.global_step, self.steps_per_epoch)
        order = np.arange(len(self._rows))
        if self.settings.shuffle:
            np.random.default_rng([self._host.seed, DATA_STREAM, epoch]).shuffle(order)
        for step in range(done, self.steps_per_epoch):
            chosen = order[step * self.batch_size :][: self.batch_size]
            yield self._host.topology.from_first(lambda: [self._rows[n] for n in chosen])  # noqa: B023


class _Epoch:
    """Has a length, so that Lightning does not read ahead."""

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.steps_per_epoch

    def __iter__(self) -> Iterator[list[Row]]:
        return self._data.epoch()
