"""The console. Only global rank 0 writes to it, as NeMo's rank utilities decide."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

_CELL_CHARACTERS = 240


def is_rank_zero() -> bool:
    from nemo.utils.get_rank import is_global_rank_zero

    return is_global_rank_zero()


def hide_bars() -> None:
    """Those of transformers and the Hub, which every rank would draw. Needs no rank, unlike `calm`."""
    import transformers.utils.logging

    transformers.utils.logging.disable_progress_bar()


def calm() -> None:
    """Drop the libraries' chatter, and on other ranks than 0 the warnings that rank 0 shows too."""
    import huggingface_hub.utils
    from nemo.utils import logging as nemo_logging

    nemo_logging.captureWarnings(False)  # importing NeMo would otherwise swallow every warning
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"(megatron|pytorch_lightning|lightning_fabric)\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"(torch|contextlib|copyreg)")
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device")
    hide_bars()
    if is_rank_zero() and sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()
    if not is_rank_zero():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)


@contextmanager
def hushed(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def say(text: str) -> None:
    if is_rank_zero():
        encoding = sys.stdout.encoding or "utf-8"  # a job's locale may not have every character of its data
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def show_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    if not is_rank_zero():
        return
    table = Table(*rows[0], title=Text(title), title_justify="left", min_width=len(title))
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row.values()))
    console = Console()
    with console.capture() as captured:
        console.print(table)
    say(captured.get().rstrip("\n"))


def cell(value: Any) -> str:
    """A value as short, printable text."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        value = value[-1]["content"]
    text = "" if value is None else str(value)
    return printable(text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…")


def printable(text: str, keep: str = "") -> str:
    """With control characters written out, since a model could drive the terminal with them."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)
