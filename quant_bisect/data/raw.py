"""Headerless `.raw` files, and the lists of them that QNN and SNPE take."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.arrays import SAMPLE_LIMIT
from quant_bisect.data.inputs import Input, Shape, required, without_labels
from quant_bisect.data.text import read_lines
from quant_bisect.errors import InputError, listing, suggestion
from quant_bisect.metrics import Array

Row = Mapping[Input, Path]
"""One sample's files, in the order of the inputs."""

_RAW = r"""\.(raw|bin|dat)["']?(?=[\s,;]|$)"""
_ENTRY = r"""(?:"[^"]*"|[^\s,;"])+"""
_FIRST_LINES = 5


def is_list(path: Path) -> bool:
    """A .txt file is one if most of its first lines name files. Otherwise it holds sentences."""
    if (suffix := path.suffix.lower() if path.is_file() else "") != ".txt":
        return suffix in (".lst", ".list")
    first = [line for _, line in islice(_lines(path), _FIRST_LINES)]
    return 2 * sum(bool(re.search(rf"{_RAW}|:=", line, re.I)) for line in first) > len(first)


def listed_rows(path: Path, inputs: Sequence[Input]) -> list[Row]:
    specs = without_labels(inputs)
    return [_row(line, specs, path, f"{path}, line {number}") for number, line in _lines(path)]


def lone_rows(files: Sequence[Path], inputs: Sequence[Input]) -> list[Row]:
    if len(needed := required(inputs)) != 1:
        raise InputError(
            f"{files[0]} holds one input, but the model takes {listing(needed)}. Give --data a "
            "list in a .txt file, with a line such as `a:=a0.raw b:=b0.raw` for each sample."
        )
    return [{needed[0]: file} for file in files]


def raw_feeds(rows: Sequence[Row]) -> Iterator[Feed]:
    """Every file's size is checked now."""
    for row in rows:
        for spec, file in row.items():
            _shape(spec, file)
    return ({spec.name: _read(spec, file) for spec, file in row.items()} for row in rows)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines that begin with # or % name the outputs to save."""
    numbered = enumerate(map(str.strip, read_lines(path, "list")), 1)
    return ((number, line) for number, line in numbered if line and line[0] not in "#%")


def _row(line: str, inputs: Sequence[Input], path: Path, where: str) -> Row:
    """A line with one file in it is not divided, so that its path may hold spaces."""
    line = re.sub(r"\s*:=\s*", ":=", line)
    lone = len(re.findall(_RAW, line, re.I)) == 1 == len(required(inputs))
    words = [line.rstrip(",;")] if lone else re.findall(_ENTRY, line)
    entries = [word.replace('"', "").rpartition(":=") for word in words]
    specs = _specs([name for name, _, _ in entries], inputs, where)
    files = {spec: _find(entry[2], path, where) for spec, entry in zip(specs, entries, strict=True)}
    return {spec: files[spec] for spec in inputs if spec in files}


def _specs(names: Sequence[str], inputs: Sequence[Input], where: str) -> Sequence[Input]:
    needed, known = required(inputs), {spec.name: spec for spec in inputs}
    if not any(names) and len(names) in (len(needed), len(inputs)):
        return needed if len(names) == len(needed) else inputs
    for name in filter(None, names):
        if name not in known:
            raise InputError(
                f"{where}: the model has no input {name!r}. {suggestion(name, list(known))}"
            )
    specs = [known[name] for name in dict.fromkeys(names) if name]
    if len(specs) < len(names) or not set(needed) <= set(specs):
        raise InputError(
            f"{where} does not give one file for each of {listing(needed)}. Give them in that "
            "order, or each as NAME:=PATH, with quotes round a path that holds spaces."
        )
    return specs


def _find(written: str, path: Path, where: str) -> Path:
    """The tools read a relative path from the current folder, and people from the list's."""
    name = written.replace("\\", "/")
    found = [file for file in (path.parent / name, Path(name)) if file.is_file()]
    if not found:
        raise InputError(
            f"{where}: there is no file {written}, beside the list or in the current folder. "
            "Correct the path."
        )
    if not found[0].samefile(found[-1]):
        raise InputError(
            f"{where}: {written} is both beside the list and in the current folder. "
            "Write the whole path, or run from another folder."
        )
    return found[0]


def _shape(spec: Input, file: Path) -> Shape:
    """A dynamic batch is 1, and the file's size gives one other dynamic axis."""
    sizes = list(spec.shape or ())
    if len(sizes) > 1:
        sizes[0] = sizes[0] or 1
    if spec.shape is None or sizes.count(None) > 1:
        raise InputError(
            f"{file} has no header, and its size does not give the shape of {spec}. "
            "Save the samples as .npy or .npz files."
        )
    held, step = file.stat().st_size, math.prod(filter(None, sizes)) * spec.dtype.itemsize
    if held > SAMPLE_LIMIT:
        raise InputError(f"{file}: one sample of {spec.name} is over 2 GiB. Cut it up.")
    if held % step if None in sizes else held != step:
        takes = f"a multiple of {step}" if None in sizes else step
        raise InputError(
            f"{file} has {held} bytes, and the input {spec} takes {takes}. "
            f"Write one sample in a file, as {spec.dtype}."
        )
    return tuple(size or held // step for size in sizes)


def _read(spec: Input, file: Path) -> Array:
    values = np.fromfile(file, spec.dtype.newbyteorder("<")).reshape(_shape(spec, file))
    if spec.dtype.kind in "iu" and spec.dtype.itemsize >= 4 and _whole_floats(values):
        raise InputError(
            f"{file} looks like float32 values, and the input is {spec}. Write it as {spec.dtype}."
        )
    return spec.cast(values, str(file))


def _whole_floats(values: Array) -> bool:
    """QNN's tools take float32 for any input. Read as integers, those are over a billion."""
    floats = values.reshape(-1).view("<f4")
    with np.errstate(invalid="ignore"):
        whole = (floats == np.rint(floats)) & (np.abs(floats) < 2**24)
    return bool(whole.all() and floats.any())
