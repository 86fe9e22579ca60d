"""A weighted sample of a tensor's tokens, and what can be read from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.sampling import extremeness, stratified

_FEWEST_ROWS = 8


@dataclass(frozen=True)
class Histogram:
    """The share of values in each of some equal bins."""

    low: float
    high: float
    shares: tuple[float, ...]


@dataclass(frozen=True)
class Spread:
    """Rows of a tensor, end to end. Rows may differ in length, as samples do."""

    values: Array
    lengths: Array
    weights: Array
    """How many tokens each row stands for."""
    tokens: Array
    """Each row's index in its sample, over all axes but the channels."""

    @classmethod
    def draw(cls, tensor: Array, axis: int, size: int, rng: np.random.Generator) -> Spread:
        """About `size` values, among them the tensor's extremes."""
        tensor = np.atleast_2d(tensor)
        if axis < tensor.ndim and tensor.shape[axis] > 1:
            tensor = np.moveaxis(tensor, axis, -1)
        rows = tensor.reshape(-1, tensor.shape[-1])
        count = max(_FEWEST_ROWS, size // rows.shape[1])
        picks, weights = stratified(extremeness(rows, 0), 1, count, rng)
        lengths = np.full(len(picks), rows.shape[1])
        return cls(rows[picks].ravel().astype(np.float32), lengths, weights, picks)

    @classmethod
    def joined(cls, parts: Sequence[Spread]) -> Spread:
        fields = ((part.values, part.lengths, part.weights, part.tokens) for part in parts)
        return cls(*map(np.concatenate, zip(*fields, strict=True)))

    @cached_property
    def extremes(self) -> tuple[float, float]:
        return float(self.values.min()), float(self.values.max())

    @property
    def peak(self) -> float:
        return max(map(abs, self.extremes))

    @cached_property
    def ordinary(self) -> tuple[float, float]:
        """Where the bulk lies: twice the span of the middle 80% of the values that are not zero."""
        places = np.flatnonzero(self.values)
        places = places[:: len(places) // 4096 | 1]
        if not places.size:
            return 0.0, 0.0
        weights = self._each()[places]
        low, high = np.quantile(
            self.values[places], [0.1, 0.9], weights=weights, method="inverted_cdf"
        )
        margin = (float(high) - float(low)) / 2
        least, most = self.extremes
        least = 0.0 if 0 < least < margin else least
        return max(float(low) - margin, least), min(float(high) + margin, most)

    def row_sums(self, values: Array) -> Array:
        return np.add.reduceat(values, np.cumsum(self.lengths) - self.lengths, dtype=np.float64)

    def mean(self, per_row: Array) -> float:
        return float(np.average(per_row, weights=self.weights))

    def share(self, where: Array) -> float:
        return self.mean(self.row_sums(where)) / self.mean(self.lengths)

    def error(self, changed: Array) -> float:
        """The relative squared error: by token or as a whole, whichever is larger."""
        signal = self.row_sums(np.square(self.values, dtype=np.float64))
        noise = self.row_sums(np.square(changed - self.values, dtype=np.float64))
        if not signal.any():
            return float(noise.any())
        by_token = np.minimum(noise[signal > 0] / signal[signal > 0], 1)
        whole = min(self.mean(noise) / self.mean(signal), 1)
        return max(whole, float(np.average(by_token, weights=self.weights[signal > 0])))

    def places(self, where: Array) -> tuple[Array, Array]:
        """The channel and the row of each marked value, the largest first."""
        marked = np.flatnonzero(where)
        marked = marked[np.argsort(-np.abs(self.values[marked]), kind="stable")]
        ends = np.cumsum(self.lengths)
        rows = np.searchsorted(ends, marked, side="right")
        return marked - (ends - self.lengths)[rows], rows

    def histogram(self, low: float, high: float, bins: int) -> Histogram:
        weights, high = self._each(), max(high, low + 1e-6 * max(abs(low), 1e-20))
        counts = np.histogram(self.values.astype(float), bins, (low, high), weights=weights)[0]
        return Histogram(low, high, tuple((counts / weights.sum()).tolist()))

    def _each(self) -> Array:
        return self.weights.repeat(self.lengths)
