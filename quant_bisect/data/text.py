"""Read the text files that come with the samples."""

from collections.abc import Iterator
from pathlib import Path

from quant_bisect.errors import InputError


def read_lines(path: Path, what: str) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            yield from lines
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not text in UTF-8. Save it as that: in Excel, as "CSV UTF-8".'
        ) from error


def read_text(path: Path, what: str) -> str:
    return "".join(read_lines(path, what))
