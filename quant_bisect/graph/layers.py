"""Weighted operators seen alike: as one matrix for each group, which multiplies rows of input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant_bisect.errors import InputError
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.recipe import Operand
from quant_bisect.metrics import Array


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, Gemm or MatMul whose second operand is a stored float32 weight."""

    node: Node
    weight: Array = field(repr=False)
    bias: Operand | None
    """Where the bias is or, in a Conv or Gemm that has none, where it would go."""
    bias_values: Array = field(repr=False)
    rank: int
    """Of its result, or 0 if that is not known."""

    @property
    def name(self) -> str:
        return self.node.output

    @property
    def data(self) -> str:
        return self.node.inputs[0]

    @property
    def source(self) -> str:
        """Layers with the same source multiply the same rows."""
        return f"patches for {self.name}" if self.convolves else f"tokens of {self.data}"

    @property
    def biased(self) -> bool:
        """Whether the file holds a bias for it."""
        return bool(self.node.input(2)) or self.result != self.name

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """Of a value for each input channel, to broadcast against the input."""
        return (self.fan_in, *[1] * (self.weight.ndim - 2))

    @property
    def result(self) -> str:
        """The tensor after the bias."""
        return self.bias.name if self.bias else self.name

    @property
    def convolves(self) -> bool:
        return self.node.op == "Conv"

    @property
    def axis(self) -> int:
        """The channel axis of its input and of its result."""
        return 1 if self.convolves else -1

    @property
    def weight_axis(self) -> int:
        """The axis of the weight's output channels."""
        return weight_axis(self.node)

    @property
    def groups(self) -> int:
        return int(self.node.attribute("group", 1))

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def fan_in(self) -> int:
        """How many channels it reads."""
        return int(self.weight.shape[1 - self.weight_axis]) * self.groups

    @property
    def fan_out(self) -> int:
        return int(self.weight.shape[self.weight_axis])

    @property
    def pads(self) -> bool:
        same = self.node.attribute("auto_pad", b"").startswith(b"SAME")
        return bool(any(self.node.attribute("pads", ())) or (same and self.taps > 1))

    def matrices(self) -> Array:
        """The weight as [groups, inputs x taps, outputs], without a copy."""
        rows = np.moveaxis(self.weight, self.weight_axis, 0)
        return rows.reshape(self.groups, self.fan_out // self.groups, -1).swapaxes(1, 2)

    def stored(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        return matrices[0] if self.weight_axis else matrices.mT.reshape(self.weight.shape)

    def along_inputs(self, values: Array) -> Array:
        """A value for each input channel, shaped to broadcast against the weight."""
        rows = values.astype(np.float32).reshape(self.groups, -1, *[1] * (self.weight.ndim - 2))
        if self.groups > 1:
            rows = rows.repeat(self.fan_out // self.groups, axis=0)
        return rows.T if self.weight_axis else rows

    def along_outputs(self, values: Array) -> Array:
        trailing = self.weight.ndim - 1 - self.weight_axis
        return values.astype(np.float32).reshape(-1, *[1] * trailing)

    def per_row(self, values: Array) -> Array:
        """A value for each input channel, as one for each row of `matrices`."""
        return np.repeat(values, self.taps).reshape(self.groups, -1)

    def per_channel(self, values: Array) -> Array:
        """A value for each row of `matrices`, summed for each input channel."""
        return np.asarray(values.reshape(self.fan_in, self.taps).sum(axis=1))

    def rows(self, data: Array, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` of the vectors that the weight multiplies: tokens, or patches."""
        if not self.convolves:
            tokens = data.reshape(-1, self.fan_in)
            return tokens[_some(len(tokens), count, rng)]
        kernel, rank = self.weight.shape[2:], data.ndim - 2
        dilations = self.node.attribute("dilations", [1] * rank)
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        if self.pads:
            pads = self.node.attribute("pads") or [span // 2 for span in spans] * 2
            data = np.pad(data, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = np.lib.stride_tricks.sliding_window_view(data, spans, tuple(range(2, data.ndim)))
        steps = [*self.node.attribute("strides", [1] * rank), *dilations]
        patches = np.moveaxis(windows[:, :, *(slice(None, None, n) for n in steps)], 1, 1 + rank)
        grid = patches.shape[: 1 + rank]
        picks = np.unravel_index(_some(math.prod(grid), count, rng), grid)
        return patches[picks].reshape(-1, self.fan_in * self.taps)


def layers_of(flow: Flow, source: Path | None = None) -> list[Layer]:
    """`source` is the user's file, if the graph was made from one."""
    if layers := list(find_layers(flow)):
        return layers
    raise InputError(
        f"{source or flow.graph.path} has nothing to quantize: no Conv, nor an unscaled Gemm or "
        "MatMul of an input by a float32 weight, outside Loop and Scan. Export it in float32, "
        "without those."
    )


def find_layers(flow: Flow) -> Iterator[Layer]:
    graph = flow.graph
    for node, name in flow.weights.items():
        weight = graph.constant(name) if name == node.input(1) else None
        if weight is None or weight.dtype != np.float32 or not _is_plain(node, weight):
            continue
        count = weight.shape[weight_axis(node)]
        place = _added_bias(graph, node, count) if node.op == "MatMul" else Operand(node.output, 2)
        given = graph.producer[place.name].input(place.place) if place else ""
        bias = graph.constant(given) if given else np.zeros(count, np.float32)
        if bias is not None and bias.shape[-1:] == (bias.size,) == (count,):
            yield Layer(node, weight, place, bias.ravel(), graph.rank(node.output))


def weight_axis(node: Node) -> int:
    """Where a Conv, Gemm or MatMul has its weight's output channels."""
    return int(node.op != "Conv" and not node.attribute("transB"))


def _is_plain(node: Node, weight: Array) -> bool:
    if node.op == "Gemm":
        factors = {node.attribute("alpha", 1.0), node.attribute("beta", 1.0)}
        return factors == {1.0} and not node.attribute("transA")
    return node.op == "Conv" or (node.op == "MatMul" and weight.ndim == 2)


def _added_bias(graph: Graph, product: Node, count: int) -> Operand | None:
    readers = graph.readers.get(product.output, [])
    if len(readers) != 1 or readers[0].op != "Add" or product.output in graph.outputs:
        return None
    for place, name in enumerate(readers[0].inputs):
        bias = graph.constant(name)
        if bias is not None and bias.shape[-1:] == (bias.size,) == (count,):
            return Operand(readers[0].output, place)
    return None


def _some(total: int, count: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(total, min(count, total), replace=False))
