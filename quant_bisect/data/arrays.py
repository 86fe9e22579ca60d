"""Read samples out of .npy and .npz files one at a time, however many a file stacks."""

import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quant_bisect.data import Feed
from quant_bisect.data.inputs import CLASS_LABEL, LABEL, UNNAMED, Input, Shape, assign
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics import Array

SAMPLE_LIMIT = 2**31
"""The most bytes in one array of one sample."""
UNPACKED_LIMIT = 2**31
"""The most bytes that the compressed arrays of one file unpack to."""
FORTRAN_LIMIT = 2**28
"""The most bytes in an array in Fortran order, which has to be read whole."""
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError)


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
    def parse(cls, stream: IO[bytes], size: int, where: str) -> "Stack":
        """Only the header is read now. `size` is that of the whole stream."""
        old = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
        if min(shape, default=0) < 0 or (claimed > held and not dtype.hasobject):
            raise ValueError(f"a header claims {list(shape)} of {dtype}, in {held} bytes")
        if not fortran_order:
            return cls(shape, dtype, stream.read)
        if claimed > FORTRAN_LIMIT:
            raise InputError(
                f"{where} holds over 256 MiB in Fortran order, which cannot be read a sample at a "
                "time. Save numpy.ascontiguousarray(array)."
            )

        @cache
        def whole() -> Stack:
            return cls.of(np.frombuffer(stream.read(claimed), dtype).reshape(shape, order="F"))

        return cls(shape, dtype, lambda count: whole().read(count))

    def count(self, shape: Shape) -> int:
        """How many samples of this shape it holds, even if they are empty."""
        if 0 not in shape:
            return math.prod(self.shape) // math.prod(shape)
        return math.prod(filter(None, self.shape)) // math.prod(filter(None, shape))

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
        filled = any(math.prod(stack.shape) for spec, stack in stacks.items() if spec.name)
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
            no_rows = filled and stack.shape[:1] == (0,)
            shape = spec.sample_shape(stack.shape, where, stacked=stacked and not no_rows)
            if math.prod(shape) * stack.dtype.itemsize > SAMPLE_LIMIT:
                raise InputError(f"{where}: one sample of {spec.name} is over 2 GiB. Cut it up.")
            columns.append((spec, stack, shape))
            counts[spec.name] = stack.count(shape)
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
        """An input that was given once is repeated for every sample, unless it is a state."""
        feed: dict[str, Array] = {}
        for index in range(self.count):
            for spec, stack, shape in self.columns:
                if index == 0 or stack.count(shape) > 1:
                    where = f"{self.where}, sample {index}" if self.count > 1 else self.where
                    feed[spec.name] = spec.cast(stack.take(shape), where)
                elif spec.state:
                    feed.pop(spec.name, None)
            yield dict(feed)


@contextmanager
def open_batch(path: Path, inputs: Sequence[Input], *, stacked: bool) -> Iterator[Batch]:
    """Only the headers are read until the batch is iterated."""
    try:
        with ExitStack() as files:
            stacks = _stacks(path, inputs, files)
            yield Batch.of(stacks, str(path), stacked=stacked)
    except (*_DAMAGE, *_ZIP_DAMAGE) as error:
        raise InputError(
            f"{path} is not a complete NumPy file ({error}). Save it again with numpy.savez."
        ) from error


def _stacks(path: Path, inputs: Sequence[Input], files: ExitStack) -> dict[Input, Stack]:
    where = str(path)
    if path.suffix.lower() == ".npy":
        (spec,) = assign([UNNAMED], inputs, where).values()
        return {spec: Stack.parse(files.enter_context(path.open("rb")), path.stat().st_size, where)}
    archive = files.enter_context(zipfile.ZipFile(path))
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    used = {spec: members[key] for key, spec in assign(members, inputs, where).items()}
    unpacked = sum(m.file_size for m in used.values() if m.compress_type != zipfile.ZIP_STORED)
    if unpacked > UNPACKED_LIMIT:
        raise InputError(
            f"{path} would unpack to {unpacked / 2**30:.1f} GiB, and the limit for a compressed "
            "file is 2 GiB. Save it with numpy.savez, or as a folder of smaller files."
        )
    return {
        spec: Stack.parse(files.enter_context(archive.open(member)), member.file_size, where)
        for spec, member in used.items()
    }
