"""Read samples out of .npy and .npz files one at a time, however many a file stacks."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quant_bisect.data import Feed
from quant_bisect.data.inputs import CLASS_LABEL, LABEL, UNNAMED, Input, Shape, assign
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics import Array

SAMPLE_LIMIT = 2**31
"""The most bytes in one array of one sample."""


@dataclass(frozen=True)
class Stack:
    """An array in C order, whose bytes are read as they are needed."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int], bytes]

    @classmethod
    def of(cls, array: Array) -> "Stack":
        return cls(array.shape, array.dtype, BytesIO(array.tobytes()).read)

    @classmethod
    def parse(cls, stream: IO[bytes]) -> "Stack":
        old = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if fortran_order:
            stream.seek(0)
            return cls.of(npy.read_array(stream, allow_pickle=False))
        return cls(shape, dtype, stream.read)

    def take(self, shape: Shape) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        return np.frombuffer(self.read(size), self.dtype).reshape(shape)


@dataclass(frozen=True)
class Batch:
    """Arrays for all the inputs, holding `count` samples between them."""

    where: str
    columns: Sequence[tuple[Input, Stack, Shape]]
    count: int

    @classmethod
    def of(cls, stacks: Mapping[Input, Stack], where: str, *, stacked: bool) -> "Batch":
        columns, counts = [], {}
        for spec, stack in stacks.items():
            if spec == CLASS_LABEL:
                continue
            if stack.dtype.hasobject:
                raise InputError(
                    f"{where}: {spec.name or 'labels'} holds Python objects, which are never "
                    "unpickled. Save plain arrays, in a file each if their lengths differ."
                )
            if spec == LABEL:
                continue
            shape = spec.sample_shape(stack.shape, where, stacked=stacked)
            if math.prod(shape) * stack.dtype.itemsize > SAMPLE_LIMIT:
                raise InputError(f"{where}: one sample of {spec.name} is over 2 GiB. Cut it up.")
            columns.append((spec, stack, shape))
            counts[spec.name] = math.prod(stack.shape) // size if (size := math.prod(shape)) else 1
        if len(set(counts.values()) - {1}) > 1:
            found = listing(f"{count} of {name}" for name, count in counts.items())
            raise InputError(f"{where} holds {found}. Give every input as many samples.")
        count = max(counts.values(), default=1) * all(counts.values())
        if labels := stacks.get(LABEL) or stacks.get(CLASS_LABEL):
            rows, spare = divmod(labels.shape[0] if labels.shape else 1, max(count, 1))
            if spare and LABEL in stacks:
                raise InputError(
                    f"{where} holds {count} samples, and labels of shape {list(labels.shape)}. "
                    "Give each sample its label."
                )
            if LABEL in stacks or (labels.dtype.kind in "iu" and not spare):
                columns.append((LABEL, labels, (rows, *labels.shape[1:])))
        return cls(where, columns, count)

    def __iter__(self) -> Iterator[Feed]:
        """An input that was given once is repeated for every sample."""
        feed: dict[str, Array] = {}
        for index in range(self.count):
            for spec, stack, shape in self.columns:
                if index == 0 or math.prod(shape) < math.prod(stack.shape):
                    where = f"{self.where}, sample {index}" if self.count > 1 else self.where
                    feed[spec.name] = spec.cast(stack.take(shape), where)
            yield dict(feed)


@contextmanager
def open_batch(path: Path, inputs: Sequence[Input], *, stacked: bool) -> Iterator[Batch]:
    """Only the headers are read until the batch is iterated."""
    try:
        with ExitStack() as files:
            if path.suffix.lower() == ".npy":
                specs = assign([UNNAMED], inputs, str(path))
                streams: dict[str, IO[bytes]] = {UNNAMED: files.enter_context(path.open("rb"))}
            else:
                archive = files.enter_context(zipfile.ZipFile(path))
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                specs = assign(members, inputs, str(path))
                streams = {key: files.enter_context(archive.open(members[key])) for key in specs}
            stacks = {spec: Stack.parse(streams[key]) for key, spec in specs.items()}
            yield Batch.of(stacks, str(path), stacked=stacked)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a complete NumPy file ({error}). Save it again with numpy.savez."
        ) from error
