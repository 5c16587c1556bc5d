"""The words of a command line: a command, Hydra's flags, and settings as `key=value`."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

from nemo_rl.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


@dataclass(frozen=True)
class Arguments:
    command: str | None
    words: tuple[str, ...]
    job_file: Path | None = None
    multirun: bool = False
    shows_config: bool = False
    help: bool = False
    version: bool = False

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config-path", "-cp", "--config-dir", "-cd")
        parser.add_argument("--config-name", "-cn")
        parser.add_argument("--cfg", "-c", choices=["job"])
        for flag in (["--multirun", "-m"], ["--help", "-h"], ["--version"], ["--resolve"]):
            parser.add_argument(*flag, action="store_true")
        flags, rest = parser.parse_known_args(words)
        command, job_file = rest.pop(0) if rest and "=" not in rest[0] else None, None
        if rest and not (command or flags.help):
            raise UserError(f"a command comes first, as in: nemo-rl train {rest[0]}")
        if flags.config_path or flags.config_name:
            name = flags.config_name or "config"
            name += "" if name.endswith((".yaml", ".yml")) else ".yaml"
            job_file = Path(flags.config_path or "", Path(name).expanduser()).expanduser().absolute()
        if command in ("export", "report") and (job_file or flags.cfg):
            raise UserError(f"nemo-rl {command} takes no job file")
        return cls(command, tuple(rest), job_file, flags.multirun, bool(flags.cfg), flags.help, flags.version)

    @property
    def settings(self) -> dict[str, str]:
        """The last value of each key. A leading + makes no difference."""
        for word in self.words:
            if "=" not in word or word.startswith(("-", "~", "=")):
                raise UserError(f"cannot read {word}: write settings as key=value")
        return {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in self.words)}

    def changed(self, settings: Mapping[str, str]) -> Self:
        return replace(self, words=tuple(f"{key}={value}" for key, value in {**self.settings, **settings}.items()))

    def only(self, *keys: str) -> Self:
        return replace(self, words=tuple(f"{key}={value}" for key, value in self.settings.items() if key in keys))
