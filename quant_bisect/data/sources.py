"""Turn whatever `--data` names into a stream of feeds."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from quant_bisect.data import LABELS, Feed
from quant_bisect.data.arrays import open_batch
from quant_bisect.data.inputs import Input
from quant_bisect.data.labels import Table
from quant_bisect.data.python import Named, conform, iterate
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath

Data = StrPath | Iterable[Any]
"""A path, `file.py:function`, or an iterable of feeds."""

_ARRAYS = (".npy", ".npz")
_TEST_SETS = "test_data_set_*"
_FORMS = "an .npy or .npz file, a folder of them, or file.py:function"


@dataclass(frozen=True)
class Samples:
    """A stream of feeds that may be read once. An empty stream is an error."""

    feeds: Iterable[Feed]
    source: str | None = None
    """What `--data` would say to get these samples, if anything can."""
    count: int | None = None
    files: tuple[Path, ...] = ()
    synthetic: bool = False
    names: tuple[str, ...] = ()
    """The stem of each sample's file or folder, if each has its own."""

    def __iter__(self) -> Iterator[Feed]:
        empty = True
        for feed in self.feeds:
            empty = False
            yield feed
        if empty:
            raise InputError(f"{self.source or 'The data'} holds no samples. Give {_FORMS}.")

    def labelled(self, table: Table) -> "Samples":
        """Where the samples are known by now, so is a table that does not fit them."""
        labels = table.of(self.names, self.count)

        def feeds() -> Iterator[Feed]:
            count = 0
            for count, feed in enumerate(self, 1):
                if count > len(labels):
                    raise table.miscounted("more")
                yield {**feed, LABELS: labels[count - 1]}
            if count < len(labels):
                raise table.miscounted(count)

        return replace(self, feeds=feeds(), files=(*self.files, table.path))

    def first(self, limit: int | None) -> "Samples":
        if limit is None:
            return self
        count = limit if self.count is None else min(limit, self.count)
        return replace(self, feeds=islice(self.feeds, limit), count=count)


def data_beside(model: Path) -> Path | None:
    """`model.data.npz`, `model.samples/` or the folder of `test_data_set_*`, if there is one."""
    for path in (model.with_suffix(".data.npz"), model.with_suffix(".samples")):
        if path.exists():
            return path
    return model.parent if any(model.parent.glob(_TEST_SETS)) else None


def open_samples(data: Data, inputs: Sequence[Input]) -> Samples:
    """Headers are checked now, so that most bad data is refused before any model runs."""
    if isinstance(data, Mapping | np.ndarray):
        return Samples(conform([data], inputs, "the data", stacked=True))
    if not isinstance(data, str | os.PathLike):
        count = len(data) if isinstance(data, Sequence) else None
        return Samples(conform(iterate(data), inputs, "the data"), count=count)

    source = os.fspath(data)
    function = Named.parse(source)
    path = function.path if function else Path(source)
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Give {_FORMS}.")
    if function:
        feeds = conform(function.items(), inputs, source)
        return Samples(feeds, source, files=(path,))
    if path.is_dir():
        return _folder(path, inputs)
    if path.suffix.lower() not in _ARRAYS:
        raise InputError(f"Cannot read samples from {path}. Give {_FORMS}.")
    return _arrays([path], inputs, source, stacked=True)


def _folder(path: Path, inputs: Sequence[Input]) -> Samples:
    if sets := _in_order(path.glob(_TEST_SETS)):
        files = [_in_order(folder.glob("input_*.pb")) for folder in sets]
        feeds = conform(([_tensor(file) for file in group] for group in files), inputs, str(path))
        every = tuple(file for group in files for file in group)
        return Samples(feeds, str(path), len(sets), every, names=tuple(s.name for s in sets))
    arrays = [f for f in path.iterdir() if f.suffix.lower() in _ARRAYS and f.name[0] != "."]
    if not arrays:
        raise InputError(f"{path} holds no .npy or .npz file. Give {_FORMS}.")
    return _arrays(_in_order(arrays), inputs, str(path), stacked=False)


def _arrays(files: list[Path], inputs: Sequence[Input], source: str, *, stacked: bool) -> Samples:
    def feeds() -> Iterator[Feed]:
        for file in files:
            with open_batch(file, inputs, stacked=stacked) as batch:
                yield from batch

    counts = []
    for file in files:
        with open_batch(file, inputs, stacked=stacked) as batch:
            counts.append(batch.count)
    names = tuple(file.stem for file in files) if set(counts) == {1} else ()
    return Samples(feeds(), source, sum(counts), tuple(files), names=names)


def _tensor(path: Path) -> Any:
    try:
        tensor = onnx.load_tensor(path)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values lie in another file")
        return onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an ONNX tensor ({error}). Save it again.") from error


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted so that 2 comes before 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))
