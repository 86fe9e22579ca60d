"""Emulate u8 x s8 kernels on x86 CPUs without VNNI, which add products in pairs, in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto

from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.model import Node, Quantizer
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case

_INT16 = (-32768, 32767)
_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)
_CHUNK = 2**22


class Saturation(NamedTuple):
    error: float
    """The relative squared error of the layer's output."""
    share: float
    """Of the pairs of products."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A layer with pairs of weights that are large enough to saturate."""

    layer: Node
    data: Quantizer
    weight: Quantizer
    codes: Array
    """The weight as [outputs, kernel..., inputs], the order in which products are paired."""
    outputs: Array
    starts: Array
    """For each such pair, its output channel and the place of its first weight."""

    def measure(self, values: Array, rows: int) -> Saturation:
        """On some rows of this input."""
        patches, grid = self._patches(values), self._grid(values)
        positions = patches.shape[: 1 - self.codes.ndim]
        picks = np.unique(np.linspace(0, np.prod(positions) - 1, rows).astype(int))
        chosen = patches[np.unravel_index(picks, positions)].reshape(len(picks), -1)
        lost, saturated = self._lost(chosen)
        if not saturated:
            return Saturation(0.0, 0.0)
        exact = (chosen - _zero(grid)) @ self.codes.reshape(len(self.codes), -1).T.astype(
            np.float32
        )
        noise, signal = (float(np.square(x * self._step(grid)).sum()) for x in (lost, exact))
        return Saturation(noise / max(signal, 1e-30), 2 * saturated / len(chosen) / self.codes.size)

    def saturated(self, values: Array, output: Array) -> Array:
        """The layer's output as such a CPU computes it."""
        rows = self._patches(values).reshape(-1, self.codes[0].size)
        parts = np.array_split(rows, 1 + len(rows) * len(self.starts) // _CHUNK)
        lost = np.concatenate([self._lost(part)[0] for part in parts])
        lost *= self._step(self._grid(values))
        axis = 1 if self.layer.op == "Conv" else -1
        shaped = lost.reshape(np.moveaxis(output, axis, -1).shape)
        return np.asarray(output - np.moveaxis(shaped, -1, axis), output.dtype)

    def _grid(self, values: Array) -> Encoding:
        return self.data.encoding.on(values.min(), values.max())

    def _step(self, grid: Encoding) -> Array:
        return grid.scale.ravel() * self.weight.encoding.scale.ravel()

    def _patches(self, values: Array) -> Array:
        """The input's codes as uint8 has them, with what one output position reads last."""
        encoding, layer = self._grid(values), self.layer
        codes = encoding.quantize(values).astype(np.float32) - encoding.limits[0]
        if layer.op != "Conv":
            return np.atleast_2d(codes)
        kernel = self.codes.shape[1:-1]
        pads = np.reshape(layer.attribute("pads", [0] * 2 * len(kernel)), (2, -1)).T
        padded = np.pad(codes, [(0, 0), (0, 0), *pads], constant_values=_zero(encoding))
        windows = sliding_window_view(padded, kernel, tuple(range(2, codes.ndim)))
        strides = (slice(None, None, s) for s in layer.attribute("strides", []))
        return np.moveaxis(windows[:, :, *strides], 1, -1)

    def _lost(self, rows: Array) -> tuple[Array, int]:
        """What saturation takes from each sum, as [rows, outputs], and from how many pairs."""
        weights = self.codes.reshape(len(self.codes), -1)
        sums = sum(
            rows[:, self.starts + i] * weights[self.outputs, self.starts + i] for i in (0, 1)
        )
        excess = np.asarray(sums - np.clip(sums, *_INT16))
        lost = np.zeros((len(rows), len(weights)), np.float32)
        row, pair = excess.nonzero()
        np.add.at(lost, (row, self.outputs[pair]), excess[row, pair])
        return lost, len(row)


def kernels_at_risk(pair: Pair) -> Iterator[Kernel]:
    """Plain Conv, Gemm and MatMul layers on 8-bit activations and symmetric int8 weights."""
    twin = pair.twin
    for layer, name in pair.twin_flow.weights.items():
        data, weight = twin.behind.get(layer.inputs[0]), twin.behind.get(name)
        if not (data and weight and data is not weight and _is_plain(layer)):
            continue
        ours, theirs = data.encoding, weight.encoding
        if ours.dtype not in _EIGHT_BITS or not (ours.per_tensor and ours.valid and theirs.valid):
            continue
        stored = twin.constant(weight.tensor)
        if (
            theirs.dtype != TensorProto.INT8
            or not theirs.symmetric
            or stored is None
            or stored.ndim < 2
        ):
            continue
        codes = stored if weight.stored else theirs.quantize(stored)
        if layer.op == "Conv":
            codes = np.moveaxis(codes, 1, -1)
        elif codes.ndim > 2:
            continue
        elif not layer.attribute("transB"):
            codes = codes.T
        if theirs.block_size or theirs.scale.size not in (1, len(codes)):
            continue
        flat = codes.reshape(len(codes), -1)
        outputs, pairs = (np.abs(flat[:, :-1:2].astype(np.int16) + flat[:, 1::2]) > 128).nonzero()
        if outputs.size:
            yield Kernel(layer, data, weight, codes, outputs, 2 * pairs)


def emulated_loss(
    evaluator: Evaluator, recipe: Recipe, kernels: Sequence[Kernel], cases: Sequence[Case]
) -> float:
    """The mean loss when these kernels, in graph order, saturate."""
    runtime, pair = evaluator.runtime, evaluator.pair
    finals = [probe.twin for probe in pair.finals]
    wanted = [[kernel.layer.inputs[0], kernel.layer.output] for kernel in kernels] + [finals]
    segments = cut(pair.twin, [names[-1] for names in wanted], wanted)
    chain = Chain.of(runtime, pair.twin, segments, recipe, literal=True)

    def loss(case: Case) -> float:
        live = case.feed
        for kernel, step, (data, result) in zip(kernels, chain.steps, wanted, strict=False):
            live = step.run(live)
            if live[result].size:
                live = {**live, result: kernel.saturated(live[data], live[result])}
            live = step.survivors(live)
        live = chain.run(live, len(kernels))
        return evaluator.objective.loss(case.reference, [live[name] for name in finals])

    return float(np.mean(list(runtime.map(loss, cases))))


def _zero(grid: Encoding) -> float:
    return float(grid.zero_point.item() - grid.limits[0])


def _is_plain(layer: Node) -> bool:
    """Depthwise kernels widen their products first, and so do not saturate."""
    if layer.op == "Conv":
        dilated = any(d != 1 for d in layer.attribute("dilations", []))
        padded = layer.attribute("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
        return layer.attribute("group", 1) == 1 and not dilated and not padded
    return layer.op in ("Gemm", "MatMul") and not layer.attribute("transA")
