"""Where channels can be rescaled for nothing, by changing only constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Node
from quant_bisect.graph.recipe import Operand

_KEEP_SHIFT = ops.RESHAPES | {"Identity", "Dropout"}
_KEEP_GAIN = _KEEP_SHIFT | ops.POOLS | ops.RESIZES | {"Relu", "LeakyRelu", "Add"}
"""Operators for which f(g x) = g f(x), for a positive gain on each channel."""


@dataclass(frozen=True)
class Affine:
    """The constants of a norm, or of a Mul and an Add, with the shape that both have."""

    gain: Operand
    bias: Operand | None
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Span:
    """Tensors that only `sources` write and only `sinks` read, and that share their channels."""

    tensors: frozenset[str]
    sources: tuple[Layer | Affine, ...]
    sinks: tuple[Layer, ...]
    shiftable: bool


class Spans:
    def __init__(self, flow: Flow, layers: Sequence[Layer]) -> None:
        self._flow = flow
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
        flow, sources, sinks, passed = self._flow, [], [], set()
        for name in tensors:
            producer, source = flow.producer(name), self._source(name, like)
            readers = flow.readers[name]
            sinks += [self._reading[node] for node in readers if node in self._reading]
            others = [node for node in readers if node not in self._reading]
            if name in flow.graph.outputs or producer is None:
                return None
            sources += [source] if source else []
            for node in others if source else [producer, *others]:
                carried = self._carried(node)
                if name not in carried:
                    return None
                passed.add(node.op)
                tensors += [other for other in carried if other not in tensors]
        widths = {s.fan_out if isinstance(s, Layer) else like.fan_in for s in sources}
        if widths | {sink.fan_in for sink in sinks} != {like.fan_in}:
            return None
        shiftable = (
            passed <= _KEEP_SHIFT | ops.PRODUCTS
            and not any(sink.pads for sink in sinks)
            and all(isinstance(source, Layer) or source.bias for source in sources)
        )
        return Span(frozenset(tensors), tuple(sources), tuple(sinks), shiftable)

    def _carried(self, node: Node) -> list[str]:
        """The operands and the result between which a node passes the channels on."""
        operands = self._flow.operands[node]
        if node.op == "MatMul" and node.inputs[1] in self._values:
            return [node.inputs[1], node.output]
        whole = set(operands) == set(node.inputs if node.op == "Add" else node.inputs[:1])
        return [*operands, node.output] if node.op in _KEEP_GAIN and whole else []

    def _source(self, name: str, like: Layer) -> Layer | Affine | None:
        node = self._flow.producer(name)
        if name in self._writing or node is None:
            return self._writing.get(name)
        if node.op in ops.TOKEN_NORMS | {"BatchNormalization", "InstanceNormalization"}:
            last = node.op in ops.TOKEN_NORMS
            if last == like.convolves or not self._holds_channels(node.input(1), like):
                return None
            biased = self._holds_channels(node.input(2), like)
            return Affine(Operand(name, 1), Operand(name, 2) if biased else None, (like.fan_in,))
        bias = self._channel_operand(node, "Add", like)
        inner = self._flow.operands[node][0]
        scaling = self._flow.producer(inner) if bias else node
        gain = scaling and self._channel_operand(scaling, "Mul", like)
        if not gain or (bias and len(self._flow.readers[inner]) > 1):
            return None
        return Affine(gain, bias, like.channel_shape)

    def _channel_operand(self, node: Node, op: str, like: Layer) -> Operand | None:
        trailing = like.weight.ndim - 2
        places = (
            place
            for place, name in enumerate(node.inputs)
            if node.op == op and self._holds_channels(name, like, trailing)
        )
        return next((Operand(node.output, place) for place in places), None)

    def _holds_channels(self, name: str, like: Layer, trailing: int = 0) -> bool:
        values = self._flow.graph.constant(name)
        expected = (like.fan_in, *[1] * trailing)
        return (
            values is not None
            and values.size == like.fan_in
            and values.shape[-len(expected) :] == expected
        )
