"""Text samples: the lines of a .txt file, or a column of a table."""

from collections.abc import Iterator
from pathlib import Path

from quant_bisect.data.tables import read_rows
from quant_bisect.data.text import read_lines
from quant_bisect.errors import InputError, listing

TEXT_TITLES = ("text", "sentence")
_HEADER_WITHIN = 10


def sentences(path: Path) -> Iterator[str]:
    if path.suffix.lower() == ".txt":
        return filter(None, map(str.strip, read_lines(path, "text")))
    return _column(path)


def holds_sentences(path: Path) -> bool:
    """As against a table of something else."""
    return path.suffix.lower() == ".txt" or _header(read_rows(path, "text")) is not None


def _header(rows: list[list[str]]) -> tuple[int, int] | None:
    """The row and the column of the title."""
    titled = (
        (number, place)
        for number, row in enumerate(rows[:_HEADER_WITHIN])
        for place, cell in enumerate(row)
        if cell.lower() in TEXT_TITLES
    )
    return next(titled, None)


def _column(path: Path) -> Iterator[str]:
    rows = read_rows(path, "text")
    if (header := _header(rows)) is None:
        raise InputError(
            f"{path} has no column called text or sentence: its first row is "
            f"{listing((repr(cell[:30]) for cell in rows[0]), 6)}. Give it such a header."
        )
    number, place = header
    if sum(cell.lower() in TEXT_TITLES for cell in rows[number]) > 1:
        raise InputError(f"{path} has several columns called text or sentence. Keep one.")
    for index, row in enumerate(rows[number + 1 :], 1):
        if not row[place]:
            raise InputError(f"{path}: row {index} below the header has no text. Remove it.")
        yield row[place]
