"""New nodes and initializers for a graph, under names that it does not use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.model import Graph
from quant_bisect.metrics import Array


class Draft:
    """Methods that add nodes return the name of their result."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, TensorProto] = {}
        self._made = set(graph.inner_names)

    def fresh(self, stem: str) -> str:
        taken = (self._made, self.graph.producer, self.graph.initializers, self.graph.readers)
        name, count = stem, 1
        while any(name in names for names in taken):
            count += 1
            name = f"{stem}_{count}"
        self._made.add(name)
        return name

    def store(self, stem: str, values: Array) -> str:
        name = self.fresh(stem)
        self.tensors[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def emit(self, op: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        result, name = self.fresh(stem), self.fresh(f"{stem}_{op}")
        self.nodes.append(helper.make_node(op, inputs, [result], name, **attributes))
        return result

    def rescaled(self, name: str, gain: Array | None, offset: Array | None) -> str:
        for op, values, word in (("Mul", gain, "scaled"), ("Add", offset, "shifted")):
            if values is not None:
                stem = f"{name}_{word}"
                name = self.emit(op, [name, self.store(f"{stem}_by", values)], stem)
        return name

    def quantized(self, name: str, encoding: Encoding, codes: Array | None = None) -> str:
        """A Q and a DQ after the tensor, or a DQ of `codes` that stands in for it."""
        axis = {} if encoding.per_tensor else {"axis": encoding.axis}
        zero_point = encoding.typed_zero_point
        grid = [
            self.store(f"{name}_scale", encoding.scale),
            self.store(f"{name}_zero_point", zero_point),
        ]
        before, after = self._apart(name, encoding)
        if codes is None:
            source = self.emit("Max", [name], f"{name}_copy") if before else name
            held = self.emit(ops.QUANTIZE, [source, *grid], f"{name}_quantized", **axis)
        else:
            held = self.store(f"{name}_quantized", codes.astype(zero_point.dtype, copy=False))
        result = self.emit(ops.DEQUANTIZE, [held, *grid], f"{name}_dequantized", **axis)
        return self.emit("Max", [result], f"{result}_copy") if after else result

    def _apart(self, name: str, encoding: Encoding) -> tuple[bool, bool]:
        """Whether a copy must stand before the Q, and after the DQ. onnxruntime would merge a 4-bit
        quantizer with a Relu, a Clip or a MaxPool beside it, and get that wrong."""
        graph = self.graph
        if encoding.dtype not in (TensorProto.INT4, TensorProto.UINT4):
            return False, False
        maker = graph.producer.get(name)
        while maker and maker.op in (ops.MOVES | ops.COPIES) - {"MaxPool"}:
            maker = graph.producer.get(maker.inputs[0])
        pooled = any(reader.op == "MaxPool" for reader in graph.readers.get(name, ()))
        return bool(maker and maker.op in ops.CLAMPS | {"MaxPool"}), pooled
