"""The one representation: float operators, and a quantizer on some of their edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from quant_bisect.data.inputs import Input
from quant_bisect.errors import InputError
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.functions import Functions
from quant_bisect.graph.protos import defined, inner_graphs, reads, refill
from quant_bisect.graph.storage import Storage
from quant_bisect.metrics import Array

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_CONSTANT_STEPS = ("Identity", "Transpose", "Cast", "Reshape", "ConstantOfShape")


@dataclass(frozen=True, eq=False)
class Branch:
    """One side of an If. Its nodes are among the graph's, and run only on samples that take it."""

    condition: str
    when: bool
    parent: Branch | None
    body: GraphProto = field(repr=False)
    file_names: Mapping[str, str] = field(repr=False)
    """For its tensors that were renamed, since another branch has the same name."""

    @property
    def results(self) -> list[str]:
        return [value.name for value in self.body.output]

    @property
    def path(self) -> tuple[Branch, ...]:
        """It, after the branches that it lies in."""
        return (*(self.parent.path if self.parent else ()), self)


def exclusive(first: Branch | None, second: Branch | None) -> bool:
    """Whether no sample takes both."""
    sides = {(b.condition, b.when) for b in first.path} if first else set()
    return bool(second and any((b.condition, not b.when) in sides for b in second.path))


class Placed(NamedTuple):
    proto: NodeProto
    branch: Branch | None


@dataclass(frozen=True, eq=False)
class Lifting:
    """Nodes as the file stores them, and the plain ones that stand in for them in the graph."""

    stored: tuple[NodeProto, ...]
    plain: tuple[NodeProto, ...]
    branch: Branch | None

    @cached_property
    def inner(self) -> set[str]:
        """The tensors that only the plain nodes have."""
        plain, stored = (
            {n for x in nodes for n in x.output} for nodes in (self.plain, self.stored)
        )
        return plain - stored


@dataclass(frozen=True, eq=False)
class Node:
    """`reads` adds to its inputs what its subgraphs use from outside."""

    index: int
    proto: NodeProto = field(repr=False)
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...] = field(repr=False)
    branch: Branch | None = field(default=None, repr=False)

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def name(self) -> str:
        return self.proto.name or f"{self.op} -> {self.output}"

    def input(self, index: int) -> str:
        """An input's name, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        return next(found, default)


class Role(Enum):
    ACTIVATION = "activation"
    WEIGHT = "weight"
    BIAS = "bias"


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One Q with its DQs, or the DQ of a stored weight. It is named after the tensor it rounds."""

    name: str
    tensor: str
    role: Role
    encoding: Encoding = field(repr=False)
    nodes: tuple[Node, ...] = field(repr=False)
    consistent: bool = True
    """Whether every DQ uses the Q's encoding."""

    @property
    def stored(self) -> bool:
        """Whether the file holds the codes, with no Q."""
        return self.nodes[0].op == ops.DEQUANTIZE

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(node.output for node in self.nodes if node.op == ops.DEQUANTIZE)


@dataclass(frozen=True)
class Original:
    """A stored weight's tensor in the float model."""

    name: str
    values: Callable[[], Array | None]
    """As the twin would hold them unrounded, or None if it was not quantized from them."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A model that is never modified. Edits are kept in a recipe and applied when writing."""

    proto: ModelProto = field(repr=False)
    storage: Storage
    nodes: tuple[Node, ...] = field(repr=False)
    """In topological order, with functions, branches and integer operators spelled out."""
    branches: Mapping[str, Branch] = field(default_factory=dict, repr=False)
    """By the name of the subgraph that hands their results on. Outer ones come first."""
    liftings: tuple[Lifting, ...] = field(default=(), repr=False)
    """In the order in which they are undone."""
    added: Mapping[str, TensorProto] = field(default_factory=dict, repr=False)
    """The initializers that are not the main graph's."""
    quantizers: Mapping[str, Quantizer] = field(default_factory=dict, repr=False)
    absorbed: Mapping[str, Bounds] = field(default_factory=dict, repr=False)
    """The Relu or Clip that a quantizer's saturation stands in for."""
    originals: Mapping[str, Original] = field(default_factory=dict, repr=False)

    @property
    def path(self) -> Path:
        return self.storage.path

    @cached_property
    def opset(self) -> int:
        imports = self.proto.opset_import
        return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), 1)

    @cached_property
    def initializers(self) -> dict[str, TensorProto]:
        return {tensor.name: tensor for tensor in self.proto.graph.initializer} | dict(self.added)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        fed = [value for value in self.proto.graph.input if value.name not in self.initializers]
        return tuple(self._input(value) for value in fed)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.proto.graph.output)

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def inner_names(self) -> frozenset[str]:
        """Of the tensors inside subgraphs, and inside nodes that others stand in for."""
        stored = [proto for lifting in self.liftings for proto in lifting.stored]
        graphs = inner_graphs([*self.proto.graph.node, *(node.proto for node in self.nodes)])
        names = [name for graph in graphs for name in defined(graph)]
        return frozenset([*names, *(name for proto in stored for name in proto.output)])

    def sides(self, proto: NodeProto) -> list[Branch]:
        """The branches of an If that was opened."""
        names = (attribute.g.name for attribute in proto.attribute if proto.op_type == "If")
        return [self.branches[name] for name in names if name in self.branches]

    @cached_property
    def possible_branches(self) -> list[Branch]:
        """All but those that a constant condition rules out."""

        def is_open(branch: Branch) -> bool:
            value = self.constant(branch.condition)
            return value is None or value.all() == branch.when

        return [branch for branch in self.branches.values() if all(map(is_open, branch.path))]

    def alternatives(self, name: str) -> list[str]:
        """The tensor or, if an If chooses it, its sources in the branches."""
        node = self.producer.get(name)
        if not (node and (sides := self.sides(node.proto))):
            return [name]
        place = node.outputs.index(name)
        return [found for side in sides for found in self.alternatives(side.results[place])]

    @cached_property
    def liftings_at(self) -> Mapping[str, list[int]]:
        """By a tensor that they make, the places of the liftings."""
        found = defaultdict(list)
        for number, lifting in enumerate(self.liftings):
            found[lifting.plain[-1].output[0]].append(number)
        return dict(found)

    @cached_property
    def constants_read(self) -> frozenset[str]:
        """By the nodes or by those that they stand in for. They go when their last reader does."""
        stored = (n for lifting in self.liftings for proto in lifting.stored for n in reads(proto))
        known = (
            n for n in (*self.readers, *stored) if n in self.producer or n in self.initializers
        )
        return frozenset(known) - self.variables

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        """The nodes of the file that read each tensor."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return dict(readers)

    @cached_property
    def quantizer_of(self) -> dict[Node, Quantizer]:
        return {
            node: quantizer for quantizer in self.quantizers.values() for node in quantizer.nodes
        }

    @cached_property
    def behind(self) -> dict[str, Quantizer]:
        """For each DQ output, its quantizer."""
        return {name: q for q in self.quantizers.values() for name in q.outputs}

    @cached_property
    def activations(self) -> tuple[Quantizer, ...]:
        return tuple(q for q in self.quantizers.values() if q.role is Role.ACTIVATION)

    @cached_property
    def _within(self) -> Callable[[NodeProto], Iterator[NodeProto]]:
        return Functions(self.proto).within

    @cached_property
    def quantized(self) -> bool:
        protos = (x for node in self.nodes for x in (node.proto, *self._within(node.proto)))
        return any(ops.is_quantizing(proto.op_type) for proto in protos)

    @cached_property
    def integer_operators(self) -> tuple[NodeProto, ...]:
        """The file's operators of the QOperator, dynamic and weight-only forms."""
        stored = (proto for lifting in self.liftings for proto in lifting.stored)
        protos = (*stored, *(node.proto for node in self.nodes))
        return tuple(proto for proto in protos if ops.is_integer(proto.op_type))

    @cached_property
    def sealed(self) -> tuple[Node, ...]:
        """The operators with layers or quantizers inside that can be neither probed nor edited."""
        return tuple(
            node
            for node in self.operators
            if (ops.is_integer(node.op) and node.op != ops.DYNAMIC_QUANTIZE)
            or any(ops.is_notable(inner.op_type) for inner in self._within(node.proto))
        )

    @cached_property
    def variables(self) -> frozenset[str]:
        """The tensors that can differ from run to run."""
        names = {spec.name for spec in self.inputs}
        for node in self.nodes:
            if node.op in ops.RANDOM or not names.isdisjoint(node.reads):
                names.update(node.outputs)
        return frozenset(names - {""})

    @cached_property
    def operators(self) -> tuple[Node, ...]:
        """The nodes that compute: neither part of a quantizer nor constant."""
        return tuple(
            node
            for node in self.nodes
            if node not in self.quantizer_of and not self.variables.isdisjoint(node.outputs)
        )

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        """Types inferred afresh from the inputs, since stored shapes may be stale."""
        model = deepcopy(self.proto)
        del model.graph.value_info[:]
        refill(model.graph, node=(node.proto for node in self.nodes))
        model.graph.initializer.extend(self.added.values())
        for output in model.graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        try:
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = model.graph
        return {
            value.name: value.type for value in [*graph.output, *graph.value_info, *graph.input]
        }

    def rank(self, name: str) -> int:
        """0 also where it could not be inferred."""
        known = self.types.get(name)
        return len(known.tensor_type.shape.dim) if known else 0

    def is_float(self, name: str) -> bool:
        """True also where the type could not be inferred."""
        known = self.types.get(name)
        return known is None or not known.ListFields() or known.tensor_type.elem_type in FLOATS

    @cached_property
    def has_half(self) -> bool:
        """Whether anything is stored in FP16 or cast to it. This takes no inference."""
        casts = (node.attribute("to") for node in self.nodes if node.op == "Cast")
        return TensorProto.FLOAT16 in {*casts, *(t.data_type for t in self.initializers.values())}

    def is_half(self, name: str) -> bool:
        known = self.types.get(self.source(name))
        return known is not None and known.tensor_type.elem_type == TensorProto.FLOAT16

    def source(self, name: str) -> str:
        """The tensor as it was before any quantizer."""
        while name in self.behind:
            name = self.behind[name].tensor
        return name

    def unturned(self, name: str) -> str:
        """The tensor as it is before a Transpose, if one makes it."""
        node = self.producer.get(name)
        return node.inputs[0] if node and node.op == "Transpose" else name

    def constant(self, name: str) -> Array | None:
        """The value of a stored tensor, also through a quantizer, a change of shape or a Cast."""
        passed = []
        while name not in self.initializers:
            node = self.producer.get(name)
            if node is None or name in self.variables:
                return None
            if node.op == "Constant":
                break
            quantizer = self.behind.get(name)
            if not quantizer and node.op not in _CONSTANT_STEPS:
                return None
            passed.append(node)
            name = (quantizer.nodes[0] if quantizer else node).inputs[0]
        value: Array | None = self._stored(name)
        for node in reversed(passed):
            value = None if value is None else self._after(node, value)
        return value

    def _stored(self, name: str) -> Array:
        if name in self.initializers:
            return self.storage.array(self.initializers[name])
        attribute = self.producer[name].proto.attribute[0]
        if isinstance(value := helper.get_attribute_value(attribute), TensorProto):
            return self.storage.array(value)
        return np.array(value, np.float32 if "float" in attribute.name else None)

    def _after(self, node: Node, value: Array) -> Array | None:
        if quantizer := self.behind.get(node.output):
            encoding = quantizer.encoding
            return (encoding.dequantize if quantizer.stored else encoding.fake_quantize)(value)
        if node.op == "Cast":
            return value.astype(helper.tensor_dtype_to_np_dtype(node.attribute("to")), copy=False)
        if node.op == "Transpose":
            return value.transpose(node.attribute("perm"))
        if node.op == "Reshape":
            shape = self.constant(node.input(1))
            return None if shape is None or not shape.all() else value.reshape(shape)
        if node.op == "ConstantOfShape":
            fill = node.attribute("value")
            return np.broadcast_to(self.storage.array(fill)[0] if fill else np.float32(0), value)
        return value

    def unrounded(self, quantizer: Quantizer) -> Array:
        """The best known float values of a weight or bias."""
        stored = self.constant(quantizer.nodes[0].inputs[0])
        assert stored is not None
        if not quantizer.stored:
            return stored
        original = (
            self.originals[quantizer.name].values() if quantizer.name in self.originals else None
        )
        return quantizer.encoding.dequantize(stored) if original is None else original

    def _input(self, value: onnx.ValueInfoProto) -> Input:
        kind = value.type.tensor_type
        if not kind.elem_type:
            raise InputError(
                f"The input {value.name} of {self.path} is not a tensor. "
                "Export the model with tensor inputs only."
            )
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        return Input(value.name, dtype, shape if kind.HasField("shape") else None)
