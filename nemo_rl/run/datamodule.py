"""The rows of each step. Rank 0 reads them from disk, and gives every rank the whole of each batch."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from nemo_rl import console
from nemo_rl.algorithms.base import Algorithm
from nemo_rl.data import summary
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader, Row
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.store import DatasetStatistics, Lengths, TrainingData, prepare
from nemo_rl.errors import UserError
from nemo_rl.run.callbacks import WinRate
from nemo_rl.run.settings import BatchSettings
from nemo_rl.settings import merge
from nemo_rl.types.context import DATA_STREAM

Data = str | PathLike[str] | Iterable[Any] | None

_SPARE_EVAL_ROWS = 64
_SCORED_COMPLETIONS, _UNSCORED_COMPLETIONS = 256, 16  # in each evaluation of a training run


class DataModule(LightningDataModule):
    """`train` and `eval` are each a file, a folder, or a list of records. The other `data.*` settings are keywords.

    A record is a mapping of columns, or a bare prompt. Several files go in `train_files` and `eval_files`.
    `spare_prompts` are evaluated if the data has no prompts to complete. `settings` stands for all the keywords.
    """

    def __init__(
        self,
        train: Data = None,
        eval: Data = None,
        batch_size: int | None = None,
        *,
        train_files: Iterable[str] = (),
        eval_files: Iterable[str] = (),
        spare_prompts: Iterable[Any] = (),
        settings: DataSettings | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        given: dict[str, Any] = {}
        for key, data, paths in (("train", train, train_files), ("eval", eval, eval_files)):
            if isinstance(data, Mapping):
                raise UserError(f"data.{key} must be a file or a list of rows, not a mapping")
            named = isinstance(data, str | PathLike)
            keywords[key], given[key] = ([data, *paths], None) if named else (list(paths), data)
        self._given = {"data": settings or keywords, "batch": {} if batch_size is None else {"size": batch_size}}
        self.inherit({})
        renamed = self.settings.renames.values()
        self._train, self._eval = (Records(f"data.{k}", getattr(self.settings, k), given[k], renamed) for k in given)
        self._spare = Records("the task's prompts", given=spare_prompts)
        self.statistics = DatasetStatistics()
        self._numbers = np.arange(0)  # of the stored rows that are trained on
        self._orders: dict[int, np.ndarray] = {}  # of those, by epoch
        if self.settings.holdout and self._eval:
            raise UserError("data.holdout is for a run with no data.eval. Remove one of the two.")

    def inherit(self, stored: Mapping[str, Any]) -> None:
        """On a resume, take each setting that was not given from the stored run."""
        groups = merge(stored, self._given)
        self.settings = DataSettings.parse(groups["data"], "data")
        self.batch_size = BatchSettings.parse(groups["batch"], "batch").size

    @property
    def has_training_rows(self) -> bool:
        return bool(self._train)

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        strategy = trainer.strategy
        if not hasattr(strategy, "world"):
            raise UserError("nemo_rl.DataModule needs Trainer(strategy=nemo_rl.MegatronStrategy(...))")
        self._world, self._seed, self._orders = strategy.world, strategy.run.seed, {}
        trained_raw = trainer.lightning_module.pretrained.exported.get("chat") is False
        if trained_raw and trainer.max_steps == 0 and "format" not in self.settings.model_fields_set:
            # An export is evaluated as it was trained.
            self.settings = self.settings.model_copy(update={"format": "raw"})
        judged = any(isinstance(callback, WinRate) for callback in trainer.callbacks)
        purpose = (trainer.lightning_module, trainer.max_steps != 0, bool(strategy.checkpoint), judged)
        self.resolve(trainer.lightning_module, trainer.max_steps != 0, judged)
        self.statistics, self.eval_rows = self._world.from_first(lambda: self.load(*purpose))
        self.total_steps = self.steps(trainer.max_steps, trainer.max_epochs)

    @property
    def training_data(self) -> TrainingData:
        return TrainingData(self.statistics, self.settings, self.sample, self.batch, self.rows_in)

    def resolve(self, algorithm: Algorithm, training: bool, judged: bool) -> None:
        """Settle the defaults that depend on both the data's settings and the algorithm. Every rank calls it."""
        algorithm.limit_rows(self.settings.max_length)
        if self.settings.eval_replies == "auto":  # an evaluation of its own is asked for in full
            count = _SCORED_COMPLETIONS if algorithm.reward_manager or judged else _UNSCORED_COMPLETIONS
            self.settings = self.settings.model_copy(update={"eval_replies": count if training else None})

    def steps(self, max_steps: int, max_epochs: int) -> int:
        """The length of the run. As in Lightning, -1 is no limit."""
        limits = [max_steps] * (max_steps >= 0) + [max_epochs * self.steps_per_epoch] * (max_epochs >= 0)
        if not limits:
            raise UserError("the learning rate's schedule needs an end: set trainer.max_steps or trainer.max_epochs")
        return min(limits)

    def load(
        self, algorithm: Algorithm, training: bool = True, restored: bool = False, judged: bool = False
    ) -> tuple[DatasetStatistics, list[Row]]:
        """The statistics, and the evaluation rows. `restored` is whether the model comes with its run's state."""
        s, statistics, held = self.settings, DatasetStatistics(), None
        max_length = algorithm.limit_rows(s.max_length)
        train = replace(algorithm.reader(), max_length=max_length, settings=s)
        rewarded = algorithm.reward_manager.arguments
        evaluate = replace(
            train,
            prompts=algorithm.model_spec().language,
            answers=algorithm.answers if training or restored or algorithm.stands_alone else None,
            lenient=True,
            max_new_tokens=algorithm.generation.evaluation.max_new_tokens,
        )
        if training and not self._train:
            raise UserError("there is nothing to train on: data.train has no rows")
        if training or (s.holdout and self._train):
            statistics, held = self._load_training(train, rewarded)
        rows = []
        if held or self._eval:
            records = self._train if held else self._eval
            store = prepare(records, evaluate, s.num_proc, held)
            summary.account(store, records, "data.holdout" if held else "data.eval", rewarded)
            rows = [store[number] for number in range(len(store))]
        if (algorithm.reward_manager or judged) and evaluate.prompts and all(row.prompt is None for row in rows):
            rows += self._spare_prompts(evaluate)
        if not (rows or training):
            raise UserError("there is nothing to evaluate: data.eval has no rows")
        prompted = [number for number, row in enumerate(rows) if row.prompt is not None]
        if training and algorithm.samples and not algorithm.answers:
            algorithm.reward_manager.check(
                self.store.tally["columns"].keys() | self.store[0].extra.keys(), training=True
            )
        if prompted:
            algorithm.reward_manager.check({name for number in prompted for name in rows[number].extra}, training=False)
        if beyond_limit := prompted[s.eval_replies :] if isinstance(s.eval_replies, int) else []:
            console.say(
                f"The first {s.eval_replies} of {len(prompted)} evaluation rows get a completion (data.eval_replies)."
            )
        for number in beyond_limit:
            rows[number] = replace(rows[number], prompt=None)
        return statistics, rows

    def _load_training(self, reader: Reader, rewarded: Collection[str]) -> tuple[DatasetStatistics, set[int] | None]:
        """Also gives the numbers of the records that are held out."""
        self.store = store = prepare(self._train, reader, self.settings.num_proc)
        summary.account(store, self._train, "data.train", rewarded)
        kept, fingerprint, held = np.ones(len(store), bool), store.fingerprint, None
        if holdout := self.settings.holdout:
            # By the hash of the prompt, so that no prompt is on both sides, whatever the seed or the order.
            hashes = np.sort(store.index["prompt"])
            kept = store.index["prompt"] > hashes[max(1, round(holdout * len(store))) - 1]
            if not kept.any():
                raise UserError(
                    f"data.holdout={holdout} leaves none of the {len(np.unique(hashes))} prompts to train on"
                )
            held = set(store.index["record"][~kept].tolist())
            fingerprint = hashlib.sha256(fingerprint.encode() + kept.tobytes()).hexdigest()
        self._numbers = np.flatnonzero(kept)
        summary.preview(store, int(self._numbers[0]), reader.encoder)
        rewards = store.index["reward"][kept]
        spread = float(rewards.std()) if np.ptp(rewards) else 0.0
        chat, sizes = 2 * store.chats > len(store), store.index["lengths"]
        lengths = Lengths(*sizes[:, :3].mean(0).tolist(), int(sizes[:, 3].max()))  # type: ignore[call-arg]
        return DatasetStatistics(
            len(rewards), len(store), fingerprint, float(rewards.mean()), spread, chat, lengths, store.chats > 0
        ), held

    def _spare_prompts(self, reader: Reader) -> list[Row]:
        """For a reward, a metric or a judge, where `data.eval` gives it nothing to complete."""
        readings = reader.read(list(self._spare or islice(self._train, 16 * _SPARE_EVAL_ROWS)))
        prompted = [row for reading in readings for row in reading.rows if row.prompt is not None]
        bare = [replace(row, episodes=()) for row in prompted]
        # Tools and environments can make different problems of one prompt, from its other columns.
        distinct = list({row.content if reader.interaction else row.prompt_text: row for row in bare}.values())
        if not distinct:
            raise UserError("a reward, metric or judge needs prompts to complete: give data.eval a prompt column")
        if self._spare:
            return distinct
        console.say(f"data.eval has no prompts, so evaluation uses {len(distinct[:_SPARE_EVAL_ROWS])} from training.")
        return distinct[:_SPARE_EVAL_ROWS]

    def sample(self, count: int) -> list[Row]:
        def read() -> list[Row]:
            random = np.random.default_rng([self._seed, DATA_STREAM])
            chosen = random.choice(self._numbers, min(count, self.statistics.size), replace=False)
            return [self.store[n] for n in chosen.tolist()]

        return self._world.from_first(read)

    def train_dataloader(self) -> Iterable[list[Row]]:
        return _Epoch(self)

    @property
    def steps_per_epoch(self) -> int:
        """The last may have fewer rows."""
        return -(-self.statistics.size // self.batch_size)

    def epoch(self) -> Iterator[list[Row]]:
        """The rest of the current epoch."""
        assert self.trainer
        done, length = self.trainer.global_step, self.steps_per_epoch  # an evaluation may have no training rows
        return map(self.batch, range(done + 1, done + 1 + (length and length - done % length)))

    def batch(self, step: int) -> list[Row]:
        """The rows of a step depend only on the seed and its number."""
        epoch, before = divmod(step - 1, self.steps_per_epoch)
        if epoch not in self._orders:  # stale rollouts read ahead, so two epochs can be in use
            order = self._numbers.copy()
            if self.settings.shuffle:
                np.random.default_rng([self._seed, DATA_STREAM, epoch]).shuffle(order)
            self._orders = dict(list(self._orders.items())[-1:]) | {epoch: order}
        chosen = self._orders[epoch][before * self.batch_size :][: self.batch_size]
        return self._world.from_first(lambda: [self.store[n] for n in chosen])

    def rows_in(self, step: int) -> int:
        return min(self.batch_size, self.statistics.size - (step - 1) % self.steps_per_epoch * self.batch_size)


class _Epoch:
    """Has a length, so that Lightning does not read ahead."""

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.steps_per_epoch

    def __iter__(self) -> Iterator[list[Row]]:
        return self._data.epoch()
