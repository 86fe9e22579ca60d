"""What is kept of a model's tensors as samples stream by. Its size does not depend on them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.metrics import Array
from quant_bisect.metrics.histogram import Counts
from quant_bisect.metrics.tokens import MASK_FILL

FOLDS = 8
"""Extremes are kept for this many groups of samples, to show what an unseen group would reach."""


@dataclass(frozen=True)
class Channels:
    """A tensor, channel by channel. With no channel axis, all its values are one channel."""

    low: Array
    high: Array
    """[folds, channels]"""
    total: Array
    squares: Array
    count: int
    """Of the values in each channel."""
    tokens: Array
    """A few of them: [tokens, channels]."""
    filled: bool = False
    """Whether it held a mask's fill, which counts as zero."""
    counts: Counts | None = None

    @classmethod
    def of(
        cls,
        value: Array,
        axis: int | None,
        tokens: int,
        rng: np.random.Generator,
        *,
        fill: float | np.float32 = -MASK_FILL,
        counted: bool = False,
    ) -> Channels:
        width = 1 if axis is None else value.shape[axis]
        after = value.size if axis is None else math.prod(value.shape[axis:][1:])
        cube = value.reshape(-1 if value.size else 0, width, max(after, 1))
        low, high = cube.min((0, 2), initial=np.inf), cube.max((0, 2), initial=-np.inf)
        if not (low.min() > fill and high.max() < MASK_FILL):
            real = np.where((value > fill) & (value < MASK_FILL), value, 0)
            return replace(cls.of(real, axis, tokens, rng, counted=counted), filled=True)
        count = cube.size // width
        rows, columns = np.divmod(rng.choice(count, min(tokens, count), False), cube.shape[2])
        sums = np.einsum("acb->c", cube), np.einsum("acb,acb->c", cube, cube)
        total, squares = (x.astype(np.float64) for x in sums)
        counts = Counts.of(value) if counted else None
        return cls(
            low[None], high[None], total, squares, count, cube[rows, :, columns], False, counts
        )

    def merged(self, other: Channels, fold: int) -> Channels:
        if fold >= len(self.low):
            low, high = np.vstack([self.low, other.low]), np.vstack([self.high, other.high])
        else:
            low, high = self.low.copy(), self.high.copy()
            low[fold], high[fold] = np.fmin(low[fold], other.low), np.fmax(high[fold], other.high)
        return Channels(
            low,
            high,
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
            np.vstack([self.tokens, other.tokens]),
            self.filled or other.filled,
            self.counts + other.counts if self.counts and other.counts else None,
        )

    def error_of(self, encoding: Encoding) -> float:
        """The noise in ordinary values, as a share of their energy. Rare outliers go unseen."""
        noise = np.square(encoding.fake_quantize(self.tokens) - self.tokens, dtype=float).sum()
        return float(np.fmin(noise / (np.square(self.tokens, dtype=float).sum() or 1), 1))

    @property
    def extremes(self) -> Bounds:
        """Zero is always among them."""
        return Bounds(float(self.low.min(initial=0)), float(self.high.max(initial=0)))

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.squares / max(self.count, 1) - self.mean**2, 0))


@dataclass
class Statistics:
    channels: dict[str, Channels] = field(default_factory=dict)
    rows: dict[str, list[Array]] = field(default_factory=dict)
    """By a layer's `source`, some of the vectors that its weight multiplies, sample by sample."""
    samples: int = 0

    def add(self, other: Statistics) -> None:
        for name, seen in other.channels.items():
            known = self.channels.get(name)
            self.channels[name] = known.merged(seen, self.samples % FOLDS) if known else seen
        for key, rows in other.rows.items():
            self.rows.setdefault(key, []).extend(rows)
        self.samples += other.samples
