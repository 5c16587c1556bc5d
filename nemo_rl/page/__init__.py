"""One HTML page for a run, or for several side by side. It has no script and loads nothing."""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.page.charts import COLORS, draw_charts
from nemo_rl.page.completions import gather_completions
from nemo_rl.page.rollouts import gather_rollouts
from nemo_rl.page.run import differences, read_runs

# Controls, marks that reorder or hide text, and halves of characters. Joiners stay: emoji and Persian need them.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


def write_page(runs: Sequence[Path], output: Path) -> None:
    """Write the page of these run folders to `output`, whole or not at all."""
    if not 1 <= len(runs) <= len(COLORS):
        raise UserError(f"a report takes 1 to {len(COLORS)} run folders, but got {len(runs)}")
    try:
        page = _render(runs)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        # Publishing replaces whatever has the name, even a whole run folder.
        if output.exists() and not (output.is_file() and output.suffix.lower() in (".html", ".htm")):
            raise UserError(f"output={output} exists and is not an .html file. Choose another name.")
        storage.write_text(output, page)
    except OSError as error:
        with suppress(OSError):
            storage.scratch(output).unlink()
        raise UserError(f"cannot write to output={output}: {error.strerror}") from error


def _render(folders: Sequence[Path]) -> str:
    runs = read_runs(folders)
    environment = Environment(
        autoescape=True, finalize=_visible, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__name__) / "page.html.jinja").read_text(encoding="utf-8"))
    charts, unplotted = draw_charts(runs)
    return template.render(
        runs=runs,
        colors=COLORS,
        differences=differences(runs),
        charts=charts,
        unplotted=unplotted,
        completions=gather_completions(runs),
        rollouts=[gather_rollouts(run) for run in runs],
    )


def _visible(value: Any) -> str:
    """Every value that the template prints passes through here, and is then escaped."""
    if isinstance(value, Markup):
        return value
    return _UNSEEN.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", str(value))
