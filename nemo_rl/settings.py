"""The base of every group of settings: validation, with errors that name the key and the fix."""

import difflib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nemo_rl import other_names
from nemo_rl.errors import UserError


def listed(value: Any) -> Any:
    """Lets a setting that takes several values be given one, or none."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


Fraction = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


def _name_or_function(value: Any) -> Any:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError("should be file.py:name, or a function")
    return value


NamedFunction = Annotated[Any, BeforeValidator(_name_or_function)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any] | Self | None, prefix: str = "") -> Self:
        """Validate `values`, which the user knows under the dotted key `prefix`. Valid settings pass as they are."""
        if isinstance(values, cls):
            return values
        try:
            return cls.model_validate(values or {})
        except ValidationError as error:
            # A misspelt key often causes the other faults, so it goes first.
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        # Pydantic also names the member of a union that it tried.
        path = [
            part for part in fault["loc"] if isinstance(part, str) and not re.search(r"\[|-|^(bool|float|int)$", part)
        ]
        path = list(map(str, fault["loc"])) if fault["type"] == "extra_forbidden" else path
        key = ".".join(filter(None, [prefix, *path]))
        if fault["type"] == "extra_forbidden":
            key = next(iter(flatten({key: fault["input"]})), key)
            known = list(cls.dotted_keys(prefix))
            raise UserError(f"unknown setting {key}. {other_names.answer(key, known) or suggest(key, known)}")
        if fault["type"] == "missing":
            raise UserError(f"{key} is required: add {key}=...")
        if fault["type"] == "model_type":
            raise UserError(f"{key}={fault['input']!r}: {key} is a group. {suggest(key, cls.dotted_keys(prefix))}")
        raise UserError(f"{key}={fault['input']!r}: {fault['msg'].removeprefix('Value error, ')}")

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            key = f"{prefix}.{name}" if prefix else name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from field.annotation.dotted_keys(key)
            else:
                yield key


def suggest(word: str, choices: Iterable[str]) -> str:
    """A near miss comes first, and then a key that was given without its group or in another."""
    choices = list(choices)
    same_name = [key for key in choices if key.endswith(f".{word.rpartition('.')[2]}")]
    nearest = difflib.get_close_matches(word, choices, 1, 0.9) or difflib.get_close_matches(
        word, same_name or choices, 1, 0
    )
    return f"Did you mean {nearest[0]}?"


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, rest = key.partition(".")
        values = merge(values, {group: nested({rest: value}) if rest else value})
    return values


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_groups = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_groups else value
    return merged


def locate(target: str, key: str, several: bool = False) -> Any:
    """The function or class that a setting names as `file.py:name`, `module:name` or `module.name`.

    With `several` it may be a list of them.
    """
    home, _, name = target.rpartition(":" if ":" in target else ".")
    if not home or name == "py":
        raise UserError(f"{key}={target}: write it as file.py:name or module:name")
    try:
        module = _import_file(Path(home).resolve()) if home.endswith(".py") else import_module(home)
    except Exception as error:
        raise UserError(f"{key}={target}: cannot import {home}: {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not (found is not None and all(map(callable, listed(found) if several else [found]))):
        raise UserError(f"{key}={target}: {home} defines no function or class named {name}")
    return found


def _import_file(path: Path) -> Any:
    """Under a name by which `pickle` finds it again, so that its functions can be sent to other processes."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # also so that it can import the files beside it
    invalidate_caches()
    name, found = path.stem, None
    with suppress(ValueError):
        found = find_spec(name) if name.isidentifier() else None
    if not (found and found.origin == str(path)):  # another module has its name
        name = f"file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
