"""What a search has measured so far, kept on disk so that a rerun resumes it.

A search is a function of its seed and its measurements. Replaying those restores it exactly.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant_bisect.errors import InputError
from quant_bisect.files import trim, write_json

MOST_BYTES = 2**26


class Journal:
    """With no path, or one that cannot be written, it lasts only as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.entries: dict[str, Any] = {}
        if path:
            with suppress(OSError, TypeError, ValueError):
                self.entries = dict(json.loads(path.read_bytes()))

    @classmethod
    def kept(cls, folder: Path, key: str) -> "Journal":
        """That of the search with this key. The oldest of those never finished make room."""
        journal = cls(folder / f"search-{key}.json")
        trim(folder, "search-*.json", MOST_BYTES)
        return journal

    def record(self, entries: Mapping[str, Any]) -> None:
        self.entries.update(entries)
        if self._path and entries:
            with suppress(InputError):
                write_json(self._path, self.entries)

    def discard(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()
