"""Each setting's default and meaning, read from the class that validates it. For `--help` and for the manual."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from nemo_rl.cli.config import Config, algorithm_class
from nemo_rl.settings import Settings, flatten


class Description(NamedTuple):
    key: str
    default: Any  # `...` if it is required
    meaning: str


@cache
def _meanings(kind: type) -> dict[str, str]:
    """The string under each field, in the class or the nearest base that has one."""
    found: dict[str, str] = {}
    for base in (base for base in reversed(kind.__mro__) if issubclass(base, Settings)):
        with suppress(OSError):  # a user's class may have no source file
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for field, below in pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return found


def described(kind: type[Settings], prefix: str = "", **given: Any) -> Iterator[Description]:
    """Some defaults depend on settings that are `given`."""
    for name, field in kind.model_fields.items():
        if not (isinstance(field.annotation, type) and issubclass(field.annotation, Settings)):
            default = ... if field.is_required() else field.get_default(call_default_factory=True, validated_data=given)
            yield Description(prefix + name, default, _meanings(kind).get(name, ""))
        elif prefix + name != "generation.eval":
            yield from described(field.annotation, f"{prefix}{name}.")


def written(value: Any) -> str:
    """As the command line takes it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).strip('"')


def listing(algorithm: str, values: Mapping[str, Any]) -> str:
    """All settings of a job, with the values that they have in it."""
    kind, given = algorithm_class(algorithm), flatten(values)
    given = flatten(kind.defaults_for(bool(given.get("model.lora.rank")))) | given
    own = described(kind.Settings, "algorithm.", q_head=given.get("algorithm.q_head", "tied"))
    lines = [f"The settings of this {kind.__name__} job:", ""]
    for key, default, meaning in (*own, *described(Config)):
        value = given.get(key, default)
        lines += [f"{key}={'???' if value is ... else written(value)}"]
        lines += textwrap.wrap(meaning, 100, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)
