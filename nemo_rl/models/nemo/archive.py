"""The files of a checkpoint, in a folder or a tar. A name inside a tar is never used as a path on disk."""

import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from nemo_rl.errors import UserError


class Archive:
    def __init__(self, path: Path, work: Path) -> None:
        self.work = work
        self.compressed = False
        self._tar: tarfile.TarFile | None = None
        self._members: dict[str, tarfile.TarInfo] = {}
        self._files: dict[str, Path] = {}
        if path.is_dir():
            self._files = {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
        else:
            try:
                self._list(path)
            except BaseException:
                self.close()
                raise
        self.names = frozenset(self._files | self._members)

    def _list(self, path: Path) -> None:
        with path.open("rb") as file:
            self.compressed = file.read(2) == b"\x1f\x8b"
        self._tar = tarfile.open(path, "r:gz" if self.compressed else "r:")  # noqa: SIM115
        for member in self._tar:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                raise UserError(f"the member {member.name!r} is not a plain file inside the archive")
            if member.isfile():
                self._members[str(name)] = member
                if self.compressed:  # gzip cannot seek, so take each member as it passes
                    self.unpacked(str(name))

    def open(self, name: str) -> IO[bytes]:
        if name in self._files:
            return self._files[name].open("rb")
        if self._tar and name in self._members and (file := self._tar.extractfile(self._members[name])):
            return file
        raise UserError(f"the file {name} is missing")

    def read(self, name: str, start: int = 0, size: int = -1) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(size)

    def unpacked(self, name: str) -> Path:
        if name not in self._files:
            path = self.work / str(len(self._files))
            with self.open(name) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
            self._files[name] = path
        return self._files[name]

    def close(self) -> None:
        if self._tar:
            self._tar.close()
