"""Turn a graph and a recipe into ONNX, for the evaluator's segments and for saved files alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from quant_bisect.graph import ops, provenance, storage
from quant_bisect.graph.closing import closed, imports, pruned, restored
from quant_bisect.graph.draft import Draft
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.groups import bias_factors
from quant_bisect.graph.model import Branch, Graph, Node, Placed, Quantizer, Role
from quant_bisect.graph.protos import copied
from quant_bisect.graph.recipe import AddQuantizer, NodeEdit, Recipe, Rescale, SetCodes
from quant_bisect.metrics import Array


def write(graph: Graph, recipe: Recipe, path: Path, *, fitted_on: Iterable[str] = ()) -> None:
    """Save the edited model. All that the recipe does not touch is kept, metadata included."""
    lowered = _Lowering(graph, recipe, graph.nodes)
    model = closed(graph, lowered.placed, lowered.tensors, lowered.retyped)
    provenance.record(model, fitted_on)
    storage.save(model, graph.storage, path)


def fragment(
    graph: Graph,
    recipe: Recipe,
    nodes: Sequence[Node],
    inputs: Sequence[ValueInfoProto],
    outputs: Iterable[str],
    *,
    literal: bool = False,
) -> ModelProto:
    """Some of the nodes as a model of their own, whose weights are still in the graph's files.

    If `literal`, integer operators are spelled out too, so that no CPU can change their results.
    """
    wanted, lowered = list(outputs), _Lowering(graph, recipe, nodes)
    placed = lowered.placed if literal else restored(graph, lowered.placed, wanted)
    placed, used = pruned(graph, placed, wanted)
    protos = list(_runnable(graph, (item.proto for item in placed), lowered.tensors))
    stored = used - {value.name for value in inputs}
    tensors = [lowered.tensors.get(name, graph.initializers.get(name)) for name in sorted(stored)]
    body = helper.make_graph(
        protos,
        "fragment",
        inputs,
        [ValueInfoProto(name=name) for name in wanted],
        [tensor for tensor in tensors if tensor is not None],
        sparse_initializer=graph.proto.graph.sparse_initializer,
    )
    return ModelProto(
        ir_version=max(graph.proto.ir_version, 4),
        opset_import=imports(graph, protos),
        functions=graph.proto.functions,
        graph=body,
    )


def folded(values: Array, edits: Iterable[NodeEdit]) -> Array:
    """A constant after those of the edits that rescale it."""
    for edit in edits:
        if isinstance(edit, Rescale):
            values = values if edit.gain is None else values * edit.gain
            values = values if edit.offset is None else values + edit.offset
    return values


class _Lowering(Draft):
    """The nodes with the recipe applied, and the initializers that it adds or replaces."""

    def __init__(self, graph: Graph, recipe: Recipe, nodes: Sequence[Node]) -> None:
        super().__init__(graph)
        self.recipe = recipe
        self.placed: list[Placed] = []
        self.retyped: set[str] = set()
        self._parameters: dict[Quantizer, list[str]] = {}
        shared: defaultdict[Branch | None, dict[Hashable, str]] = defaultdict(dict)
        for node in nodes:
            self.nodes, self._shared = [], shared[node.branch]
            if quantizer := graph.quantizer_of.get(node):
                self._quantizer_node(node, quantizer)
            else:
                self._operator(node)
            self.placed += (Placed(proto, node.branch) for proto in self.nodes)

    def _operator(self, node: Node) -> None:
        edits = self.recipe.by_node.get(node.output, [])
        if not edits and not any(self._added(name) for name in (*node.inputs, *node.outputs)):
            self.nodes.append(node.proto)
            return
        proto = copied(node.proto)
        count = max([len(node.inputs), *(edit.place + 1 for edit in edits if edit.place)])
        proto.input[:] = [
            self._edited(node.input(place), [edit for edit in edits if edit.place == place])
            for place in range(count)
        ]
        self.nodes.append(proto)
        for place, name in enumerate(node.outputs):
            last = [edit for edit in edits if edit.place is None and edit.name == name]
            if name in self.graph.outputs and (encoding := self._added(name)):
                last.append(AddQuantizer(name, encoding))
            if last:
                proto.output[place] = self.fresh(f"{name}_float")
                self._edited(proto.output[place], last)
                self.nodes[-1].output[0] = name

    def _added(self, name: str) -> Encoding | None:
        edit = self.recipe.by_name.get(name)
        return edit.encoding if isinstance(edit, AddQuantizer) else None

    def _edited(self, name: str, edits: Sequence[NodeEdit]) -> str:
        """The operand after its edits. Readers that make the same edits share the nodes."""
        values = self.graph.constant(name) if name else np.zeros((), np.float32)
        encoding = None if name in self.graph.outputs else self._added(name)
        edits = [AddQuantizer(name, encoding), *edits] if encoding else edits
        if values is not None and edits:
            return self._constant(name or f"{edits[0].name}_bias", values, edits)
        for edit in edits:
            if isinstance(edit, SetCodes):
                bias = self.quantized(f"{edit.name}_bias", edit.encoding, edit.codes)
                name = self.emit("Add", [name, bias], f"{name}_biased")
                continue
            if isinstance(edit, Rescale):
                factors = (x if x is None else x.tobytes() for x in (edit.gain, edit.offset))
                key: Hashable = (name, *factors)
                make = partial(self.rescaled, name, edit.gain, edit.offset)
            else:
                key, make = (name, edit.encoding), partial(self.quantized, name, edit.encoding)
            name = self._shared[key] = self._shared.get(key) or make()
        return name

    def _constant(self, name: str, values: Array, edits: Sequence[NodeEdit]) -> str:
        last = edits[-1]
        if isinstance(last, SetCodes):
            return self.quantized(name, last.encoding, last.codes)
        values = folded(values, edits)
        if isinstance(last, Rescale):
            return self.store(f"{name}_rescaled", values)
        key = (name, *edits)
        if key not in self._shared:
            self._shared[key] = self.quantized(name, last.encoding, last.encoding.quantize(values))
        return self._shared[key]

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
            self.nodes.append(helper.make_node("Identity", node.inputs[:1], node.outputs[:1]))

    def _encode(self, node: Node, quantizer: Quantizer, encoding: Encoding) -> None:
        old, operand = quantizer.encoding, node.inputs[0]
        if quantizer.stored:
            codes = encoding.quantize(self.graph.unrounded(quantizer))
            operand = self._replace(quantizer, 0, "quantized", codes)
        elif node.op == ops.QUANTIZE and not encoding.enforces(self._clip(quantizer)):
            operand = self._clamp(quantizer, operand, self.fresh(f"{quantizer.name}_clamped"))
        if quantizer not in self._parameters:
            names = [self._replace(quantizer, 1, "scale", encoding.scale)]
            if (
                quantizer.nodes[0].input(2)
                or encoding.dtype != old.dtype
                or encoding.zero_point.any()
            ):
                names += [self._replace(quantizer, 2, "zero_point", encoding.typed_zero_point)]
            self._parameters[quantizer] = names
        proto = copied(node.proto)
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
        elif self.graph.opset < ops.CLIP_OPERANDS_OPSET:
            proto = helper.make_node("Clip", [source], [result], min=clip.low, max=clip.high)
        else:
            dtype = quantizer.encoding.scale.dtype
            ends = [self.store(f"{result}_limit", np.array(end, dtype)) for end in clip]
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
        return self.store(f"{quantizer.name}_{suffix}", values)


def _runnable(
    graph: Graph, protos: Iterable[NodeProto], tensors: dict[str, TensorProto]
) -> Iterator[NodeProto]:
    """An old opset has no DQ for blocks, so there such a weight is stored as it comes out."""
    for proto in protos:
        quantizer = graph.behind.get(name := proto.output[0])
        if quantizer and quantizer.encoding.block_size and graph.opset < ops.OTHER_WIDTHS_OPSET:
            values = graph.constant(name)
            assert values is not None
            tensors[name] = numpy_helper.from_array(values, name)
        else:
            yield proto


def _set_attribute(proto: NodeProto, name: str, value: int | None) -> None:
    kept: list[onnx.AttributeProto] = [a for a in proto.attribute if a.name != name]
    proto.ClearField("attribute")
    proto.attribute.extend(kept if value is None else [*kept, helper.make_attribute(name, value)])
