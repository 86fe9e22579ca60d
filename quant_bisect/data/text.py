"""Read the text files that come with the samples."""

from pathlib import Path

from quant_bisect.errors import InputError


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not text in UTF-8. Save it as that: in Excel, as "CSV UTF-8".'
        ) from error
