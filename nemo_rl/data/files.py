"""Records from files, folders, Hub data sets and Python, streamed through the `datasets` library."""

import glob
import hashlib
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.data.text import Record, json_records, numbered, table_records
from nemo_rl.errors import UserError
from nemo_rl.storage import file_digest

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")
_SPLIT_WORDS = {
    "train": "train|training",
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|dev|val",
}
# Arrow gives every struct the fields of all rows' structs. In these columns the nulls that fill them would be trained.
_CHAT_COLUMNS = {"messages", "conversations", "prompt", "completion", "chosen", "rejected", "tools", "functions"}
_CHAT_COLUMNS |= {"chat_template_kwargs", "input", "preferred_output", "non_preferred_output"}
_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}


class Records:
    """All that the setting `key` names, after any records given in Python. It can be read many times."""

    def __init__(
        self, key: str, names: Sequence[str] = (), given: Iterable[Any] | None = None, renamed: Iterable[str] = ()
    ) -> None:
        """`renamed` has the columns that `data.columns` names."""
        self._chat_columns = _CHAT_COLUMNS | {name.strip().lower() for name in renamed}
        self.unread: list[str] = []  # the files of its folders that it leaves out
        self.key, self._splits = key, _SPLITS.get(key, _SPLITS["data.eval"])
        self.given: Any = given if hasattr(given, "_fingerprint") else list(() if given is None else given)
        self._names = [match for name in names for match in self._resolve(name)]

    def __bool__(self) -> bool:
        return bool(self._names or len(self.given))

    def __iter__(self) -> Iterator[Record]:
        yield from self._typed(self.given, self.key)
        for name in self._names:
            record = None
            with _reading(name):
                for record in self._typed(self._sets[name], name) if name in self._sets else self._stream(name):
                    yield record
            if record is None:
                raise UserError(f"{name} has no rows")

    @cached_property
    def digest(self) -> str:
        """Changes whenever the records do."""
        digest = hashlib.sha256(getattr(self.given, "_fingerprint", "").encode())
        for place, record in numbered(self.given if isinstance(self.given, list) else (), self.key):
            try:
                digest.update(pickle.dumps(record))
            except Exception as error:
                raise UserError(f"{place} holds a value that cannot be stored: {error}") from error
        for name in self._names:
            with _reading(name):
                known = self._sets[name]._fingerprint if name in self._sets else file_digest(Path(name))
            digest.update(f"{name} {known}".encode())
        return digest.hexdigest()

    @cached_property
    def _sets(self) -> dict[str, Any]:
        """What is not a plain file: `owner/name[:config][@split]` on the Hub, or a folder of `save_to_disk`."""
        found = {}
        for name in self._names:
            if Path(name).is_dir():
                with _reading(name):
                    saved = _datasets().load_from_disk(name)
                found[name] = saved[self._split(saved, name)] if isinstance(saved, dict) else saved
            elif not Path(name).exists():
                found[name] = self._download(name)
        return found

    def _download(self, name: str) -> Any:
        repository, _, split = name.partition("@")
        try:
            return _datasets().load_dataset(*repository.split(":"), split=split or self._splits[0])
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if isinstance(error, OSError):
                cause = "check the name and the network, and for a private one HF_TOKEN"
            raise UserError(f"{self.key}={name} is no file or folder, and the Hub did not give it: {cause}") from error

    def _split(self, present: Iterable[str], name: str) -> str:
        for split in self._splits:
            if split in present:
                return split
        raise UserError(f"{self.key}={name} has no {self._splits[0]} split, only: {', '.join(map(str, present))}")

    def _resolve(self, name: str) -> list[str]:
        path = Path(name).expanduser()
        if path.is_dir():
            return self._folder(path)
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches and (name.startswith(("/", ".", "~")) or "*" in name or _kind(path) in _SUFFIXES):
            raise UserError(f"{self.key}={name}: no such file")
        for match in matches:
            if _kind(Path(match)) not in _SUFFIXES or Path(match).is_dir():
                raise UserError(f"{self.key}={match} is not of a known kind: {', '.join(_SUFFIXES)}")
        return matches or [name]

    def _folder(self, folder: Path) -> list[str]:
        """All its data files, less those that are named for another split, as in `test.jsonl` or `dev/0.jsonl`."""
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            return [str(folder)]
        names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # which leaves out hidden ones
        names = [name for name in names if (folder / name).is_file()]
        splits = {name: _split_named(name) for name in names if _kind(Path(name)) in _SUFFIXES}
        if not splits:
            raise UserError(f"{self.key}={folder} has no data files. These kinds are read: {', '.join(_SUFFIXES)}")
        if not any(splits.values()):
            chosen = list(splits)
        elif self._splits == ("train",):
            self._split(sorted({split or "train" for split in splits.values()}), str(folder))
            chosen = [name for name, split in splits.items() if split in (None, "train")]
        else:
            wanted = self._split(sorted({split or "train" for split in splits.values()}), str(folder))
            chosen = [name for name, split in splits.items() if split == wanted]
        if len(kinds := sorted({_kind(Path(name)) for name in chosen})) > 1 and ".txt" in kinds:
            raise UserError(
                f"{self.key}={folder} has {' and '.join(kinds)} files, and a .txt may not be data at all. "
                f"Name the files, as in {self.key}='{folder}/*{kinds[0]}'."
            )
        self.unread += sorted(set(names) - set(chosen))
        return [str(folder.absolute() / name) for name in chosen]

    def _typed(self, rows: Any, name: str) -> Iterator[Record]:
        """The records of a list or a data set."""
        features = getattr(rows, "features", None) or {}
        nested = {x: kind for x, kind in features.items() if x.strip().lower() in self._chat_columns}
        for place, row in numbered(rows, name):
            yield place, row | {x: _without_filler(row[x], kind) for x, kind in nested.items()} if nested else row

    def _stream(self, name: str) -> Iterable[Record]:
        path = Path(name)
        kind = _kind(path)

        def load(builder: str, **options: Any) -> Any:
            files = glob.escape(str(path.absolute()))
            return _datasets().load_dataset(builder, data_files=files, split="train", streaming=True, **options)

        if kind in (".parquet", ".arrow"):
            return self._typed(load(kind[1:]), name)
        if not path.stat().st_size:
            return ()
        batches = load("text", encoding="utf-8-sig", keep_linebreaks=True, chunksize=1 << 20).iter(1000)
        lines = (line for batch in batches for line in batch["text"])
        if kind == ".txt":
            return ((f"{name} line {n}", line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip())
        if "json" in kind:
            return json_records(name, lines)
        return table_records(name, lines, "," if kind == ".csv" else "\t")


def _kind(path: Path) -> str:
    """The suffix, under any for compression."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _split_named(name: str) -> str | None:
    """By the words that `datasets` takes for each split."""
    words = set(re.split(r"[-._ /0-9]+", name.lower()))
    return next((split for split, known in _SPLIT_WORDS.items() if words & set(known.split("|"))), None)


def _without_filler(value: Any, feature: Any) -> Any:
    """Without the null fields of structs. A null within a JSON value is the data's own."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _without_filler(x, feature.get(name)) for name, x in value.items() if x is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_filler(item, feature.feature) for item in value]
    return value


def _datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading even a local file is reported to a server
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"cannot read {name}: {cause}") from error
