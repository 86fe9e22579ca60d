"""Parse an ONNX file but leave its weights on disk.

Protobuf would copy every weight into memory. Skipping the `raw_data` fields and pointing at them
as external data makes loading cost the same for any size, and lets onnxruntime map the weights.
"""

from mmap import mmap

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

INLINE_BYTES = 1024
"""Smaller tensors stay in the proto, where shape inference can read them."""

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTH = {1: 8, 5: 4}
Span = tuple[int, int]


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


def _merge_except(message: Message, data: mmap, span: Span, number: int) -> list[Span]:
    """Merge all the fields in `span` but one into the message. Returns that field's payloads."""
    position, end = span
    merged, payloads = position, []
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
        if (tag >> 3, kind) == (number, _DELIMITED):
            message.MergeFromString(data[merged:position])
            payloads.append((payload, after))
            merged = after
        position = after
    message.MergeFromString(data[merged:end])
    return payloads


def _varint(data: mmap, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number runs past the file")
