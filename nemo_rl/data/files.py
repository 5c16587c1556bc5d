"""Records from files and Hub data sets, read through the `datasets` library.

JSON and CSV are taken from it as lines of text, because its own readers of them guess types: the
text "007" becomes a number, and "2020-01-01" a date.
"""

import csv
import glob
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError

Record = tuple[str, Any]  # where it came from, for error messages, and its columns

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")


def resolve(names: Sequence[str], key: str) -> list[str]:
    """The files that names and patterns stand for. Hub data sets stay as they are."""
    found = []
    for name in names:
        path = Path(name).expanduser()
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches and (name.startswith(("/", ".", "~")) or "*" in name or path.suffix.lower() in _SUFFIXES):
            raise UserError(f"{key}={name}: no such file")
        for match in matches:
            if Path(match).is_dir():
                raise UserError(f"{key}={match} is a folder. Name its files, as in {key}={match}/*.jsonl")
            if Path(match).suffix.lower() not in _SUFFIXES:
                raise UserError(f"{key}={match} is not of a known kind: {', '.join(_SUFFIXES)}")
        found += matches or [name]
    return found


def read(name: str, split: str) -> list[Record]:
    """A file's records, or those of the Hub data set `owner/name[:config][@split]`."""
    if records := _records(name, split):
        return records
    raise UserError(f"{name} has no rows")


def _records(name: str, split: str) -> list[Record]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading even a local file is reported to a server
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    path = Path(name)
    suffix = path.suffix.lower()

    def stream(builder: str, **options: Any) -> Any:
        files = glob.escape(str(path.absolute()))
        return datasets.load_dataset(builder, data_files=files, split="train", streaming=True, **options)

    try:
        if not path.is_file():
            repository, _, chosen = name.partition("@")
            return numbered(datasets.load_dataset(*repository.split(":"), split=chosen or split), name)
        if suffix in (".parquet", ".arrow"):
            return numbered(stream(suffix[1:]), name)
        batches = stream("text", encoding="utf-8-sig", keep_linebreaks=True).iter(10_000) if path.stat().st_size else []
        lines = [line for batch in batches for line in batch["text"]]
    except UnicodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"cannot read {name}: {cause}") from error
    if suffix == ".txt":
        return [(f"{name} line {n}", line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip()]
    return _json(name, lines) if "json" in suffix else list(_table(name, lines, "," if suffix == ".csv" else "\t"))


def numbered(records: Iterable[Any], name: str) -> list[Record]:
    return [(f"{name} row {number}", record) for number, record in enumerate(records, 1)]


def _json(name: str, lines: list[str]) -> list[Record]:
    """One object a line, or one array of them."""

    def parse(text: str, line: int | None = None) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise UserError(f"{name} line {line or error.lineno} is not valid JSON: {error.msg}") from error

    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if filled and filled[0][1].lstrip().startswith("["):
        return numbered(parse("".join(lines)), name)
    return [(f"{name} line {number}", parse(line, number)) for number, line in filled]


def _table(name: str, lines: list[str], delimiter: str) -> Iterator[Record]:
    """A header and rows, quoted as spreadsheets quote them. Every value is text."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{name} line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
                    raise UserError(f"{place}: the column {repeated[0]!r} comes twice")
            elif len(cells) != len(header):
                raise UserError(
                    f"{place} has {len(cells)} values, but the header {header} has {len(header)}. "
                    f"Separate values with {delimiter!r}, and quote those that contain it."
                )
            else:
                yield place, {column: cell for column, cell in zip(header, cells, strict=True) if column}
    except csv.Error as error:
        raise UserError(
            f'{name} line {line} has a stray quote ({error}). Quote the whole value, and write each " in it as "".'
        ) from error
