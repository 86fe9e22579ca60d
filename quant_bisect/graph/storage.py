"""Load and save ONNX files. In memory, a model's weights are references into its files."""

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto, helper, numpy_helper

from quant_bisect.errors import InputError
from quant_bisect.files import atomic, staged
from quant_bisect.graph import wire
from quant_bisect.graph.protos import copied, inner_graphs
from quant_bisect.metrics import Array

SINGLE_FILE_BYTES = 2**31 - 2**26
"""Protobuf holds 2 GiB. Above this, weights are saved in a second file."""
_ALIGNMENT = 64


@dataclass(frozen=True)
class Storage:
    """The files behind a model. External locations are relative to `folder`."""

    path: Path
    folder: Path
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def raw(self, tensor: TensorProto) -> Array:
        """A read-only map of an external tensor's bytes."""
        place = _place(tensor)
        offset, length = int(place["offset"]), int(place["length"])
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with (self.folder / place["location"]).open("rb", buffering=0) as file:
            view = mmap.mmap(
                file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead
            )
        return np.frombuffer(view, np.uint8, length, lead)

    def array(self, tensor: TensorProto) -> Array:
        """The tensor's values, mapped and not read wherever its type allows."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        raw, dtype = self.raw(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if raw.size == math.prod(tensor.dims) * dtype.itemsize:
            return raw.view(dtype).reshape(tensor.dims)
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
        return numpy_helper.to_array(packed)


def load(path: Path) -> tuple[ModelProto, Storage]:
    """Read the graph. The cost does not depend on the size of the weights."""
    model, skipped = _parse(path)
    real = path.resolve()
    if any("\ud800" <= character <= "\udfff" for character in str(real)):
        raise InputError(f"onnxruntime needs a path in UTF-8, which {real} is not. Rename it.")
    places = [(tensor, real, start, end - start) for tensor, (start, end) in skipped]
    find = cache(partial(_weights_at, path))
    for tensor in _external_tensors(model):
        file, size = find(_place(tensor).get("location", ""))
        places.append((tensor, file, *_span(tensor, file, size, path)))
    files = tuple(dict.fromkeys([real, *(file for _, file, _, _ in places)]))
    storage = Storage(path, Path(os.path.commonpath([file.parent for file in files])), files)
    locations = {file: file.relative_to(storage.folder).as_posix() for file in files}
    for tensor, file, offset, length in places:
        _point(tensor, locations[file], offset, length)
        if length <= wire.INLINE_BYTES:
            _embed(tensor, storage.raw(tensor).tobytes() if length else b"")
    return model, storage


def save(model: ModelProto, storage: Storage, path: Path) -> None:
    """Write the model, which is used up on the way, with its weights."""
    large = [(t, size) for t in tensors(model) if (size := _size(t)) > wire.INLINE_BYTES]
    if sum(size for _, size in large) <= SINGLE_FILE_BYTES:
        _save_whole(model, storage, path)
        return
    with staged(path) as draft, atomic(draft) as stream, atomic(weights_file(draft)) as weights:
        for tensor, _ in large:
            outside = tensor.data_location == TensorProto.EXTERNAL
            if outside or tensor.HasField("raw_data"):
                offset = weights.seek(-weights.tell() % _ALIGNMENT, os.SEEK_CUR)
                length = weights.write(storage.raw(tensor).data if outside else tensor.raw_data)
                tensor.ClearField("raw_data")
                _point(tensor, weights_file(path).name, offset, length)
        stream.write(model.SerializeToString())


def _save_whole(model: ModelProto, storage: Storage, path: Path) -> None:
    """The main graph's weights go from file to file, one at a time."""
    outside = {}
    for place, tensor in enumerate(model.graph.initializer):
        if tensor.data_location == TensorProto.EXTERNAL:
            outside[place] = copied(tensor)
            _embed(tensor, b"")
            tensor.ClearField("raw_data")
    for tensor in _external_tensors(model):
        _embed(tensor, storage.raw(tensor).tobytes())
    with atomic(path) as stream:
        for piece in wire.serialized(model, {place: _size(t) for place, t in outside.items()}):
            stream.write(storage.raw(outside[piece]).data if isinstance(piece, int) else piece)


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _parse(path: Path) -> tuple[ModelProto, list[tuple[TensorProto, wire.Span]]]:
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Give the path of an .onnx file.")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model, skipped = wire.parse(data)
        if not (model.graph.output and model.opset_import):
            raise DecodeError("no graph")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (DecodeError, ValueError) as error:
        raise InputError(
            f"{path} is not an ONNX model, or is truncated ({path.stat().st_size:,} bytes). "
            "Export or download it again."
        ) from error
    return model, skipped


def _weights_at(model: Path, location: str) -> tuple[Path, int]:
    """The file and its size. It lies in the model's folder, or where the model's symlink leads."""
    if "\0" in location:
        raise InputError(f"{model} names its weights {location!r}, as no file is. Export it again.")
    homes = (model.parent.resolve(), model.resolve().parent)
    files = [(home / location).resolve() for home in homes]
    file = next((file for file in files if file.is_file()), files[0])
    if not any(file.is_relative_to(home) for home in homes):
        raise InputError(
            f"{model} keeps weights in {location}, outside its own folder. Copy them beside it."
        )
    if not file.is_file():
        raise InputError(f"{model} needs the weights file {location}. Put it beside the model.")
    return file, file.stat().st_size


def _span(tensor: TensorProto, file: Path, size: int, model: Path) -> tuple[int, int]:
    place = _place(tensor)
    offset, length = place.get("offset", "0"), place.get("length", "")
    if not (offset + length).isdecimal() or int(offset) + int(length or 0) > size:
        raise InputError(f"{file} is truncated, or is not the one {model} was saved with.")
    return int(offset), int(length or size - int(offset))


def _external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    return (tensor for tensor in tensors(model) if tensor.data_location == TensorProto.EXTERNAL)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    graphs = [model.graph, *inner_graphs(nodes)]
    for graph in graphs:
        yield from graph.initializer
        yield from (part for s in graph.sparse_initializer for part in (s.values, s.indices))
    for node in (*nodes, *(node for graph in graphs[1:] for node in graph.node)):
        for attribute in node.attribute:
            yield from _held_by(attribute)
    for function in model.functions:
        for attribute in function.attribute_proto:
            yield from _held_by(attribute)


def _held_by(attribute: AttributeProto) -> Iterator[TensorProto]:
    yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    if attribute.HasField("sparse_tensor"):
        yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def _size(tensor: TensorProto) -> int:
    outside = tensor.data_location == TensorProto.EXTERNAL
    return int(_place(tensor)["length"]) if outside else tensor.ByteSize()


def _place(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _point(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _embed(tensor: TensorProto, data: bytes) -> None:
    tensor.ClearField("data_location")
    del tensor.external_data[:]
    tensor.raw_data = data
