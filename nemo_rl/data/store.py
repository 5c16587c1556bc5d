"""Encoded rows on disk: made once, by several processes, and then read one at a time."""

import hashlib
import json
import multiprocessing
import os
import pickle
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_rl import storage
from nemo_rl.data.files import Records
from nemo_rl.data.rows import Reader, Row
from nemo_rl.data.text import Record
from nemo_rl.errors import UserError

_CHUNK = 256  # records that a process takes at once
_ENTRY = np.dtype(
    [("start", "u8"), ("size", "u8"), ("record", "u8"), ("prompt", "u8"), ("reward", "f8"), ("lengths", "u4", 4)]
)


class Lengths(NamedTuple):
    """Of a row, in tokens: its prompt, all of it with a shared prompt once, what is trained, its longest episode."""

    prompt: float
    tokens: float
    chosen: float
    longest: int

    @classmethod
    def of(cls, row: Row) -> "Lengths":
        prompt = len(row.episodes[0].prompt if row.episodes else row.prompt_ids)  # type: ignore[arg-type]
        answers = [len(episode.tokens) - prompt for episode in row.episodes]
        chosen = sum(len(episode.actions) for episode in row.episodes)
        return cls(prompt, prompt + sum(answers), chosen, prompt + max(answers, default=0))


@dataclass(frozen=True)
class Facts:
    """What every rank knows of the training rows."""

    size: int = 0
    stored: int = 0  # with those that are held out
    fingerprint: str = ""
    reward_mean: float = 0.0
    reward_std: float = 0.0
    chat: bool | None = None  # whether most are chats
    lengths: Lengths | None = None  # the means, and the longest of all


class Store:
    """`index` has for each row its place, the number of its record, a hash of its prompt, its reward and lengths."""

    def __init__(self, folder: Path) -> None:
        about = json.loads((folder / "about.json").read_bytes())
        self.fingerprint: str = about["fingerprint"]
        self.chats: int = about["chats"]
        self.dropped: dict[str, list[Any]] = about["dropped"]  # for each reason, the count and the first place
        self.notes: dict[str, list[Any]] = about["notes"]
        size = (folder / "index").stat().st_size
        self.index = np.memmap(folder / "index", _ENTRY, "r") if size else np.empty(0, _ENTRY)
        self._file = (folder / "rows").open("rb", buffering=0)  # held open, so that the cache may be emptied

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Row:
        start, size, *_ = self.index[number].item()
        row = pickle.loads(os.pread(self._file.fileno(), size, start))
        return replace(row, episodes=tuple(replace(episode, row=int(number)) for episode in row.episodes))


def prepare(records: Records, reader: Reader, processes: int = 1, only: Collection[int] | None = None) -> Store:
    """The rows of all records, or of those numbered in `only`: from the cache, if they were made before."""
    here = Path(__file__).parent
    code = [version("transformers"), *map(storage.file_digest, [here.parent / "batch.py", *sorted(here.glob("*.py"))])]
    limits = repr(replace(reader, codec=None))  # type: ignore[arg-type]
    inputs = [code, records.digest, reader.codec.digest, limits, only and sorted(only)]
    home = storage.cache("rows")
    folder = home / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]
    if not folder.exists():
        chosen = (item for item in enumerate(records) if only is None or item[0] in only)
        try:
            with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
                (staged := Path(scratch, "rows")).mkdir(mode=0o700)
                _write(_chunks(iter(chosen), reader, processes), staged)
                with suppress(OSError):  # another job has just made the same
                    staged.rename(folder)
        except OSError as error:
            raise UserError(f"cannot write the encoded rows to {home}: {error}. Set HF_ASSETS_CACHE.") from error
    return Store(folder)


@dataclass
class _Chunk:
    rows: list[bytes] = field(default_factory=list)
    entries: list[tuple[Any, ...]] = field(default_factory=list)
    content: list[bytes] = field(default_factory=list)
    remarks: list[tuple[str, str, str]] = field(default_factory=list)  # the kind, the text and the place
    chats: int = 0


def _encode(items: list[tuple[int, Record]], reader: Reader | None = None) -> _Chunk:
    chunk = _Chunk()
    for number, record in items:
        row = (reader or _inherited[0]).read(record)
        if isinstance(row, str):
            chunk.remarks.append(("dropped", row, record[0]))
            continue
        chunk.remarks += [("notes", note, record[0]) for note in row.notes]
        chunk.rows.append(pickle.dumps(row))
        chunk.content.append(row.content)
        chunk.chats += row.chat
        reward = sum(episode.reward or 0.0 for episode in row.episodes) / max(1, len(row.episodes))
        chunk.entries.append((0, len(chunk.rows[-1]), number, _prompt_hash(row), reward, tuple(Lengths.of(row))))
    return chunk


def _prompt_hash(row: Row) -> int:
    """Of the prompt, or of a document, whose prompt is only its first token, as a whole."""
    ids: Any = row.prompt_ids
    if row.episodes:
        ids = row.episodes[0].tokens if row.document else row.episodes[0].prompt
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=8).digest())


_inherited: list[Reader] = []  # in a worker, which is forked so that no tokenizer or model is pickled


def _chunks(items: Iterator[tuple[int, Record]], reader: Reader, processes: int) -> Iterator[_Chunk]:
    """In order, with few under way at once."""
    batches = iter(lambda: list(islice(items, _CHUNK)), [])
    if processes == 1:
        yield from (_encode(batch, reader) for batch in batches)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _inherited.append, (reader,)) as pool:
        waiting: deque[Future[_Chunk]] = deque()
        for batch in batches:
            waiting.append(pool.submit(_encode, batch))
            if len(waiting) > 3 * processes:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _write(chunks: Iterable[_Chunk], folder: Path) -> None:
    digest, counts, firsts, chats = hashlib.sha256(), Counter[tuple[str, str]](), dict[tuple[str, str], str](), 0
    with (folder / "rows").open("wb") as rows, (folder / "index").open("wb") as index:
        for chunk in chunks:
            entries = np.array(chunk.entries, _ENTRY)
            entries["start"] = rows.tell() + entries["size"].cumsum() - entries["size"]
            index.write(entries.tobytes())
            rows.writelines(chunk.rows)
            digest.update(b"".join(chunk.content))
            chats += chunk.chats
            for kind, text, place in chunk.remarks:
                counts[kind, text] += 1
                firsts.setdefault((kind, text), place)
    about: dict[str, Any] = {"fingerprint": digest.hexdigest(), "chats": chats, "dropped": {}, "notes": {}}
    for (kind, text), count in counts.items():
        about[kind][text] = [count, firsts[kind, text]]
    (folder / "about.json").write_text(json.dumps(about))
    for path in folder.iterdir():
        storage.sync(path)
