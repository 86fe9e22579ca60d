"""Turn a graph and a recipe into ONNX, for the evaluator's segments and for saved files alike."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from quant_bisect.graph import ops, provenance, storage
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.groups import bias_factors
from quant_bisect.graph.model import Graph, Node, Quantizer, Role
from quant_bisect.graph.reading import reads
from quant_bisect.graph.recipe import AddQuantizer, Recipe
from quant_bisect.metrics import Array


def write(graph: Graph, recipe: Recipe, path: Path, *, fitted_on: Iterable[str] = ()) -> None:
    """Save the edited model. All that the recipe does not touch is kept, metadata included."""
    lowered = _Lowering(graph, recipe, graph.nodes)
    model = ModelProto()
    model.CopyFrom(graph.proto)
    body = model.graph
    unused = set(graph.readers) - lowered.used - set(graph.outputs)
    initializers = [
        t for t in (graph.initializers | lowered.tensors).values() if t.name not in unused
    ]
    nodes = [n for n in lowered.nodes if n.op_type != "Constant" or n.output[0] not in unused]
    inputs = [v for v in body.input if v.name not in unused or v.name not in graph.initializers]
    if model.ir_version < 4:
        added = [t for t in lowered.tensors.values() if t.name not in graph.initializers]
        inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in added]
    described = [
        v for v in body.value_info if v.name not in unused and v.name not in lowered.retyped
    ]
    parts = {"node": nodes, "initializer": initializers, "input": inputs, "value_info": described}
    for field, content in parts.items():
        body.ClearField(field)
        getattr(body, field).extend(content)
    provenance.record(model, fitted_on)
    storage.save(model, graph.storage, path)


def fragment(
    graph: Graph,
    recipe: Recipe,
    nodes: Sequence[Node],
    inputs: Sequence[ValueInfoProto],
    outputs: Iterable[str],
) -> ModelProto:
    """Some of the nodes as a model of their own, whose weights are still in the graph's files."""
    lowered = _Lowering(graph, recipe, nodes)
    results = [ValueInfoProto(name=name) for name in outputs]
    stored = {*lowered.used, *(value.name for value in results)} - {value.name for value in inputs}
    tensors = [lowered.tensors.get(name, graph.initializers.get(name)) for name in sorted(stored)]
    body = helper.make_graph(
        lowered.nodes,
        "fragment",
        inputs,
        results,
        [tensor for tensor in tensors if tensor is not None],
        sparse_initializer=graph.proto.graph.sparse_initializer,
    )
    return ModelProto(
        ir_version=max(graph.proto.ir_version, 4),
        opset_import=graph.proto.opset_import,
        functions=graph.proto.functions,
        graph=body,
    )


class _Lowering:
    """The nodes with the recipe applied, and the initializers that it adds or replaces."""

    def __init__(self, graph: Graph, recipe: Recipe, nodes: Sequence[Node]) -> None:
        self.graph, self.recipe = graph, recipe
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, TensorProto] = {}
        self.retyped: set[str] = set()
        self._made: set[str] = set()
        self._parameters: dict[Quantizer, list[str]] = {}
        self._rounded: dict[str, str] = {}
        for node in nodes:
            if quantizer := graph.quantizer_of.get(node):
                self._quantizer_node(node, quantizer)
            else:
                self._operator(node)
        self.used = {name for proto in self.nodes for name in reads(proto)}

    def _operator(self, node: Node) -> None:
        if not any(self._added(name) for name in (*node.inputs, *node.outputs)):
            self.nodes.append(node.proto)
            return
        proto = _copy(node.proto)
        proto.input[:] = [self._read(name) for name in node.inputs]
        self.nodes.append(proto)
        for place, name in enumerate(node.outputs):
            if name in self.graph.outputs and (encoding := self._added(name)):
                proto.output[place] = self._fresh(f"{name}_float")
                self._insert(name, encoding, proto.output[place], name)

    def _added(self, name: str) -> Encoding | None:
        edit = self.recipe.by_name.get(name)
        return edit.encoding if isinstance(edit, AddQuantizer) else None

    def _read(self, name: str) -> str:
        if name not in self._rounded and (encoding := self._added(name)):
            self._insert(name, encoding, name, self._fresh(f"{name}_dequantized"))
        return self._rounded.get(name, name)

    def _insert(self, name: str, encoding: Encoding, source: str, result: str) -> None:
        parameters = [
            self._store(f"{name}_scale", encoding.scale),
            self._store(f"{name}_zero_point", _typed_zero_point(encoding)),
        ]

        def emit(op: str, operand: str, output: str) -> str:
            proto = helper.make_node(
                op, [operand, *parameters], [output], self._fresh(f"{name}_{op}")
            )
            if not encoding.per_tensor:
                proto.attribute.append(helper.make_attribute("axis", encoding.axis))
            self.nodes.append(proto)
            return output

        if (values := self.graph.constant(name)) is None:
            codes = emit(ops.QUANTIZE, source, self._fresh(f"{name}_quantized"))
        else:
            codes = self._store(f"{name}_quantized", encoding.quantize(values))
        self._rounded[name] = emit(ops.DEQUANTIZE, codes, result)

    def _quantizer_node(self, node: Node, quantizer: Quantizer) -> None:
        encoding = self._encoding(quantizer)
        repaired = not quantizer.consistent and quantizer.name in self.recipe.by_name
        if encoding is None:
            self._switch_off(node, quantizer)
        elif encoding != quantizer.encoding or repaired:
            self._encode(node, quantizer, encoding)
        else:
            self.nodes.append(node.proto)

    def _encoding(self, quantizer: Quantizer) -> Encoding | None:
        """An int32 bias stays on the grid of its layer's products, which integer kernels need."""
        if quantizer.role is not Role.BIAS or quantizer.name in self.recipe.by_name:
            return self.recipe.encoding(quantizer)
        factors = bias_factors(self.graph, quantizer)
        if not factors or all(factor.name not in self.recipe.by_name for factor in factors):
            return quantizer.encoding
        data, weight = map(self.recipe.encoding, factors)
        if data is None or weight is None:
            return None
        old = quantizer.encoding
        scale = data.scale.astype(np.float32) * weight.scale.ravel()
        new = old.with_scale(np.resize(scale, max(scale.size, old.scale.size)))
        new = Encoding(new.dtype, new.scale, new.zero_point, 0 if old.per_tensor else old.axis)
        values = self.graph.unrounded(quantizer)
        fits = (np.abs(values) < new.spread(values.shape)[0] * new.limits[1]).all()
        return new if fits else None

    def _switch_off(self, node: Node, quantizer: Quantizer) -> None:
        self.retyped.add(node.output)
        if quantizer.stored:
            values = self.graph.unrounded(quantizer)
            self.tensors[node.output] = numpy_helper.from_array(values, node.output)
        elif node.op == ops.QUANTIZE and quantizer.name in self.graph.absorbed:
            self._clamp(quantizer, node.inputs[0], node.output)
        else:
            self.nodes.append(helper.make_node("Identity", node.inputs[:1], node.outputs))

    def _encode(self, node: Node, quantizer: Quantizer, encoding: Encoding) -> None:
        old, operand = quantizer.encoding, node.inputs[0]
        if quantizer.stored:
            codes = encoding.quantize(self.graph.unrounded(quantizer))
            operand = self._replace(quantizer, 0, "quantized", codes)
        elif node.op == ops.QUANTIZE and not encoding.enforces(self._clip(quantizer)):
            operand = self._clamp(quantizer, operand, self._fresh(f"{quantizer.name}_clamped"))
        if quantizer not in self._parameters:
            names = [self._replace(quantizer, 1, "scale", encoding.scale)]
            if (
                quantizer.nodes[0].input(2)
                or encoding.dtype != old.dtype
                or encoding.zero_point.any()
            ):
                names += [self._replace(quantizer, 2, "zero_point", _typed_zero_point(encoding))]
            self._parameters[quantizer] = names
        proto = _copy(node.proto)
        proto.input[:] = [operand, *self._parameters[quantizer]]
        if encoding.dtype != old.dtype:
            self.retyped.add(node.output)
            if node.op == ops.QUANTIZE:
                _set_attribute(proto, "output_dtype", None)
        if not encoding.per_tensor:
            _set_attribute(proto, "axis", encoding.axis)
        self.nodes.append(proto)

    def _clip(self, quantizer: Quantizer) -> Bounds:
        return self.graph.absorbed.get(quantizer.name, Bounds())

    def _clamp(self, quantizer: Quantizer, source: str, result: str) -> str:
        """Spell out the Relu or Clip that a quantizer had absorbed."""
        clip = self._clip(quantizer)
        if clip == Bounds(0.0):
            proto = helper.make_node("Relu", [source], [result])
        elif self.graph.opset < 11:
            proto = helper.make_node("Clip", [source], [result], min=clip.low, max=clip.high)
        else:
            dtype = quantizer.encoding.scale.dtype
            ends = [self._store(f"{result}_limit", np.array(end, dtype)) for end in clip]
            proto = helper.make_node("Clip", [source, *ends], [result])
        self.nodes.append(proto)
        return result

    def _replace(self, quantizer: Quantizer, place: int, suffix: str, values: Array) -> str:
        """Store a new operand under its old name, unless something else shares that tensor."""
        name = quantizer.nodes[0].input(place)
        old = self.graph.constant(name)
        if old is not None and (old.dtype, old.size) == (values.dtype, values.size):
            if old.tobytes() == values.tobytes():
                return name
            private = all(reader in quantizer.nodes for reader in self.graph.readers[name])
            if private and name in self.graph.initializers:
                self.tensors[name] = numpy_helper.from_array(values.reshape(old.shape), name)
                return name
        return self._store(f"{quantizer.name}_{suffix}", values)

    def _store(self, stem: str, values: Array) -> str:
        name = self._fresh(stem)
        self.tensors[name] = numpy_helper.from_array(values, name)
        return name

    def _fresh(self, stem: str) -> str:
        graph, name, count = self.graph, stem, 1
        while any(
            name in taken
            for taken in (self._made, graph.producer, graph.initializers, graph.readers)
        ):
            count += 1
            name = f"{stem}_{count}"
        self._made.add(name)
        return name


def _typed_zero_point(encoding: Encoding) -> Array:
    return encoding.zero_point.astype(helper.tensor_dtype_to_np_dtype(encoding.dtype))


def _copy(proto: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(proto)
    return copy


def _set_attribute(proto: NodeProto, name: str, value: int | None) -> None:
    kept: list[onnx.AttributeProto] = [a for a in proto.attribute if a.name != name]
    proto.ClearField("attribute")
    proto.attribute.extend(kept if value is None else [*kept, helper.make_attribute(name, value)])
