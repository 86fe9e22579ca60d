"""Turn whatever `--data` names into a stream of feeds."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from quant_bisect.data import LABELS, Feed, Piece, raw
from quant_bisect.data.arrays import open_batch
from quant_bisect.data.folders import files_in, in_order, kind_of, recordings, sample_names
from quant_bisect.data.inputs import Input, required
from quant_bisect.data.labels import Table
from quant_bisect.data.processor import Processor
from quant_bisect.data.python import Named, conform, iterate
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath

Data = StrPath | Iterable[Any]
"""A path, `file.py:function`, or an iterable of feeds."""

_ARRAYS = (".npy", ".npz")
_TEST_SETS = "test_data_set_*"
_RAW = (".raw",)
_FORMS = (
    "an .npy or .npz file, a folder of them, a list of .raw files, file.py:function, "
    "or audio, images or text with --processor"
)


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
    origins: int | None = None
    """The number of files or lines that a processor is given. Each has one label."""

    def __iter__(self) -> Iterator[Feed]:
        empty = True
        for feed in self.feeds:
            empty = False
            yield feed
        if empty:
            raise InputError(f"{self.source or 'The data'} holds no samples. Give {_FORMS}.")

    def labelled(self, table: Table) -> "Samples":
        """Where the samples are known by now, so is a table that does not fit them."""
        labels = table.of(self.names, self.origins or self.count)

        def feeds() -> Iterator[Feed]:
            count = 0
            for count, feed in enumerate(self, 1):
                row = feed.origin if self.origins and isinstance(feed, Piece) else count - 1
                if row >= len(labels):
                    raise table.miscounted("more")
                labelled = copy(feed) if isinstance(feed, dict) else dict(feed)
                labelled[LABELS] = labels[row]
                yield labelled
            if count < len(labels) and not self.origins:
                raise table.miscounted(count)

        return replace(self, feeds=feeds(), files=(*self.files, table.path))

    def peeked(self, count: int) -> tuple[list[Feed], "Samples"]:
        """The first few, and the samples whole again."""
        rest = iter(self)
        ahead = list(islice(rest, count))
        return ahead, replace(self, feeds=chain(ahead, rest))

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


def _needs_processor(data: Data) -> bool:
    """Whether it is none of the forms that give arrays."""
    if not isinstance(data, str | os.PathLike) or _function(os.fspath(data)):
        return False
    if (path := Path(data)).is_dir():
        return not (any(path.glob(_TEST_SETS)) or _prepared_files(path))
    return path.suffix.lower() not in (*_ARRAYS, *_RAW) and not raw.is_list(path)


def shares_processor(data: Data, other: Data) -> bool:
    """Whether a processor that was named for `data` is also meant for `other`."""
    return _needs_processor(other) or not _needs_processor(data)


def open_samples(
    data: Data, inputs: Sequence[Input], processor: Processor | None = None
) -> Samples:
    """Headers are checked now, so that most bad data is refused before any model runs."""
    if not isinstance(data, str | os.PathLike):
        _refuse(processor, "The data")
        if isinstance(data, Mapping | np.ndarray):
            return Samples(conform([data], inputs, "the data", stacked=True))
        count = len(data) if isinstance(data, Sequence) else None
        return Samples(conform(iterate(data), inputs, "the data"), count=count)

    source = os.fspath(data)
    function = _function(source)
    path = function.path if function else Path(source)
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Give {_FORMS}.")
    if function:
        _refuse(processor, source)
        return Samples(conform(function.items(), inputs, source), source, files=(path,))
    if raw.is_list(path):
        _refuse(processor, source)
        listed = _raw(raw.listed_rows(path, inputs), source)
        return replace(listed, files=(path, *listed.files))
    if sets := in_order(path.glob(_TEST_SETS)):
        _refuse(processor, source)
        return _test_sets(sets, inputs, str(path))
    if processor or _needs_processor(path):
        return _processed(path, inputs, processor)
    files, source = (_prepared_files(path), str(path)) if path.is_dir() else ([path], source)
    if files[0].suffix.lower() in _RAW:
        return _raw(raw.lone_rows(files, inputs), source)
    return _arrays(files, inputs, source, stacked=not path.is_dir())


def _function(source: str) -> Named | None:
    """A file alone means its `load_data`, as in Polygraphy."""
    return Named(Path(source), "load_data") if source.endswith(".py") else Named.parse(source)


def _prepared_files(folder: Path) -> list[Path]:
    arrays, headerless = files_in(folder, _ARRAYS), files_in(folder, _RAW)
    return max(arrays, headerless, key=len)


def _refuse(processor: Processor | None, source: str) -> None:
    if processor:
        raise InputError(
            f"{source} gives arrays, which a processor does not take. Leave out --processor, or "
            "give the files of audio, images or text."
        )


def _processed(path: Path, inputs: Sequence[Input], processor: Processor | None) -> Samples:
    files = recordings(path) if path.is_dir() else [path]
    kind = kind_of(files[0]) if files else None
    if processor is None and kind:
        raise InputError(
            f"{path} holds {kind}, and how this model wants that prepared cannot be guessed. Give "
            "--processor with the model's name on Hugging Face, or with FILE.py:FUNCTION."
        )
    if processor is None or not files:
        raise InputError(f"Cannot read samples from {path}. Give {_FORMS}.")
    counts = [sum(1 for _ in processor.items([file])) for file in files]
    return Samples(
        processor.feeds(files, inputs),
        str(path),
        sum(counts) if processor.pretrained else None,
        (*files, *processor.files),
        names=sample_names(files, path) if set(counts) == {1} else (),
        origins=sum(counts),
    )


def _raw(rows: Sequence[raw.Row], source: str) -> Samples:
    """A sample is named after its first file or, if those are alike, after that file's folder."""
    firsts = [next(iter(row.values())) for row in rows]
    choices = (tuple(file.stem for file in firsts), tuple(file.parent.name for file in firsts))
    names = next((names for names in choices if len(set(names)) == len(rows)), ())
    files = tuple(file for row in rows for file in row.values())
    return Samples(raw.raw_feeds(rows), source, len(rows), files, names=names)


def _test_sets(sets: Sequence[Path], inputs: Sequence[Input], source: str) -> Samples:
    def item(group: Sequence[Path]) -> Any:
        tensors = list(map(_tensor, group))
        named = dict(tensors)
        by_name = all(spec.name in named for spec in required(inputs))
        return named if by_name else [values for _, values in tensors]

    files = [in_order(folder.glob("input_*.pb")) for folder in sets]
    every = tuple(file for group in files for file in group)
    feeds = conform(map(item, files), inputs, source)
    return Samples(feeds, source, len(sets), every, names=tuple(s.name for s in sets))


def _arrays(files: list[Path], inputs: Sequence[Input], source: str, *, stacked: bool) -> Samples:
    def feeds() -> Iterator[Feed]:
        for origin, file in enumerate(files):
            with open_batch(file, inputs, stacked=stacked) as batch:
                for index, feed in enumerate(batch):
                    yield Piece(feed, origin, starts=index == 0 and not one_each)

    counts = []
    for file in files:
        with open_batch(file, inputs, stacked=stacked) as batch:
            counts.append(batch.count)
    one_each = set(counts) == {1}
    names = tuple(file.stem for file in files) if one_each else ()
    return Samples(feeds(), source, sum(counts), tuple(files), names=names)


def _tensor(path: Path) -> tuple[str, Any]:
    try:
        tensor = onnx.load_tensor(path)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values lie in another file")
        return tensor.name or path.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an ONNX tensor ({error}). Save it again.") from error
