"""Tell the samples in a folder from the files that lie beside them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path

from quant_bisect.data.sentences import holds_sentences
from quant_bisect.errors import InputError


class Kind(StrEnum):
    AUDIO = "audio"
    IMAGES = "images"
    TEXT = "text"


_SUFFIXES = {
    Kind.AUDIO: ".wav .flac .ogg .oga .opus .mp3 .aif .aiff",
    Kind.IMAGES: ".jpg .jpeg .png .bmp .webp .tif .tiff .gif .ppm .pgm",
    Kind.TEXT: ".txt .tsv .csv",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_OF_THE_SYSTEM = r"(\.|~\$|__).*|thumbs\.db|desktop\.ini"
_ABOUT_THE_DATA = r"readme|licen[cs]e|copying|notice|labels?|classes|transcripts?|vocab"


def kind_of(file: Path) -> Kind | None:
    return _KINDS.get(file.suffix.lower())


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted so that 2 comes before 10."""

    def key(path: Path) -> tuple[list[str], Path]:
        return [re.sub(r"\d+", lambda n: n[0].zfill(20), part) for part in path.parts], path

    return sorted(paths, key=key)


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    found = (file for file in folder.iterdir() if file.suffix.lower() in suffixes)
    return in_order(file for file in found if not file.name.startswith("."))


def recordings(folder: Path) -> list[Path]:
    """At any depth, the audio or the images, or else the files of the commonest type."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for file in _walk(folder):
        groups[kind_of(file) or file.suffix.lower()].append(file)
    audio, images = groups[Kind.AUDIO], groups[Kind.IMAGES]
    if audio and len(audio) == len(images):
        raise InputError(f"{folder} holds as many audio files as images. Give a folder of one.")
    if audio or images:
        return in_order(audio if len(audio) > len(images) else images)
    text = groups.pop(Kind.TEXT, [])
    others = [list(filter(_is_data, files)) for _, files in sorted(groups.items())]
    wordy = list(filter(holds_sentences, filter(_is_data, text)))
    commonest = max([wordy, *others], key=len) or filter(_is_data, text)
    return in_order(commonest)


def sample_names(files: Sequence[Path], folder: Path) -> tuple[str, ...]:
    """The stems or, if two are alike, the paths within the folder."""
    stems = tuple(file.stem for file in files)
    if len(set(stems)) == len(stems):
        return stems
    return tuple(file.relative_to(folder).with_suffix("").as_posix() for file in files)


def _is_data(file: Path) -> bool:
    return not re.fullmatch(_ABOUT_THE_DATA, file.stem.lower())


def _walk(folder: Path) -> Iterator[Path]:
    """Links to folders are followed, each once."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_the_users, folders))
        yield from (Path(parent, name) for name in filter(_is_the_users, files))


def _is_the_users(name: str) -> bool:
    return not re.fullmatch(_OF_THE_SYSTEM, name.lower())
