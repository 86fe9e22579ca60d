"""Writing files so that a failure leaves nothing half written and no input lost."""

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quant_bisect.errors import InputError

StrPath = str | os.PathLike[str]

_STAGE = ".qbisect-"
_KINDS = {".onnx", ".data", ".engine", ".json", ".npy", ".npz", ".pb", ".py", ".toml"}


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` only if the block completes."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as stream:
                yield stream
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        named = Path(*(part for part in path.parts if not part.startswith(_STAGE)))
        raise InputError(
            f"Cannot write {named}: {error.strerror}. Make room, or choose another place."
        ) from error


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A draft of `path`. It, and the files made beside it, move in if the block completes.

    The old file goes first, so that no kill can leave it with the new one's weights or recipe.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_STAGE) as folder:
        yield Path(folder, path.name)
        files = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
        if len(files) > 1:
            path.unlink(missing_ok=True)
        for file in files:
            file.replace(path.with_name(file.name))


def write_text(path: Path, text: str) -> None:
    with atomic(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, document: object) -> None:
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def check_output(path: Path, inputs: Iterable[Path], kind: str) -> None:
    """Refuse, before any work is done, an output that is an input, that is named like a model or
    data but is of another `kind`, or that cannot be written."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give the name of a file to write.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{path} is an input, and inputs are never overwritten. Use another name.")
    if path.suffix.lower() in _KINDS - {kind}:
        raise InputError(
            f"{path} would replace, or pass for, another kind of file. End it in {kind}."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder.")


def newest_first(folder: Path, pattern: str) -> list[Path]:
    """Another run may remove files at any time."""
    times = {}
    for path in folder.glob(pattern):
        with suppress(OSError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=lambda path: -times[path])


def trim(folder: Path, pattern: str, most_bytes: int, *, spare: int = 0) -> None:
    """Remove a cache's oldest files until it is within its size, but never the `spare` newest."""
    size = 0
    for place, path in enumerate(newest_first(folder, pattern)):
        with suppress(OSError):
            if (size := size + path.stat().st_size) > most_bytes and place >= spare:
                path.unlink()


def digest(*parts: object) -> str:
    """A short name for these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
