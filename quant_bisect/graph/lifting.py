"""Spell the operators of the QOperator, dynamic and weight-only forms as DQ, operator and Q.

An operator that is not understood here stays as it is, and is named in the result as left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from quant_bisect.graph import fused, ops
from quant_bisect.graph.draft import Draft
from quant_bisect.graph.model import Graph, Lifting, Node
from quant_bisect.graph.protos import copied, reads
from quant_bisect.metrics import Array

_CONTRIB = "com.microsoft"
_ELEMENTWISE = {"QLinearAdd": 2, "QLinearMul": 2} | dict.fromkeys(
    (
        "QLinear" + op
        for op in ["Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"]
    ),
    1,
)
"""With the number of their operands."""
_OF_INTEGER_FORMS = ("opset", "channels_last")
_READ_CODES = ops.SHAPE_READERS | {"ArgMax", "ArgMin"}


class Codes(NamedTuple):
    """The operands of a DQ."""

    name: str
    scale: str
    zero_point: str = ""


class _UnknownFormError(Exception):
    """The node is a variant that has no plain spelling."""


def lift(graph: Graph) -> tuple[list[Lifting], dict[str, TensorProto]]:
    """What stands in for which nodes, and the initializers that this adds."""
    if not any(ops.is_quantizing(node.op) or node.op in fused.RULES for node in graph.nodes):
        return [], {}
    lifter = _Lifter(graph)
    liftings = list(lifter.liftings())
    used = {name for lifting in liftings for proto in lifting.plain for name in proto.input}
    return liftings, {name: tensor for name, tensor in lifter.tensors.items() if name in used}


class _Lifter(Draft):
    """A rule emits the plain nodes. It adds to `_stored` any further nodes that they replace."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._stored: list[Node] = []
        self._grids: dict[str, tuple[str, str]] = {}
        """The scale and zero point of each tensor of codes."""
        self._rules: dict[str, Callable[[Node], object]] = {
            **{op: partial(rule, self) for op, rule in fused.RULES.items()},
            **dict.fromkeys(ops.MOVES | _READ_CODES | {"Cast"}, self._move),
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), self._layer),
            **dict.fromkeys(("ConvInteger", "MatMulInteger"), self._unscaled_layer),
            **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), self._fused_product),
            "QLinearConcat": self._concat,
            "QLinearWhere": self._where,
            "QAttention": self._attention,
            "MatMulNBits": self._blocked_product,
        }

    def liftings(self) -> Iterator[Lifting]:
        for node in self.graph.nodes:
            self.nodes, self._stored = [], [node]
            try:
                self._rules.get(node.op, lambda _: None)(node)
            except _UnknownFormError:
                self.nodes = []
            lifted = bool(self.nodes) and self._can_be_restored()
            last = self.nodes[-1] if lifted else node.proto
            if last.op_type == ops.QUANTIZE and self._is_scalar(last.input[1]):
                self._grids[last.output[0]] = last.input[1], "".join(last.input[2:])
            if lifted:
                stored = sorted(self._stored, key=lambda node: node.index)
                yield Lifting(tuple(n.proto for n in stored), tuple(self.nodes), node.branch)

    def _can_be_restored(self) -> bool:
        """Whether all that the file's nodes read is at hand wherever the plain ones are."""
        known = {name for proto in self.nodes for name in reads(proto)}
        known.update(name for node in self._stored for name in node.outputs)
        needed = (name for node in self._stored for name in node.reads)
        return all(name in known or name in self.graph.initializers for name in needed)

    def _elementwise(self, node: Node) -> None:
        count = _ELEMENTWISE[node.op]
        operands = [self._real(_codes(node, 3 * place)) for place in range(count)]
        self._rounded(node, operands, 3 * count)

    def _concat(self, node: Node) -> None:
        self._rounded(node, [self._real(_codes(node, n)) for n in range(2, len(node.inputs), 3)], 0)

    def _where(self, node: Node) -> None:
        self._rounded(node, [node.inputs[0], *(self._real(_codes(node, n)) for n in (1, 4))], 7)

    def _layer(self, node: Node) -> None:
        data, weight, gemm = _codes(node, 0), _codes(node, 3), node.op == "QGemm"
        axis = 0 if node.op == "QLinearConv" or node.attribute("transB") else -1
        operands = [self._real(data), self._real(weight, axis)]
        if bias := node.input(6 if gemm else 8):
            step = self._constant(data.scale).ravel() * self._constant(weight.scale).ravel()
            step = (step * node.attribute("alpha", 1)).astype(step.dtype).squeeze()
            operands.append(self._real(Codes(bias, self.store(f"{bias}_scale", step)), -1))
        if gemm and not node.input(7):
            self._plain(node, "Gemm", operands, node.outputs)
        else:
            self._rounded(node, operands, 7 if gemm else 6)

    def _unscaled_layer(self, node: Node) -> None:
        """Its int32 result is cast, and multiplied by the product of the two scales."""
        graph = self.graph
        cast = self._only_reader(node.output, "Cast")
        scaling = self._only_reader(cast.output, "Mul")
        product = graph.producer.get(scaling.inputs[scaling.inputs[0] == cast.output])
        if not product or product.op != "Mul":
            raise _UnknownFormError
        self._only_reader(product.output, "Mul")
        maker, scales = graph.producer.get(node.inputs[0]), product.inputs
        if maker and scales[1] in (*maker.outputs, maker.input(1)):
            scales = scales[::-1]
        data, weight = (Codes(node.inputs[n], scales[n], node.input(2 + n)) for n in (0, 1))
        op = node.op.removesuffix("Integer")
        operands = [self._real(data), self._real(weight, 0 if op == "Conv" else -1)]
        self._plain(node, op, operands, scaling.outputs)
        self._stored += [cast, product, scaling]

    def _fused_product(self, node: Node) -> None:
        if node.op == "DynamicQuantizeMatMul":
            words = ("quantized", "scale", "zero_point")
            data = Codes(*(self.fresh(f"{node.inputs[0]}_{word}") for word in words))
            self.nodes.append(helper.make_node(ops.DYNAMIC_QUANTIZE, node.inputs[:1], data))
            weight, bias = _codes(node, 1), node.input(4)
        else:
            data, weight = (Codes(*map(node.input, (n, n + 2, n + 4))) for n in (0, 1))
            bias = node.input(6)
        self._product(node, [self._real(data), self._real(weight, -1)], bias)

    def _attention(self, node: Node) -> None:
        data, weight = (Codes(*map(node.input, (n, n + 3, n + 6))) for n in (0, 1))
        operands = [self._real(data), self._real(weight, -1), *map(node.input, (2, 5, 8))]
        self._plain(node, "Attention", operands, node.outputs).domain = _CONTRIB

    def _blocked_product(self, node: Node) -> None:
        """The packed bytes are those of a tensor of [outputs, inputs], and are not copied."""
        rows, columns, size, bits = map(node.attribute, ("N", "K", "block_size", "bits"))
        packed, blocks = self.graph.initializers.get(node.inputs[1]), -(-columns // size)
        if packed is None or bits not in (None, 4, 8) or node.input(4):
            raise _UnknownFormError
        kind = TensorProto.UINT8 if bits == 8 else TensorProto.UINT4
        codes = copied(packed)
        codes.name, codes.data_type = self.fresh(f"{packed.name}_codes"), kind
        codes.dims[:] = rows, blocks * size
        self.tensors[name := codes.name] = codes
        if columns % size:
            name = self.store(name, self.graph.storage.array(codes)[:, :columns])
        zero = np.full((rows, blocks), 128 if bits == 8 else 8, np.uint8)
        if node.input(3):
            if (zero := self._constant(node.inputs[3]).reshape(rows, -1)).dtype != np.uint8:
                raise _UnknownFormError
            zero = zero if bits == 8 else np.stack([zero & 15, zero >> 4], -1).reshape(rows, -1)
        grid = (
            self.store(f"{name}_scale", self._constant(node.inputs[2]).reshape(rows, blocks)),
            self.store(
                f"{name}_zero", zero[:, :blocks].astype(helper.tensor_dtype_to_np_dtype(kind))
            ),
        )
        weight = self.emit(ops.DEQUANTIZE, [name, *grid], f"{name}_real", axis=1, block_size=size)
        weight = self.emit("Transpose", [weight], f"{name}_transposed", perm=[1, 0])
        self._product(node, [node.inputs[0], weight], node.input(5))

    def _move(self, node: Node) -> None:
        """An operator that only rearranges codes, or looks them up in a stored table."""
        source = node.inputs[0]
        grid = self._grids.get(source) or self._table_grid(node)
        if grid is None or not self._keeps_codes(node, grid):
            return
        operands = [self._real(Codes(source, *grid)), *node.inputs[1:]]
        if node.op == "Pad" and node.input(2):
            operands[2] = self._real(Codes(node.inputs[2], *grid))
        reader, *others = self.graph.readers.get(node.output) or [node]
        if node.op in _READ_CODES:
            self._plain(node, node.op, operands, node.outputs)
        elif source not in self._grids and reader.op == ops.DEQUANTIZE and not others:
            self._plain(node, node.op, operands, reader.outputs)
            self._stored.append(reader)
        else:
            results = [self.fresh(f"{name}_real") for name in node.outputs]
            self._plain(node, "Identity" if node.op == "Cast" else node.op, operands, results)
            for result, name in zip(results, node.outputs, strict=True):
                self.nodes.append(helper.make_node(ops.QUANTIZE, [result, *grid], [name]))
                self._grids[name] = grid

    def _keeps_codes(self, node: Node, grid: tuple[str, str]) -> bool:
        if node.op == "Cast":
            zero = self.graph.constant(grid[1])
            kind = (
                TensorProto.UINT8 if zero is None else helper.np_dtype_to_tensor_dtype(zero.dtype)
            )
            return bool(node.attribute("to") == kind)
        if node.op == "Pad":
            return bool(node.input(2) or node.attribute("mode", b"constant") != b"constant")
        return node.op != "MaxPool" or len(node.outputs) == 1

    def _table_grid(self, node: Node) -> tuple[str, str] | None:
        """That of the first operator to read the rows as numbers. It follows them as operands."""
        table = self.graph.constant(node.inputs[0]) if node.op == "Gather" else None
        if table is None or table.dtype not in (np.int8, np.uint8):
            return None
        while node.op in ops.MOVES and (readers := self.graph.readers.get(name := node.output)):
            node = readers[0]
        if node.op != ops.DEQUANTIZE and not node.op.startswith("QLinear"):
            return None
        _, scale, zero = _codes(node, node.inputs.index(name))
        return (scale, zero) if self._is_scalar(scale) else None

    def _real(self, codes: Codes, axis: int | None = None) -> str:
        """A DQ. Only a stored tensor may have a scale for each place along `axis`."""
        name, scale, zero = codes
        if self._is_scalar(scale) or self._known(scale) is None:
            return self.emit(ops.DEQUANTIZE, [*filter(None, codes)], f"{name}_real")
        steps, values = self._constant(scale), self._constant(name)
        if axis is None or steps.size != values.shape[axis]:
            raise _UnknownFormError
        if steps.ndim > 1:
            scale = self.store(scale, steps.ravel())
        if zero and self._constant(zero).shape != (steps.size,):
            zero = self.store(zero, np.resize(self._constant(zero), steps.size))
        operands = [*filter(None, (name, scale, zero))]
        result = self.emit(ops.DEQUANTIZE, operands, f"{name}_real", axis=axis % values.ndim)
        self.nodes[-1].domain = _CONTRIB * (self.graph.opset < ops.PER_CHANNEL_OPSET)
        return result

    def _rounded(self, node: Node, operands: Sequence[str], place: int) -> None:
        """The float operator, and a Q whose scale and zero point are the operands at `place`."""
        if node.attribute("channels_last") or not node.input(place + 1):
            raise _UnknownFormError
        op, result = node.op.removeprefix("QLinear"), self.fresh(f"{node.output}_real")
        self._plain(node, "Gemm" if op == "QGemm" else op, operands, [result])
        grid = node.inputs[place : place + 2]
        self.nodes.append(helper.make_node(ops.QUANTIZE, [result, *grid], node.outputs))

    def _product(self, node: Node, operands: Sequence[str], bias: str) -> None:
        result = self.fresh(f"{node.output}_product") if bias else node.output
        self.nodes.append(helper.make_node("MatMul", operands, [result], node.proto.name))
        if bias:
            self.nodes.append(helper.make_node("Add", [result, bias], node.outputs))

    def _plain(
        self, node: Node, op: str, operands: Sequence[str], results: Sequence[str]
    ) -> NodeProto:
        proto = helper.make_node(op, operands, results, node.proto.name)
        kept = (a for a in node.proto.attribute if a.name not in _OF_INTEGER_FORMS)
        proto.attribute.extend(kept if op != "Identity" else ())
        self.nodes.append(proto)
        return proto

    def _only_reader(self, name: str, op: str) -> Node:
        readers = self.graph.readers.get(name, [])
        if len(readers) != 1 or readers[0].op != op or name in self.graph.outputs:
            raise _UnknownFormError
        return readers[0]

    def _known(self, name: str) -> Array | None:
        tensor = self.tensors.get(name)
        return self.graph.constant(name) if tensor is None else self.graph.storage.array(tensor)

    def _constant(self, name: str) -> Array:
        if (values := self._known(name)) is None:
            raise _UnknownFormError
        return values

    def _is_scalar(self, name: str) -> bool:
        return (values := self._known(name)) is not None and values.size == 1


def _codes(node: Node, place: int) -> Codes:
    return Codes(*map(node.input, range(place, place + 3)))
