"""NeMo's own GPT checkpoints, converted once into a cached Hugging Face folder."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from nemo_rl import storage
from nemo_rl.errors import UserError, out_of_memory
from nemo_rl.models.nemo.archive import Archive
from nemo_rl.models.nemo.config import CONFIG_FILES, read_config
from nemo_rl.models.nemo.tokenizer import read_tokenizer, save_tokenizer
from nemo_rl.models.nemo.translation import Translation
from nemo_rl.models.nemo.weights import read_weights
from nemo_rl.models.tensors import INDEX_FILE, write_model

_VERSION = 1  # raise it when the same checkpoint would be converted differently
_FILE_BYTES = 512 << 20
_ENTRY_FILES = ("model.safetensors", INDEX_FILE)


def is_nemo(path: Path) -> bool:
    if path.is_dir():
        return not (path / "config.json").exists() and any((path / name).is_file() for name in CONFIG_FILES)
    return path.suffix == ".nemo" and path.is_file()


class Converted:
    """Making one puts the config and the tokenizer in `folder`. Any number of processes may do so at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = storage.cache("models") / _key(path)
        self._work = self.folder.with_name(f".{self.folder.name}.work")
        if not self._has_description():
            with self._turn():
                if not self._has_description():
                    self._describe()

    def write_weights(self) -> None:
        if self._has_weights():
            return
        with self._turn():
            if self._has_weights():
                return
            vocabulary = json.loads((self.folder / "config.json").read_bytes())["vocab_size"]
            with closing(Archive(self.path, self._work)) as archive:
                config = read_config(archive)
                translation = Translation(config, read_weights(archive, config, data=True), vocabulary)
                staged = self._work / "weights"
                staged.mkdir()
                write_model(translation.tensors(), staged, _FILE_BYTES)
            for file in sorted(staged.iterdir(), key=lambda file: file.name in _ENTRY_FILES):  # the index goes last
                storage.sync(file)
                file.replace(self.folder / file.name)
                storage.sync(self.folder)

    def _has_weights(self) -> bool:
        index = self.folder / INDEX_FILE
        names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        return all((self.folder / name).exists() for name in set(names))

    def _has_description(self) -> bool:
        """Whatever cleans a cache may delete any of its files."""
        tokenizer = any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
        return tokenizer and all((self.folder / name).exists() for name in ("config.json", "tokenizer_config.json"))

    def _describe(self) -> None:
        staged = storage.scratch(self.folder)
        staged.mkdir()
        with closing(Archive(self.path, self._work)) as archive:
            config = read_config(archive)
            weights = read_weights(archive, config, data=archive.compressed)
            tokenizer = read_tokenizer(archive, config.tokenizer)
            translation = Translation(config, weights, len(tokenizer))
            ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
            (staged / "config.json").write_text(json.dumps(translation.fields() | ids, indent=2))
            save_tokenizer(tokenizer, staged)
            if archive.compressed:  # it had to be unpacked for its shapes, and once is enough
                write_model(translation.tensors(), staged, _FILE_BYTES)
        storage.publish(self.folder)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """This process alone, with an empty work folder."""
        from filelock import FileLock

        def clear() -> None:
            for folder in (self._work, storage.scratch(self.folder)):
                shutil.rmtree(folder, ignore_errors=True)

        with FileLock(self.folder.with_suffix(".lock")):
            try:
                clear()
                self._work.mkdir()
                yield
            except UserError as error:
                raise UserError(f"model.path={self.path}: {error}") from error
            except Exception as error:  # a damaged file can make its reader raise anything
                if out_of_memory(error):
                    raise
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                raise UserError(f"model.path={self.path} was not converted into {self.folder}: {reason}") from error
            finally:
                clear()


def _key(path: Path) -> str:
    """From the files' sizes and times, since hashing their contents would take minutes at every start."""
    root = path.resolve()
    files = sorted(file for file in root.rglob("*") if file.is_file()) if root.is_dir() else [root]
    stamps = [(str(file), (about := file.stat()).st_size, about.st_mtime_ns, about.st_ctime_ns) for file in files]
    return hashlib.sha256(json.dumps([_VERSION, stamps]).encode()).hexdigest()[:24]
