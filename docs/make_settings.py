"""python docs/make_settings.py: rewrite the manual's tables of settings from the classes that validate them.

A page asks for a table with `<!-- settings: GROUP ... -->` or `<!-- settings: algorithm NAME ... -->`, and ends
it with `<!-- end -->`.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.algorithms.settings import ALGORITHMS
from nemo_rl.cli.config import Config, algorithm_class
from nemo_rl.cli.descriptions import described, written
from nemo_rl.settings import Settings, flatten, merge


def _shown(value: object) -> str:
    return "required" if value is ... else "none" if value in (None, (), {}) else f"`{written(value)}`"


def _rows(kind: type[Settings], prefix: str, **given: str) -> Iterator[tuple[str, str, str]]:
    for key, default, meaning in described(kind, prefix, **given):
        if not meaning:
            raise LookupError(f"{key} needs a string under its field that says what it means")
        yield key, _shown(default), meaning


def _algorithm_rows(name: str, **given: str) -> Iterator[tuple[str, str, str]]:
    kind = algorithm_class(name)
    yield from _rows(kind.Settings, "algorithm.", **given)
    for key, value in flatten(merge({"optim": {"lr": Config.model_fields["optim"].default.lr}}, kind.defaults)).items():
        yield key, _shown(value), "This algorithm has its own default for this setting."


def table(names: list[str]) -> str:
    """Algorithms stand side by side, each with its defaults."""
    if names == ["algorithm", "ilql"]:
        columns = {f"With `{head}`": list(_algorithm_rows("ilql", q_head=head)) for head in ("tied", "full")}
    elif names[0] == "algorithm":
        columns = {ALGORITHMS[name]: list(_algorithm_rows(name)) for name in names[1:]}
    else:
        columns = {"Default": [row for name in names for row in _rows(Config, "") if row[0].split(".")[0] == name]}
    meanings = {key: meaning for rows in columns.values() for key, _, meaning in rows}
    lines = [["Key", *columns, "Meaning"], ["---"] * (len(columns) + 2)]
    for key in sorted(meanings, key=lambda key: not key.startswith("algorithm.")):
        defaults = [next((default for other, default, _ in rows if other == key), "") for rows in columns.values()]
        lines.append([f"`{key}`", *defaults, meanings[key]])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def filled(page: Path) -> str:
    pattern = r"(<!-- settings: ([a-z_ ]+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}\n{table(m[2].split())}\n{m[3]}", page.read_text(), flags=re.S)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(filled(path))
