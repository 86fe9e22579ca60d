"""Labels from a CSV or TSV file, matched to samples by name or by order."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from quant_bisect.data.sentences import TEXT_TITLES
from quant_bisect.data.tables import read_rows
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics import Array

_TITLES = (
    ("label", "labels"),
    ("class", "target", "speaker", "transcript", "transcription"),
    TEXT_TITLES,
)
"""What a column of labels may be called. Of several, the one from the earliest group is taken."""
_NUMBER = r"-?(?!0\d)\d{1,15}(\.\d+)?(E[-+]0[0-9])?"

Column = Sequence[str]


@dataclass(frozen=True)
class Table:
    path: Path
    labels: Sequence[Array]
    others: Sequence[Column]
    """The columns that may name the samples."""

    @classmethod
    def read(cls, path: Path) -> Table:
        rows = read_rows(path, "labels")
        place, headed = _label_column(rows, path)
        columns = list(zip(*rows[headed:], strict=True))
        if not columns:
            raise InputError(f"{path} holds only a header. Give a row for each sample.")
        if not any(columns[place]):
            raise InputError(f"{path}: the column of labels is empty. Fill it in.")
        return cls(path, [_typed(cell) for cell in columns.pop(place)], columns)

    def by_name(self, names: Sequence[str]) -> list[Array] | None:
        """The labels of these files' stems, or None if the table names none of them."""
        indexes = [_index(column) for column in self.others]
        index = max(indexes, key=lambda i: sum(_key(name) in i for name in names), default={})
        missing = [name for name in names if _key(name) not in index]
        if len(missing) == len(names):
            return None
        if missing:
            raise InputError(
                f"{self.path} has no row for {listing(missing, 4)}. "
                "Add the rows, or remove those samples."
            )
        return [self._only(name, index[_key(name)]) for name in names]

    def of(self, names: Sequence[str], count: int | None) -> Sequence[Array]:
        """A label for each sample in turn. `names` is empty unless each sample has its own file."""
        if (named := self.by_name(names)) is not None:
            return named
        if names:
            self._refuse_misplaced(names)
        if count in (None, len(self.labels)):
            return self.labels
        numbered = (re.fullmatch(rf"{re.escape(self.path.stem)}[-_]([0-9]+)", n) for n in names)
        rows = [int(number[1]) for number in numbered if number]
        if rows and len(rows) == count and max(rows) < len(self.labels):
            return [self.labels[row] for row in rows]
        raise self.miscounted(count)

    def miscounted(self, samples: object) -> InputError:
        return InputError(
            f"{self.path} has {len(self.labels)} labels for {samples} samples, and names none of "
            "them. Give a row for each sample in order, under the header `label` or none; or put "
            "the samples' file names in a first column."
        )

    def _refuse_misplaced(self, names: Sequence[str]) -> None:
        """A table that was meant to go by name must not go by order."""
        if strangers := next(filter(_looks_like_names, self.others), None):
            raise InputError(
                f"{self.path} names {listing(strangers, 2)}, and the samples are "
                f"{listing(names, 2)}. Use the samples' names, or remove them to go by order."
            )
        texts = (label.item() for label in self.labels if label.dtype.kind == "U")
        leading = _index([re.split("[,; ]", text)[0] for text in texts])
        if all(_key(name) in leading for name in names):
            raise InputError(
                f"{self.path} has the samples' names where labels should be. Put the name first "
                "and the label second, with a tab between them or, in a .csv file, a comma."
            )

    def _only(self, name: str, rows: Sequence[int]) -> Array:
        if len(found := dict.fromkeys(self.labels[row].item() for row in rows)) > 1:
            raise InputError(
                f"{self.path} gives {name} several labels: {listing(found, 3)}. Keep one row for "
                "it, with spaces between its classes if it has several."
            )
        return self.labels[rows[0]]


def _label_column(rows: Sequence[Sequence[str]], path: Path) -> tuple[int, bool]:
    """Its place, and whether the first row is a header."""
    first = [cell.lower() for cell in rows[0]]
    groups = ([place for place, cell in enumerate(first) if cell in group] for group in _TITLES)
    titled = next(filter(None, groups), [])
    numeric = [bool(re.fullmatch(_NUMBER, row[-1])) for row in rows]
    worded = bool(first[-1]) and not numeric[0] and not re.search(r"[0-9.]", first[0])
    over_numbers = worded and len(rows) > 1 and all(numeric[1:])
    if len(titled) == 1 and not (over_numbers and first[titled[0]] in _TITLES[-1]):
        return titled[0], True
    if len(first) > 2 or len(titled) > 1:
        raise InputError(
            f"{path} has {len(first)} columns, and which holds the labels is not clear. "
            "Give it a header in which that one is called `label`."
        )
    return len(first) - 1, over_numbers


def _typed(cell: str) -> Array:
    if not re.fullmatch(_NUMBER, cell):
        return np.array([cell])
    number = float(cell)
    return np.array([int(number) if number.is_integer() and abs(number) < 2**53 else number])


def _key(name: str) -> str:
    """A spreadsheet drops the zeros before a number."""
    return name.lstrip("0") or "0" if name.isdigit() else name


def _index(column: Column) -> dict[str, list[int]]:
    """The rows of each file name, with its suffix and without, and with each of its folders."""
    index: dict[str, list[int]] = {}
    for row, cell in enumerate(column):
        file = PureWindowsPath(cell)
        folders = ("".join(f"{part}/" for part in file.parts[n:-1]) for n in range(len(file.parts)))
        for name in {folder + end for folder in folders for end in (file.name, file.stem)}:
            index.setdefault(_key(name), []).append(row)
    return index


def _looks_like_names(column: Column) -> bool:
    """As against sentences, or the numbers of the rows."""
    words = all(len(cell.split()) == 1 and not cell.isdigit() for cell in column)
    return words and len(set(column)) == len(column)
