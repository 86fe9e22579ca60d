"""Parse and write an ONNX file, but leave its weights on disk.

Protobuf would copy every weight into memory. Skipping the `raw_data` fields and pointing at them
as external data makes loading cost the same for any size, and lets onnxruntime map the weights.
"""

from collections.abc import Iterator, Mapping
from mmap import mmap
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

INLINE_BYTES = 1024
"""Smaller tensors stay in the proto, where shape inference can read them."""

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTH = {1: 8, 5: 4}
Span = tuple[int, int]
_Pieces = list[bytes | int]


class _Field(NamedTuple):
    number: int
    kind: int
    start: int
    payload: int
    end: int


def parse(data: mmap) -> tuple[ModelProto, list[tuple[TensorProto, Span]]]:
    """The model, and where the bytes of each initializer that was left empty lie."""
    model, skipped = ModelProto(), []
    for graph in _merge_except(model, data, (0, len(data)), ModelProto.GRAPH_FIELD_NUMBER):
        for span in _merge_except(model.graph, data, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor = model.graph.initializer.add()
            for start, end in _merge_except(tensor, data, span, TensorProto.RAW_DATA_FIELD_NUMBER):
                if end - start <= INLINE_BYTES:
                    tensor.raw_data = data[start:end]
                else:
                    skipped.append((tensor, (start, end)))
    return model, skipped


def serialized(model: ModelProto, sizes: Mapping[int, int]) -> list[bytes | int]:
    """The bytes that protobuf would give, in pieces. The initializers at the places in `sizes`
    have no `raw_data`, and each one's place stands where that many bytes of it belong.

    The model loses its graph.
    """

    def nested(message: Message, number: int, payloads: list[_Pieces]) -> _Pieces:
        data = message.SerializeToString()
        at = next((f.start for f in _fields(data, (0, len(data))) if f.number > number), len(data))
        pieces: _Pieces = [data[:at]]
        for payload in payloads:
            length = sum(sizes[x] if isinstance(x, int) else len(x) for x in payload)
            pieces += [_encoded(number << 3 | _DELIMITED) + _encoded(length), *payload]
        return [*pieces, data[at:]]

    tensors: list[_Pieces] = [
        nested(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, [[place]])
        if place in sizes
        else [tensor.SerializeToString()]
        for place, tensor in enumerate(model.graph.initializer)
    ]
    model.graph.ClearField("initializer")
    graph = nested(model.graph, GraphProto.INITIALIZER_FIELD_NUMBER, tensors)
    model.ClearField("graph")
    return nested(model, ModelProto.GRAPH_FIELD_NUMBER, [graph])


def _merge_except(message: Message, data: mmap, span: Span, number: int) -> list[Span]:
    """Merge all the fields in `span` but one into the message. Returns that field's payloads."""
    merged, payloads = span[0], []
    for field in _fields(data, span):
        if (field.number, field.kind) == (number, _DELIMITED):
            message.MergeFromString(data[merged : field.start])
            payloads.append((field.payload, field.end))
            merged = field.end
    message.MergeFromString(data[merged : span[1]])
    return payloads


def _fields(data: mmap | bytes, span: Span) -> Iterator[_Field]:
    position, end = span
    while position < end:
        tag, payload = _varint(data, position)
        kind = tag & 7
        if kind == _VARINT:
            after = _varint(data, payload)[1]
        elif kind == _DELIMITED:
            length, payload = _varint(data, payload)
            after = payload + length
        else:
            after = payload + _FIXED_WIDTH.get(kind, end)
        if after > end or tag >> 3 == 0:
            raise DecodeError("a field runs past its message")
        yield _Field(tag >> 3, kind, position, payload, after)
        position = after


def _encoded(value: int) -> bytes:
    *more, last = (value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(part | 0x80 for part in more), last])


def _varint(data: mmap | bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number runs past the file")
