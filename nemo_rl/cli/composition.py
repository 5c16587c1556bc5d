"""A job's settings, composed by Hydra. Each of these overrides those before it: presets, a recipe, a job file, and
the command line. Any key is let through, to be validated later.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from nemo_rl.cli.arguments import Arguments
from nemo_rl.errors import UserError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a clone
_PRESETS = ("algorithm", "task", "parallel")


@dataclass(frozen=True)
class Composition:
    choices: dict[str, str]  # of presets
    given: dict[str, Any]  # with their interpolations as written

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        from nemo_rl.settings import merge

        words = arguments.settings
        own = {group: words.pop(group) for group in (*_PRESETS, "recipe") if group in words}
        layers = [_read(arguments.job_file) if arguments.job_file else {}]
        layers.append(own | _composed(CONF, None, [f"++{key}={value}" for key, value in words.items()]))
        if recipe := [layer.pop("recipe") for layer in layers if "recipe" in layer]:
            layers.insert(0, _read(CONF / "recipe" / f"{_known('recipe', recipe[-1])}.yaml"))
        choices, given = dict[str, str](), dict[str, Any]()
        for layer in layers:
            named = own if layer is layers[-1] else layer
            for group in (group for group in _PRESETS if isinstance(named.get(group), str)):
                choices[group] = named[group]
                if group == "parallel":  # a layout replaces the whole of another
                    given.pop(group, None)
                elif group == "algorithm" and isinstance(given.get(group), dict):
                    given[group].pop("_target_", None)
            given = merge(given, {key: x for key, x in layer.items() if not (key in _PRESETS and isinstance(x, str))})
        return cls({group: _known(group, name) for group, name in choices.items() if name != "null"}, given)

    @property
    def algorithm(self) -> str | None:
        own = self.given.get("algorithm")
        return (own.get("_target_") if isinstance(own, Mapping) else None) or self.choices.get("algorithm")

    def _presets(self, groups: Sequence[str]) -> dict[str, Any]:
        chosen = [f"{group}={name}" for group, name in self.choices.items() if group in groups]
        tuning = f"{self.choices.get('task')}_{self.choices.get('algorithm')}"
        return _composed(CONF, "config", chosen + [f"tuning={tuning}"] * (CONF / f"tuning/{tuning}.yaml").exists())

    def from_task(self) -> list[str]:
        """The keys that only a task's presets have set."""
        from nemo_rl.settings import flatten

        own = flatten(self.given)
        keys = flatten(self._presets(["algorithm", "task"])) if "task" in self.choices and "run.dir" in own else {}
        return [key for key in keys if key not in ("task", "algorithm._target_") and key not in own]

    def values(self, complete: bool = True) -> dict[str, Any]:
        """If they must be `complete`, none may be left as `???`."""
        from omegaconf import OmegaConf

        from nemo_rl.settings import merge

        with _explained("the settings"):
            config = OmegaConf.create(merge(self._presets(_PRESETS), self.given))
            if complete and (missing := sorted(OmegaConf.missing_keys(config))):
                raise UserError(f"{missing[0]} is required: add {missing[0]}=...")
            values: Any = OmegaConf.to_container(config, resolve=True)
        return values

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.values(complete=False), sort_keys=False, allow_unicode=True)


def _known(group: str, name: Any) -> str:
    names = sorted(path.stem for path in (CONF / group).glob("*.yaml"))
    if name not in names:
        raise UserError(f"{group}={name} is not known. Choose one of: {', '.join(names)}")
    return str(name)


def _read(path: Path) -> dict[str, Any]:
    from nemo_rl.settings import nested

    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the job file {path}: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a job file, which has lines such as `algorithm: sft`")
    if "versions" in values:
        from nemo_rl.run.stored import as_job

        return _literal(as_job(values))
    if path.suffix != ".yaml":
        raise UserError(f"Hydra reads only files that end in .yaml: rename {path}")
    # Its defaults list may name our presets, as well as files beside it.
    composed = _composed(path.parent, path.name, [f"hydra.searchpath=['file://{CONF}']"], path)
    model = composed.get("model")
    return nested(composed | ({"model": {"path": model}} if isinstance(model, str) else {}))


def _literal(value: Any) -> Any:
    """A run has recorded its settings resolved, so `${...}` in one of them is text."""
    if isinstance(value, dict):
        return {key: _literal(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _composed(folder: Path, name: str | None, overrides: list[str], source: object = "the settings") -> dict[str, Any]:
    import hydra
    from omegaconf import OmegaConf

    with _explained(source), hydra.initialize_config_dir(str(folder), version_base="1.3"):
        values: Any = OmegaConf.to_container(hydra.compose(name, overrides))
    return values


@contextmanager
def _explained(source: object) -> Iterator[None]:
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = " ".join(str(error).splitlines()[: 1 if isinstance(error, HydraException) else 2])
        advice = ". Quote a value that has special characters: key='\"a, b\"'" * (not isinstance(source, Path))
        advice += ". For a sweep, add --multirun" * cause.startswith("Ambiguous value")
        key = str(getattr(error, "override", None) or source).lstrip("+")
        raise UserError(f"cannot read {key}: {cause}{advice}") from error
