"""Changes to a whole graph that come before any recipe: a newer opset, and fixed shapes."""

from collections.abc import Mapping

from onnx import ModelProto, ValueInfoProto, helper, version_converter

from quant_bisect.data.inputs import Shape
from quant_bisect.errors import InputError
from quant_bisect.graph.model import Graph
from quant_bisect.graph.reading import interpret
from quant_bisect.graph.shapes import tensor_shapes

PER_CHANNEL_OPSET, OTHER_WIDTHS_OPSET = 13, 21


def with_opset(graph: Graph, least: int) -> Graph:
    if graph.opset >= least:
        return graph
    try:
        converted = version_converter.convert_version(graph.proto, least)
    except Exception as error:  # It raises whatever its shape inference does, too.
        raise InputError(
            f"{graph.path} has opset {graph.opset}, these quantizers need {least}, and onnx cannot "
            f"convert it. Export it with opset {least} or later."
        ) from error
    model, needed = _copy(graph), helper.find_min_ir_version_for(converted.opset_import, True)
    body, stored = model.graph, {tensor.name for tensor in converted.graph.initializer}
    for field in ("node", "initializer"):
        body.ClearField(field)
        getattr(body, field).extend(getattr(converted.graph, field))
    if model.ir_version < 4:  # From 4 on, a weight that is also an input is not a constant.
        fed = [value for value in body.input if value.name not in stored]
        body.ClearField("input")
        body.input.extend(fed)
    for entry in model.opset_import:
        entry.version = least if entry.domain in ("", "ai.onnx") else entry.version
    model.ir_version = max(model.ir_version, needed)
    return interpret(model, graph.storage)


def with_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """With these sizes for its inputs, and for its outputs the sizes that follow."""
    if not shapes:
        return graph
    model, known = _copy(graph), tensor_shapes(graph, shapes)
    for value in (*model.graph.input, *model.graph.output):
        if value.name in known:
            _resize(value, known[value.name])
    model.graph.ClearField("value_info")
    return interpret(model, graph.storage)


def _resize(value: ValueInfoProto, shape: Shape) -> None:
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def _copy(graph: Graph) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(graph.proto)
    return model
