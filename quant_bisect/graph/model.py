"""The one representation: float operators, and a quantizer on some of their edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from quant_bisect.data.inputs import Input
from quant_bisect.errors import InputError
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.storage import Storage, subgraphs
from quant_bisect.metrics import Array

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True, eq=False)
class Node:
    """A node of the file. `reads` adds to its inputs what its subgraphs use from outside."""

    index: int
    proto: NodeProto = field(repr=False)
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...] = field(repr=False)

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
    """Every node of the file, in topological order."""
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
        return {tensor.name: tensor for tensor in self.proto.graph.initializer}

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
        """Of the tensors inside If, Loop and Scan."""
        names: set[str] = set()
        graphs = [g for node in self.nodes for g in subgraphs(node.proto)]
        for graph in graphs:
            names.update([value.name for value in graph.input], [t.name for t in graph.initializer])
            names.update(name for node in graph.node for name in node.output)
            graphs += [inner for node in graph.node for inner in subgraphs(node)]
        return frozenset(names)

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
    def quantized(self) -> bool:
        quantizing = (ops.QUANTIZE, ops.DEQUANTIZE)
        return bool(self.integer_operators) or any(node.op in quantizing for node in self.nodes)

    @cached_property
    def integer_operators(self) -> tuple[Node, ...]:
        """Those of the QOperator and dynamic forms, whose quantizers are inside them."""
        return tuple(node for node in self.nodes if ops.is_integer(node.op))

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

    def source(self, name: str) -> str:
        """The tensor as it was before any quantizer."""
        while name in self.behind:
            name = self.behind[name].tensor
        return name

    def constant(self, name: str) -> Array | None:
        """The value of a stored tensor, also through a quantizer, a change of shape or a Cast."""
        if name in self.initializers:
            return self.storage.array(self.initializers[name])
        node = self.producer.get(name)
        if node is None:
            return None
        if node.op == "Constant":
            value = helper.get_attribute_value(node.proto.attribute[0])
            if isinstance(value, TensorProto):
                return self.storage.array(value)
            return np.array(value, np.float32 if "float" in node.proto.attribute[0].name else None)
        if name in self.variables:
            return None
        if quantizer := self.behind.get(name):
            encoding, value = quantizer.encoding, self.constant(quantizer.nodes[0].inputs[0])
            convert = encoding.dequantize if quantizer.stored else encoding.fake_quantize
            return None if value is None else convert(value)
        if node.op not in ("Identity", "Transpose", "Cast", "Reshape"):
            return None
        value = self.constant(node.inputs[0])
        if value is not None and node.op == "Cast":
            return value.astype(helper.tensor_dtype_to_np_dtype(node.attribute("to")), copy=False)
        if value is not None and node.op == "Transpose":
            return value.transpose(node.attribute("perm"))
        if value is not None and node.op == "Reshape":
            shape = self.constant(node.input(1))
            return None if shape is None or not shape.all() else value.reshape(shape)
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
