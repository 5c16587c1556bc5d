"""Files and folders that appear whole or not at all, even if the machine dies."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError


def cache(kind: str) -> Path:
    """A folder for what can be made again, beside Hugging Face's. In a read-only home it lasts for this process."""
    from huggingface_hub import cached_assets_path

    with suppress(OSError):
        if os.access(folder := cached_assets_path("nemo-rl-trainer", kind), os.W_OK):
            return folder
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


type Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""A `map` that may run its items on other ranks."""


def file_digests(paths: Sequence[Path], spread: Spread | None = None, readers: int = 16) -> list[str]:
    """With `spread`, up to `readers` ranks each hash some of the files, and all get every digest."""

    def hash_some(first: int) -> list[str]:
        try:
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(file_digest, paths[first::step]))
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    step = min(readers, len(paths)) if spread else 1
    parts = list((spread or map)(hash_some, range(step)))
    return [parts[number % step][number // step] for number in range(len(paths))]


def checksum(path: Path) -> str:
    """Finds damage, though not forgery, as fast as a disk can read."""
    import xxhash

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def scratch(path: Path) -> Path:
    """Where `path` is written before it is published."""
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch(path).write_text(text, encoding="utf-8", errors="backslashreplace")  # half a character is JSON then
    publish(path)


def publish(path: Path, synced: Collection[str] = ()) -> None:
    """Move `scratch(path)` into place. `synced` names the files in it that are on the disk already."""
    staged = scratch(path)
    for item in [*staged.rglob("*"), staged]:
        if str(item.relative_to(staged)) not in synced:
            sync(item)
    if path.is_dir():
        discard(path)
    staged.replace(path)
    sync(path.parent)


def discard(folder: Path) -> None:
    """Delete a folder, so that a kill part of the way leaves nothing under its name."""
    doomed = folder.with_name(f".{folder.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def sweep(parent: Path, pattern: str) -> None:
    """Delete what an interrupted writer left in `parent`, of folders whose names match `pattern`."""
    for leftover in [*parent.glob(f".{pattern}.partial"), *parent.glob(f".{pattern}.old.partial")]:
        shutil.rmtree(leftover, ignore_errors=True)
