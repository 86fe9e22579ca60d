"""ESC's first stage: fit each grid to the output error of the layers that consume it.

    s* = argmin_s |layer(x) - layer(quantize(x; s))|²          (arXiv 2603.08173, the local step)

The error is summed in two ways. By energy, as the paper does, rare large values are kept. By
token, each token's error is divided by its own energy, so that outliers cannot outvote the rest.
Which is better depends on the model, and is left to the validation samples.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from quant_bisect.calib.readings import Reading
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.model import Graph
from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import MASK_FILL, inner
from quant_bisect.runtime.sessions import Runtime, Session

WORTHWHILE = 0.9
"""A grid is replaced only by one with at most this share of its error."""
NEGLIGIBLE = 2e-5
"""Added to every error, so that values are not clipped for a gain too small to matter."""
_COARSE_STEPS = 12
_FINE_FACTORS = (1.5, 1.15)
_QUIET_TOKEN = 1e-3


class Error(NamedTuple):
    """A consumer's output error relative to its output, summed over the consumers."""

    by_energy: float
    by_token: float


@dataclass(frozen=True)
class Fit:
    """The best encoding under each way of summing, in the order of `Error`'s fields."""

    encodings: Sequence[Encoding]
    errors: Sequence[Error]
    old_error: Error

    def error_of(self, encoding: Encoding) -> Error:
        """Of one of these encodings, or else of the old one."""
        return dict(zip(self.encodings, self.errors, strict=True)).get(encoding, self.old_error)


class LayerError:
    """The error that an encoding causes in the outputs of a group's consumers."""

    def __init__(self, runtime: Runtime, graph: Graph, readings: Sequence[Reading]) -> None:
        self._consumers = [_Consumer(runtime, graph, reading) for reading in readings]

    def __call__(self, encoding: Encoding) -> Error:
        errors = np.sum([consumer.error(encoding) for consumer in self._consumers], axis=0)
        return Error(*np.nan_to_num(errors, nan=math.inf, posinf=math.inf).tolist())


def fit_encoding(
    error: Callable[[Encoding], Error], old: Encoding, readings: Sequence[Reading], clip: Bounds
) -> Fit:
    """Scan ranges from the extremes inwards, then move each end. A symmetric grid stays so."""
    error = cache(error)
    extremes, growth, chance = _expected_extremes(readings)
    extremes = extremes.within(clip)

    def expected(encoding: Encoding) -> Error:
        """A grid does to larger values what a smaller grid does to these."""
        unseen = error(encoding.with_scale(encoding.scale / growth))
        return Error(
            *(
                max(a, (1 - chance) * a + chance * b)
                for a, b in zip(error(encoding), unseen, strict=True)
            )
        )

    old_error = expected(old) if old.valid else Error(math.inf, math.inf)

    def grid(bounds: Bounds) -> Encoding:
        return old.covering(*bounds, symmetric=old.symmetric)

    scanned = _scan(lambda bounds: error(grid(bounds)), extremes, _typical_size(readings))
    encodings = []
    for way, before in enumerate(old_error):

        def cost(bounds: Bounds, way: int = way) -> float:
            return expected(grid(bounds))[way] + NEGLIGIBLE

        least = min(map(cost, scanned))
        widest = next(bounds for bounds in scanned if WORTHWHILE * cost(bounds) <= least)
        best = _polish(cost, widest, extremes, tied=old.symmetric)
        encodings.append(grid(best) if cost(best) < WORTHWHILE * (before + NEGLIGIBLE) else old)
    return Fit(encodings, [expected(e) if e.valid else old_error for e in encodings], old_error)


def _expected_extremes(readings: Sequence[Reading]) -> tuple[Bounds, float, float]:
    """The range that new samples may reach, how much larger their values may be, and how likely.

    A range fitted tightly to a few samples clips the next one, above all where a sample is a
    single row, as in a classifier's head. The spread of the samples' peaks says by how much.
    """
    ends: dict[int, Bounds] = {}
    for sample, seen in (item for reading in readings for item in reading.extremes.items()):
        ends[sample] = ends.get(sample, seen).union(seen)
    low, high = np.transpose([ends[sample] for sample in sorted(ends)])
    peaks = np.maximum(-low, high)
    spread = 2 * peaks.std() / peaks.max() if peaks.any() else 0
    growth = float(1 + spread + 0.5 / len(peaks))
    return (
        Bounds(growth * float(low.min()), growth * float(high.max())),
        growth,
        1 / (1 + len(peaks) ** 0.5),
    )


def _scan(error: Callable[[Bounds], Error], extremes: Bounds, typical: float) -> list[Bounds]:
    """Ever narrower ranges, until both errors have clearly passed their least."""
    top = max(-extremes.low, extremes.high)
    if top == 0:
        return [extremes]
    bottom = min(top / 4, typical)
    steps = min(_COARSE_STEPS, math.ceil(math.log2(top / bottom)))
    scanned: list[Bounds] = []
    least = np.full(2, math.inf)
    for size in np.geomspace(top, bottom, steps + 1).tolist():
        scanned.append(extremes.within(Bounds(-size, size)))
        least = np.minimum(least, error(scanned[-1]))
        if (np.array(error(scanned[-1])) > 3 * least).all():
            break
    return scanned


def _polish(
    cost: Callable[[Bounds], float], best: Bounds, extremes: Bounds, *, tied: bool
) -> Bounds:
    for factor in _FINE_FACTORS:
        for low, high in [(1, 1)] if tied else [(0, 1), (1, 0)]:
            for step in (1 / factor, factor):
                start = best
                while True:
                    moved = extremes.within(Bounds(best.low * step**low, best.high * step**high))
                    if not cost(moved) < 0.99 * cost(best):
                        break
                    best = moved
                if best != start:
                    break
    return best


def _typical_size(readings: Sequence[Reading]) -> float:
    """A size that ordinary values have, even where most values are padding or zero."""
    reading = readings[0]
    sizes = np.abs(reading.batches[0].operands[reading.places[0]].ravel()[::7], dtype=np.float64)
    sizes = sizes[(sizes > 0) & (sizes < MASK_FILL)]
    return 8 * float(np.quantile(sizes, 0.05)) if sizes.size else math.inf


class _Consumer:
    """One operator as a session of its own, with its exact outputs on the sampled rows."""

    def __init__(self, runtime: Runtime, graph: Graph, reading: Reading) -> None:
        self._reading = reading
        self._session = _session(runtime, graph, reading)
        self._exact = [self._run(rows.operands) for rows in reading.batches]
        self._filled = [np.abs(y, dtype=np.float32) >= MASK_FILL for y in self._exact]
        signals = [
            self._energy(y, filled) for y, filled in zip(self._exact, self._filled, strict=True)
        ]
        weights = [
            _resized(r.weight, s.shape) for r, s in zip(reading.batches, signals, strict=True)
        ]
        weight, signal = (np.concatenate([x.ravel() for x in part]) for part in (weights, signals))
        weight = weight / max(weight.sum(), 1)
        mean = float(weight @ signal) or 1.0
        ordinary = float(np.median(signal[signal > 0])) if signal.any() else 1.0
        self._shares = np.stack([weight / mean, weight / (signal + _QUIET_TOKEN * ordinary)])

    def error(self, encoding: Encoding) -> Array:
        noise = []
        for rows, exact, filled in zip(
            self._reading.batches, self._exact, self._filled, strict=True
        ):
            operands = list(rows.operands)
            for place in self._reading.places:
                operands[place] = encoding.fake_quantize(operands[place])
            with np.errstate(all="ignore"):
                noise.append(self._energy(self._run(operands) - exact, filled).ravel())
        with np.errstate(all="ignore"):
            return np.asarray((self._shares * np.concatenate(noise)).sum(axis=1))

    def _run(self, operands: Sequence[Array]) -> Array:
        feed = {f"x{place}": np.asarray(x, order="C") for place, x in enumerate(operands)}
        return np.atleast_2d(self._session(feed)[0]).astype(np.float32, copy=False)

    def _energy(self, values: Array, filled: Array) -> Array:
        """For each token, with the channel axis kept."""
        axis = self._reading.axis if self._reading.axis < values.ndim else -1
        tokens = np.moveaxis(np.where(filled, 0, values) if filled.any() else values, axis, -1)
        with np.errstate(all="ignore"):
            return np.expand_dims(inner(tokens, tokens), axis)


def _resized(weight: Array, shape: tuple[int, ...]) -> Array:
    """The weights of input rows spread over an output, in which a stride may leave fewer rows."""
    for axis in range(-weight.ndim, 0):
        weight = weight.take(np.arange(shape[axis]) * weight.shape[axis] // shape[axis], axis)
    return np.broadcast_to(weight, shape)


def _session(runtime: Runtime, graph: Graph, reading: Reading) -> Session:
    operands = reading.batches[0].operands
    names = iter(f"x{place}" for place in range(len(operands)))
    layer = reading.layer
    node = helper.make_node(
        layer.op_type, [n and next(names) for n in layer.input], ["y"], domain=layer.domain
    )
    node.attribute.extend(layer.attribute)
    inputs = [
        helper.make_tensor_value_info(f"x{place}", helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for place, x in enumerate(operands)
    ]
    body = helper.make_graph([node], "consumer", inputs, [ValueInfoProto(name="y")])
    model = ModelProto(
        ir_version=graph.proto.ir_version, opset_import=graph.proto.opset_import, graph=body
    )
    return runtime.open(model, graph.storage)
