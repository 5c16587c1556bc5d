"""Encoded rows on disk: made once, by several processes, and then read one at a time."""

import hashlib
import json
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_rl import storage
from nemo_rl.data import cache, serialization
from nemo_rl.data.files import Records
from nemo_rl.data.formats import is_blank
from nemo_rl.data.rows import Reader, Row
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.text import Record
from nemo_rl.errors import UserError
from nemo_rl.imports import uncollected
from nemo_rl.processes import die_with_parent

_CHUNK = 256  # records that a process takes at once
_ENTRY = np.dtype(
    [("start", "u8"), ("size", "u8"), ("record", "u8"), ("prompt", "u8"), ("reward", "f8"), ("lengths", "u4", 4)]
)


class Lengths(NamedTuple):
    """Of a row, in tokens: its prompt, all of it with a shared prompt once, what is trained, its longest episode."""

    prompt: float
    tokens: float
    trained: float
    longest: int

    @classmethod
    def of(cls, row: Row) -> "Lengths":
        prompt = len(row.episodes[0].prompt if row.episodes else row.prompt_ids)  # type: ignore[arg-type]
        answers = [episode.packed_length + 1 - prompt for episode in row.episodes]
        trained = sum(episode.num_trained for episode in row.episodes)
        return cls(prompt, prompt + sum(answers), trained, prompt + max(answers, default=0))


@dataclass(frozen=True)
class DatasetStatistics:
    """What every rank knows of the training rows."""

    size: int = 0
    stored: int = 0  # with those that are held out
    fingerprint: str = ""
    reward_mean: float = 0.0
    reward_std: float = 0.0
    chat: bool | None = None  # whether most are chats
    lengths: Lengths | None = None  # the means, and the longest of all
    any_chat: bool = False


@dataclass(frozen=True)
class TrainingData:
    """What an algorithm may know of the data besides the rows of a step."""

    statistics: DatasetStatistics
    settings: DataSettings
    sample: Callable[[int], list[Row]]  # gives at most that many rows, the same at every call and on every rank
    batch: Callable[[int], list[Row]]  # the rows that a step has, however far ahead. Every rank must ask.
    batch_size: Callable[[int], int]  # their number


type Tally = dict[str, dict[str, list[Any]]]
"""For each kind of remark and its text: how many records it applies to, the first one's place, and its first row.

The kinds are `dropped`, `notes`, `unused`, `forms`, and `columns` for those that reach reward functions.
"""


class Store:
    """`index` has for each row its place, the number of its record, a hash of its prompt, its reward and lengths."""

    def __init__(self, folder: Path, records: Records, reader: Reader) -> None:
        about = json.loads((folder / "about.json").read_bytes())
        self.fingerprint: str = about["fingerprint"]
        self.chats: int = about["chats"]
        self.records: int = about["records"]
        self.tally: Tally = about["tally"]
        self._records, self._reader = records, reader
        if about["sizes"] != _sizes(folder):
            raise ValueError(f"{folder} is damaged")
        self.index = np.memmap(folder / "index", _ENTRY, "r") if about["sizes"][0] else np.empty(0, _ENTRY)
        self._file = (folder / "rows").open("rb", buffering=0)  # held open, so that the cache may be emptied

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Row:
        start, size, record, *_ = self.index[number].item()
        row = serialization.load(os.pread(self._file.fileno(), size, start), int(number))
        if row.prompt is not None and record < len(self._records.given):  # such values may be any Python object
            return replace(row, extra=self._reader.extra(self._reader.renamed(self._records.given[record])))
        return row


def _sizes(folder: Path) -> list[int]:
    return [(folder / name).stat().st_size for name in ("index", "rows")]


def prepare(records: Records, reader: Reader, processes: int = 1, only: Collection[int] | None = None) -> Store:
    """The rows of all records, or of those numbered in `only`: from the cache, if they were made before."""
    here = Path(__file__).parent
    code = [
        version("transformers"),
        *map(storage.file_digest, [here.parent / "types/episode.py", *sorted(here.glob("*.py"))]),
    ]
    limits = repr(replace(reader, encoder=None, settings=reader.settings.of_encoding()))  # type: ignore[arg-type]
    inputs = [code, records.digest, reader.encoder.digest, limits, only and sorted(only)]

    def fill(folder: Path) -> None:
        trained = (item for item in enumerate(records) if only is None or item[0] in only)
        _write(_chunks(trained, (reader, len(records.given)), processes), folder)

    key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]
    return cache.fetch(key, fill, lambda folder: Store(folder, records, reader))


@dataclass
class _Chunk:
    records: int
    rows: list[bytes] = field(default_factory=list)
    entries: list[tuple[Any, ...]] = field(default_factory=list)
    content: list[bytes] = field(default_factory=list)
    tally: dict[tuple[str, str], list[Any]] = field(default_factory=dict)
    chats: int = 0


type _Work = tuple[Reader, int]  # and the number of records that were given in Python


@uncollected()  # each full collection would go through all the objects of PyTorch and transformers
def _encode(items: list[tuple[int, Record]], work: _Work | None = None) -> _Chunk:
    (reader, in_memory), chunk = work or _inherited[0], _Chunk(len(items))
    for (number, (place, _)), reading in zip(items, reader.read([record for _, record in items]), strict=True):
        draft, rows = reading.draft, reading.rows
        columns = [str(name) for name, value in rows[0].extra.items() if not is_blank(value)] if rows else []
        remarks = {"notes": draft.notes, "unused": draft.unused, "forms": draft.forms, "columns": columns}
        for kind, texts in ({"dropped": [reading.dropped]} if reading.dropped else remarks).items():
            for text in texts if len(texts) < 2 else sorted(texts):
                chunk.tally.setdefault((kind, text), [0, place, len(chunk.rows)])[0] += 1
        for row in rows:
            try:
                chunk.rows.append(serialization.dump(row, with_extra=number >= in_memory))
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            chunk.content.append(row.content)
            chunk.chats += row.chat
            reward = sum(episode.reward or 0.0 for episode in row.episodes) / max(1, len(row.episodes))
            chunk.entries.append(
                (0, len(chunk.rows[-1]), number, _prompt_hash(rows[0]), reward, tuple(Lengths.of(row)))
            )
    return chunk


def _prompt_hash(row: Row) -> int:
    """Of the prompt, or of a document, whose prompt is only its first token, as a whole."""
    ids: Any = row.prompt_ids
    if row.episodes:
        ids = row.episodes[0].tokens if row.document else row.episodes[0].prompt
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=8).digest())


_inherited: list[_Work] = []  # in a worker, which is forked so that no tokenizer or model is pickled


def _start_worker(work: _Work) -> None:
    die_with_parent()  # or it would wait for ever if the job is killed
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork
    _inherited.append(work)


def _chunks(items: Iterator[tuple[int, Record]], work: _Work, processes: int) -> Iterator[_Chunk]:
    """In order, with few under way at once."""
    batches = iter(lambda: list(islice(items, _CHUNK)), [])
    if processes == 1:
        yield from (_encode(batch, work) for batch in batches)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (work,)) as pool:
        waiting: deque[Future[_Chunk]] = deque()
        for batch in batches:
            waiting.append(pool.submit(_encode, batch))
            if len(waiting) > 3 * processes:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _write(chunks: Iterable[_Chunk], folder: Path) -> None:
    tally: Tally = {kind: {} for kind in ("dropped", "notes", "unused", "forms", "columns")}
    digest, chats, records, count = hashlib.sha256(), 0, 0, 0
    with (folder / "rows").open("wb") as rows, (folder / "index").open("wb") as index:
        for chunk in chunks:
            entries = np.array(chunk.entries, _ENTRY)
            entries["start"] = rows.tell() + entries["size"].cumsum() - entries["size"]
            index.write(entries.tobytes())
            rows.writelines(chunk.rows)
            digest.update(b"".join(chunk.content))
            for (kind, text), (times, place, row) in chunk.tally.items():
                tally[kind].setdefault(text, [0, place, count + row])[0] += times
            chats, records, count = chats + chunk.chats, records + chunk.records, count + len(chunk.rows)
    about = {"fingerprint": digest.hexdigest(), "chats": chats, "records": records, "tally": tally}
    (folder / "about.json").write_text(json.dumps(about | {"sizes": _sizes(folder)}))
    for path in folder.iterdir():
        storage.sync(path)
