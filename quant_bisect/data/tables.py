"""The cells of a CSV or TSV file, as a spreadsheet saves it."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from quant_bisect.data.text import read_text
from quant_bisect.errors import InputError


def read_rows(path: Path, what: str) -> list[list[str]]:
    """Of equal length, without the empty rows and columns, or a title above the table."""
    try:
        rows = _cells(read_text(path, what), path)
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). Give a CSV or TSV file.") from error
    if not rows:
        raise InputError(f"{path} holds no {what}. Give a row for each sample.")
    if _is_table(rows):
        rows = list(dropwhile(lambda row: _filled(row) < 2, rows))
    used = sorted({place for row in rows for place, cell in enumerate(row) if cell})
    if spilt := [row for row in rows if any(row[len(rows[0]) :])]:
        raise InputError(
            f"{path}: the row of {spilt[0][0][:40]!r} has more cells than the first. "
            "Put quotes round text that holds the separator."
        )
    return [[row[place] if place < len(row) else "" for place in used] for row in rows]


def _cells(text: str, path: Path) -> list[list[str]]:
    """Where the comma is the decimal mark, Excel puts semicolons in a CSV file. It then leaves
    commas unquoted, even in a file of one column."""
    tabbed = _split(text, "\t")
    if path.suffix.lower() != ".csv" or _is_table(tabbed):
        return tabbed
    if _is_table(rows := _split(text, ";")) or _is_table(rows := _split(text, ",")):
        return rows
    return rows if rows and len(rows[0]) > 1 else tabbed


def _split(text: str, separator: str) -> list[list[str]]:
    """A spreadsheet encloses cells in quotes. Where they do not pair up, or would swallow whole
    rows of a TSV file, they are text."""

    def cells(**dialect: Any) -> list[list[str]]:
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
        return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]

    with suppress(csv.Error):
        rows = cells(strict=True)
        if not any("\t" in cell and "\n" in cell for row in rows for cell in row):
            return rows
    return cells(quoting=csv.QUOTE_NONE)


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _is_table(rows: Sequence[Sequence[str]]) -> bool:
    """Whether every row has several cells, but for a title."""
    body = list(dropwhile(lambda row: _filled(row) < 2, rows))
    return 2 * len(body) >= len(rows) > 0 and all(len(row) > 1 for row in body)
