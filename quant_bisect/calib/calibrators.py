"""The usual ways to choose a range from a tensor's distribution. Pure array maths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from quant_bisect.calib.statistics import Channels
from quant_bisect.errors import InputError, one_of
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.metrics import Array
from quant_bisect.metrics.histogram import Counts

ENTROPY_BINS, FIRST_ENTROPY_BIN = 2048, 128
_MSE_FACTORS = 2 ** -np.arange(0, 10, 1 / 12)

Grid = Callable[[Bounds], Encoding]


class Method(StrEnum):
    MAX = "max"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    MSE = "mse"
    ESC = "esc"


@dataclass(frozen=True)
class Calibrator:
    method: Method
    percentile: float = 99.99

    @classmethod
    def of(cls, method: Method | str, percentile: float) -> Calibrator:
        if not 50 <= percentile <= 100:
            raise InputError(f"--percentile is {percentile}. Give it from 50 to 100, as in 99.99.")
        return cls(one_of(Method, method, "calibrator"), percentile)

    def bounds(self, seen: Channels, grid: Grid) -> Bounds:
        """ESC starts from the extremes, and goes on with the model in hand."""
        extremes, counts = seen.extremes, seen.counts
        top = max(-extremes.low, extremes.high)
        if counts is None or not top or self.method in (Method.MAX, Method.ESC):
            return extremes
        if self.method is Method.MSE:
            return least_squares(counts, extremes, grid)
        sizes, below = counts.sizes()
        if self.method is Method.PERCENTILE:
            size = float(np.interp(below[-1] * self.percentile / 100, below, sizes))
        else:
            bins = np.diff(np.interp(np.linspace(0, top, ENTROPY_BINS + 1), sizes, below))
            bins[-1] += below[-1] - bins.sum()
            size = top * least_divergence(bins, round(top / grid(extremes).step)) / ENTROPY_BINS
        return extremes.within(Bounds(-size, size)) if size > 1e-30 else extremes


def least_squares(counts: Counts, extremes: Bounds, grid: Grid) -> Bounds:
    """The range that leaves the least squared error. Both ends move together, then each alone."""
    values = counts.middles.clip(*extremes)

    def error(bounds: Bounds) -> float:
        return float(np.square(grid(bounds).fake_quantize(values) - values) @ counts.counts)

    sizes = (max(-extremes.low, extremes.high) * _MSE_FACTORS).tolist()
    best = min((extremes.within(Bounds(-size, size)) for size in sizes), key=error)
    if not grid(extremes).symmetric or extremes.low != -extremes.high:
        lows, highs = ((end * _MSE_FACTORS[:60:2]).tolist() for end in extremes)
        best = min([best, *(Bounds(low, best.high) for low in lows)], key=error)
        best = min([best, *(Bounds(best.low, high) for high in highs)], key=error)
    return best


def least_divergence(bins: Array, levels: int) -> int:
    """How many bins of |x| to keep, so that KL(clipped || quantized) is least: TensorRT's method.

    The first bin is taken to be like the second, or the zeros after a Relu would decide.
    """
    if levels >= len(bins):
        return len(bins)
    bins = np.concatenate([bins[1:2], bins[1:]])

    def divergence(kept: int) -> float:
        clipped, level = bins[:kept].copy(), np.arange(kept) * levels // kept
        clipped[-1] += bins[kept:].sum()
        used = bins[:kept] > 0
        shares = np.bincount(level, bins[:kept]) / np.maximum(np.bincount(level, used), 1)
        p, q = clipped[clipped > 0], (shares[level] * used)[clipped > 0]
        if not (q.all() and q.size):
            return np.inf
        return float(p @ np.log(p / q * (q.sum() / p.sum())) / p.sum())

    return min(range(len(bins), max(levels, FIRST_ENTROPY_BIN) - 1, -4), key=divergence)
