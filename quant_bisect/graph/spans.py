"""Where channels can be rescaled for nothing, by changing only constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quant_bisect.data.inputs import Shape
from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Node
from quant_bisect.graph.recipe import Operand
from quant_bisect.metrics import Array

_COPIES = frozenset({"Identity", "Dropout"})
_KEEP_GAIN = ops.RESHAPES | _COPIES | ops.POOLS | ops.RESIZES | {"Relu", "LeakyRelu", "Add"}
"""Operators for which f(g x) = g f(x), for a positive gain on each channel."""
_CHANNELS_SECOND = frozenset({"BatchNormalization", "InstanceNormalization"})


@dataclass(frozen=True)
class Affine:
    """The constants of a norm, or of a Mul and an Add, with the shape that both have."""

    gain: Operand
    bias: Operand | None
    shape: Shape
    axis: int


@dataclass(frozen=True, eq=False)
class Span:
    """Tensors that only `sources` write and only `sinks` read, and that share their channels."""

    tensors: frozenset[str]
    sources: tuple[Layer | Affine, ...]
    sinks: tuple[Layer, ...]
    shiftable: bool


class Spans:
    def __init__(self, flow: Flow, layers: Sequence[Layer], shapes: Mapping[str, Shape]) -> None:
        """`shapes` are the tensors' on some sample."""
        self._flow, self._shapes = flow, shapes
        self._reading = {layer.node: layer for layer in layers}
        self._writing = {layer.result: layer for layer in layers}
        self._values = set(flow.attention.values())
        self._known: dict[str, Span | None] = {}

    def around(self, layer: Layer) -> Span | None:
        """The span that holds a layer's input, if there is one."""
        if layer.data not in self._known:
            tensors = [layer.data]
            span = self._explore(tensors, layer)
            self._known.update(dict.fromkeys(tensors, span))
        return self._known[layer.data]

    def _explore(self, tensors: list[str], like: Layer) -> Span | None:
        """Follows the channels both ways, adding to `tensors`."""
        flow, sources, sinks, passed = self._flow, {}, [], set()
        for name in tensors:
            producer, readers = flow.producer(name), flow.readers[name]
            if name in flow.graph.outputs or producer is None:
                return None
            sinks += [self._reading[node] for node in readers if node in self._reading]
            others = [node for node in readers if node not in self._reading]
            if source := self._source(name, like):
                sources[name] = source
            for node in others if source else [producer, *others]:
                if name not in (carried := self._carried(node)):
                    return None
                passed.add(node)
                tensors += [other for other in carried if other not in tensors]
        if not self._lines_up(sources, passed, sinks):
            return None
        shiftable = (
            all(map(self._keeps_shift, passed))
            and not any(sink.pads for sink in sinks)
            and all(isinstance(source, Layer) or source.bias for source in sources.values())
        )
        return Span(frozenset(tensors), tuple(sources.values()), tuple(sinks), shiftable)

    def _carried(self, node: Node) -> list[str]:
        """The operands and the result between which a node passes the channels on."""
        operands = self._flow.operands[node]
        if node.op == "MatMul" and node.inputs[1] in self._values:
            return [node.inputs[1], node.output]
        whole = set(operands) == set(node.inputs if node.op == "Add" else node.inputs[:1])
        return [*operands, node.output] if node.op in _KEEP_GAIN and whole else []

    def _keeps_shift(self, node: Node) -> bool:
        """A mean of values does, but only if its weights sum to 1."""
        if node.op != "MatMul":
            return node.op in ops.RESHAPES | _COPIES
        maker = self._flow.producer(self._flow.origin(node.inputs[0], ops.COPIES))
        last = (-1, len(self._shapes.get(node.inputs[0], ())) - 1)
        return bool(maker and maker.op == "Softmax" and maker.attribute("axis", -1) in last)

    def _lines_up(
        self, sources: Mapping[str, Layer | Affine], nodes: Iterable[Node], sinks: Sequence[Layer]
    ) -> bool:
        """Whether each channel arrives as itself, which a shuffle or a Transpose may prevent.
        Every value is given its channel's number, and those are moved as the values would be."""
        count = sinks[0].fan_in
        try:
            numbers = {n: _numbered(self._shapes[n], x.axis, count) for n, x in sources.items()}
            for node in sorted(nodes, key=lambda node: node.index):
                operands = [numbers[name] for name in self._carried(node)[:-1]]
                numbers[node.output] = self._moved(node, operands)
            arrived = ((numbers[sink.data], sink.axis) for sink in sinks)
            return all((x == _numbered(x.shape, axis, count)).all() for x, axis in arrived)
        except (IndexError, KeyError, ValueError):
            return False

    def _moved(self, node: Node, operands: Sequence[Array]) -> Array:
        numbers, shape = operands[0], self._shapes[node.output]
        if node.op == "Transpose":
            return numbers.transpose(node.attribute("perm"))
        if node.op in ops.RESHAPES:
            return numbers.reshape(shape)
        mixed: Iterable[int] = ()
        if node.op == "MatMul":
            mixed = [-2]
        elif node.op.startswith("Reduce"):
            axes = self._flow.graph.constant(node.input(1))
            mixed = node.attribute("axes", range(numbers.ndim)) if axes is None else axes.tolist()
        elif node.op in ops.POOLS | ops.RESIZES:
            mixed = range(2, numbers.ndim)
        for axis in mixed:
            numbers = numbers.take([0], axis)
        if any((numbers != other).any() for other in operands):
            raise ValueError("It mixes channels.")
        dropped = numbers.ndim > len(shape)
        return numbers.reshape(shape) if dropped else np.broadcast_to(numbers, shape)

    def _source(self, name: str, like: Layer) -> Layer | Affine | None:
        node = self._flow.producer(name)
        if name in self._writing or node is None:
            return self._writing.get(name)
        if node.op in ops.TOKEN_NORMS | _CHANNELS_SECOND:
            gain, bias = (self._operand(node, [place], (like.fan_in,)) for place in (1, 2))
            axis = 1 if node.op in _CHANNELS_SECOND else -1
            whole = bias or not node.input(2)
            return Affine(gain, bias, (like.fan_in,), axis) if gain and whole else None
        shape, inner = like.channel_shape, self._flow.operands[node][0]
        bias = self._operand(node, [0, 1], shape) if node.op == "Add" else None
        scaling = self._flow.producer(inner) if bias else node
        if bias and (len(self._flow.readers[inner]) > 1 or inner in self._flow.graph.outputs):
            return None
        gain = self._operand(scaling, [0, 1], shape) if scaling and scaling.op == "Mul" else None
        return Affine(gain, bias, shape, -len(shape)) if gain else None

    def _operand(self, node: Node, places: Iterable[int], shape: Shape) -> Operand | None:
        """The first of these that is a constant with a value for each channel."""
        for place in places:
            values = self._flow.graph.constant(node.input(place))
            if values is not None and (values.size, values.shape[-len(shape) :]) == (
                shape[0],
                shape,
            ):
                return Operand(node.output, place)
        return None


def _numbered(shape: Shape, axis: int, count: int) -> Array:
    if shape[axis] != count:
        raise ValueError("It has other channels.")
    trailing = len(shape) - 1 - axis % len(shape)
    return np.broadcast_to(np.arange(count, dtype=np.int32).reshape(-1, *[1] * trailing), shape)
