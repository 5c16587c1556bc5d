"""Records from lines of JSON, CSV or TSV.

The readers of `datasets` guess types: the text "007" becomes a number, and "2020-01-01" a date.
"""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any

from nemo_rl.errors import UserError

type Record = tuple[str, Any]  # where it came from, for error messages, and its columns

_SEPARATORS = ",\t;|"


class Cell(str):
    """A table's value, which may stand for a number, a list or nothing at all."""

    __slots__ = ()


def numbered(records: Iterable[Any], name: str) -> Iterator[Record]:
    return ((f"{name} row {number}", record) for number, record in enumerate(records, 1))


def _first(lines: Iterable[str]) -> tuple[int, str, Iterator[str]]:
    """The number and text of the first line that is not blank, and all lines from it on."""
    rest = dropwhile(lambda line: not line[1].strip(), enumerate(lines, 1))
    number, first = next(rest, (0, ""))
    return number, first, chain([first], (line for _, line in rest))


def json_records(name: str, lines: Iterable[str]) -> Iterator[Record]:
    """One object a line, or one array of them."""

    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            raise UserError(f"{name} line {line + error.lineno - 1} is not valid JSON: {error.msg}") from error

    start, first, lines = _first(lines)
    if first.lstrip().startswith("["):
        return numbered(parse("".join(lines), start), name)
    return ((f"{name} line {n}", parse(line, n)) for n, line in enumerate(lines, start) if line.strip())


def table_records(name: str, lines: Iterable[str], usual: str) -> Iterator[Record]:
    """A header and rows, quoted as spreadsheets quote them. Every value is text.

    The separator is the `usual` one, unless the header has only another.
    """
    start, first, lines = _first(lines)
    separator = next((mark for mark in usual + _SEPARATORS if mark in first), usual)
    header: list[str] = []
    for place, cells in _cells(name, lines, separator, start):
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
                raise UserError(f"{place}: the column {repeated[0]!r} comes twice")
        elif len(cells) != len(header):
            raise UserError(
                f"{place} has {len(cells)} values, but the header {header} has {len(header)}. "
                f"Separate values with {separator!r}, and quote those that contain it."
            )
        elif [cell.strip() for cell in cells] == header:
            raise UserError(f"{place} repeats the header. Remove it.")
        else:
            yield place, {column: Cell(cell) for column, cell in zip(header, cells, strict=True) if column}


def _cells(name: str, lines: Iterable[str], separator: str, start: int) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    reader, line = csv.reader(lines, delimiter=separator, strict=True), start
    try:
        for cells in reader:
            # Two stray quotes in a TSV make one well-formed row of all the rows between them.
            tabs = [part.count("\t") for part in "\t".join(cells).split("\n")]
            if separator == "\t" and len(tabs) > 1 and min(tabs) >= len(cells) - 1 > 0:
                raise csv.Error(f"it joins {len(tabs)} lines that each look like a row")
            if any(cell.strip() for cell in cells):
                yield f"{name} line {line}", cells
            line = start + reader.line_num
    except csv.Error as error:
        raise UserError(
            f'{name} line {line} has a stray quote ({error}). Quote the whole value, and write each " in it as "".'
        ) from error
