"""Records from files, folders, Hub data sets and Python, streamed through the `datasets` library."""

import glob
import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.data.text import Record, json_records, numbered, table_records
from nemo_rl.errors import UserError
from nemo_rl.storage import file_digest

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}


class Records:
    """All that the setting `key` names, after any records given in Python. It can be read many times."""

    def __init__(self, key: str, names: Sequence[str] = (), given: Iterable[Any] | None = None) -> None:
        self.key, self._splits = key, _SPLITS.get(key, _SPLITS["data.eval"])
        self._given: Any = given if hasattr(given, "_fingerprint") else list(() if given is None else given)
        self._names = [match for name in names for match in self._resolve(name)]

    def __bool__(self) -> bool:
        return bool(self._names or len(self._given))

    def __iter__(self) -> Iterator[Record]:
        yield from numbered(self._given, self.key)
        for name in self._names:
            record = None
            with _reading(name):
                for record in numbered(self._sets[name], name) if name in self._sets else _stream(name):
                    yield record
            if record is None:
                raise UserError(f"{name} has no rows")

    @cached_property
    def digest(self) -> str:
        """Changes whenever the records do."""
        digest = hashlib.sha256(getattr(self._given, "_fingerprint", "").encode())
        for place, record in numbered(self._given if isinstance(self._given, list) else (), self.key):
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
        if not matches and (name.startswith(("/", ".", "~")) or "*" in name or path.suffix.lower() in _SUFFIXES):
            raise UserError(f"{self.key}={name}: no such file")
        for match in matches:
            if Path(match).suffix.lower() not in _SUFFIXES or Path(match).is_dir():
                raise UserError(f"{self.key}={match} is not of a known kind: {', '.join(_SUFFIXES)}")
        return matches or [name]

    def _folder(self, folder: Path) -> list[str]:
        """Where files or subfolders are named for splits, as in `test.jsonl`, only those of our split."""
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            return [str(folder)]
        found, base = _datasets().data_files, glob.escape(str(folder.absolute()))
        with _reading(str(folder)):
            splits = found.DataFilesDict.from_patterns(found.get_data_patterns(base), base)
        chosen = splits["train"] if list(splits) == ["train"] else splits[self._split(splits, str(folder))]
        files = sorted(name for name in chosen if Path(name).suffix.lower() in _SUFFIXES)
        if len(kinds := sorted({Path(name).suffix.lower() for name in files})) != 1:
            raise UserError(
                f"{self.key}={folder} must hold data files of one kind, but has {' and '.join(kinds) or 'none'}. "
                f"Name them, as in {self.key}='{folder}/*.jsonl'."
            )
        return files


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


def _stream(name: str) -> Iterable[Record]:
    path = Path(name)
    suffix = path.suffix.lower()

    def load(builder: str, **options: Any) -> Any:
        files = glob.escape(str(path.absolute()))
        return _datasets().load_dataset(builder, data_files=files, split="train", streaming=True, **options)

    if suffix in (".parquet", ".arrow"):
        return numbered(load(suffix[1:]), name)
    if not path.stat().st_size:
        return ()
    batches = load("text", encoding="utf-8-sig", keep_linebreaks=True, chunksize=1 << 20).iter(1000)
    lines = (line for batch in batches for line in batch["text"])
    if suffix == ".txt":
        return ((f"{name} line {n}", line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip())
    if "json" in suffix:
        return json_records(name, lines)
    return table_records(name, lines, "," if suffix == ".csv" else "\t")
