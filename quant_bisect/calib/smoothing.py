"""Choose a shift and a gain for each channel, and a range, by the error they leave in the layers.

Errors in different channels are taken to be independent, so that a layer's output error is

    sum over c of |W_c|² noise(x_c)  +  sum over o of step_o² / 12 · sum over c of variance(x_c).

A gain moves error from the first term to the second (SmoothQuant, arXiv 2211.10438). Gains and
ranges that fit the samples tightly clip the next sample, so clipping is cross-validated: each
group of samples is clipped by the gains and the range that the other groups would have set.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quant_bisect.calib.statistics import Channels
from quant_bisect.graph.encoding import CODE_LIMITS, Bounds
from quant_bisect.graph.layers import Layer
from quant_bisect.metrics import Array
from quant_bisect.metrics.sampling import stratified
from quant_bisect.targets.placement import WEIGHTED, Form

CLIPPING_WEIGHT = 8
"""At 8 bits, a rare large value matters more than the same squared error spread over many."""
_PER_OCTAVE = 5
REACHES = 2 ** (np.arange(-15, 11) / _PER_OCTAVE)
"""The ends of the ranges to try, as multiples of the extremes that were seen."""
_AT_EXTREMES = 15
_COLUMNS = 64
_FEW_TOKENS = 24


class Strength(NamedTuple):
    """gain = (range + floor x a large channel's range) ^ power, about the middle if `centred`."""

    power: float = 0.0
    floor: float = 0.0
    centred: bool = False


NONE = Strength()
_CURVES = [(0.35, 0.05), (0.6, 0.05), (0.85, 0.05), (0.6, 0.5), (1.0, 0.3), (1.0, 1.2)]
_EQUAL = (1.0, 1e-6)
"""For channels in unlike units. It would ruin a weight with one scale that it is folded into."""
FEW_ROWS, CLEAR_GAIN = 256, 0.25
"""With so few values in a channel, a smoothing must leave at most this share of the error."""


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The quantizer sees (x - shift) / gain. With a first axis, these are several smoothings."""

    gain: Array
    shift: Array

    @classmethod
    def identity(cls, channels: int) -> Smoothing:
        return cls(np.ones(channels, np.float32), np.zeros(channels, np.float32))

    @property
    def first(self) -> Smoothing:
        return Smoothing(self.gain[0], self.shift[0])

    def applied(self, values: Array) -> Array:
        return np.asarray((values - self.shift) / self.gain)

    def factors(self, shape: tuple[int, ...]) -> tuple[Array | None, Array | None]:
        """The same as x * a + b, without the parts that do nothing."""
        a, b = ((x / self.gain).astype(np.float32).reshape(shape) for x in (1, -self.shift))
        return a if (a != 1).any() else None, b if b.any() else None


@dataclass(frozen=True)
class Fit:
    """Errors are relative to the layers' outputs, and summed over them."""

    bounds: Bounds
    error: float
    extremes: Bounds
    error_at_extremes: float


class Reader:
    """A layer as its input's quantizer sees it. A few output channels stand for all, and those
    with the largest weights, whose steps are the coarsest, are among them."""

    def __init__(self, layer: Layer, seen: Channels) -> None:
        matrices = layer.matrices()
        squares = layer.per_channel(np.einsum("gko,gko->gk", matrices, matrices))
        self.layer, self.seen = layer, seen
        self._energy = float(squares @ seen.variance) or 1.0
        self.importance = squares / self._energy
        largest = np.maximum(matrices.max(axis=(0, 1)), -matrices.min(axis=(0, 1)))
        columns, self._counts = stratified(largest, 1, _COLUMNS, np.random.default_rng(0))
        self._sizes = np.abs(matrices[..., columns])

    def weight_error(self, smoothing: Smoothing, form: Form, *, corrected: bool = True) -> float:
        """Of rounding to the nearest. If the bias is `corrected`, the input's mean does no harm."""
        layer, seen = self.layer, self.seen
        peaks = (self._sizes * layer.per_row(smoothing.gain)[..., None]).max(axis=1)
        peaks = peaks if layer.node.op in form.per_channel else peaks.max(keepdims=True)
        power = seen.variance / smoothing.gain**2
        power += 0 if corrected else smoothing.applied(seen.mean) ** 2
        noise = (np.square(peaks / form.largest_code) * self._counts).sum(axis=1) / 12
        return float((noise * layer.per_row(power).sum(axis=1)).sum() / self._energy)


class Member:
    """A tensor to be quantized, with the layers that read it."""

    def __init__(self, seen: Channels, readers: Sequence[Reader] = ()) -> None:
        self.seen, self.readers = seen, readers
        alone = np.full(seen.total.shape, 1 / (seen.variance.sum() or 1.0))
        self._importance = np.sum([r.importance for r in readers], axis=0) if readers else alone
        self.low, self.high = _without_each(seen.low, np.fmin), _without_each(seen.high, np.fmax)

    def alone(self, form: Form) -> Fit:
        return self.fit(Linked([self], form).smoothings(NONE), form)

    def fit(self, smoothings: Smoothing, form: Form, tokens: int | None = None) -> Fit:
        """The first of `smoothings` comes of all the samples, and each other of all but a fold."""
        seen, (least, most) = self.seen, CODE_LIMITS[form.activation]
        ends = np.stack([-smoothings.applied(self.low), smoothings.applied(self.high)]).max(axis=2)
        ends = np.maximum(ends, ends[::-1] if form.symmetric else 0)
        weights = self._importance * smoothings.gain**2
        some = smoothings.first.applied(seen.tokens[:: len(seen.tokens) // (tokens or 10**9) or 1])
        others = Smoothing(smoothings.gain[1:], smoothings.shift[1:])
        below, above = (
            _clipped(sign * others.applied(extreme), end[1:, None], weights[1:]) / (seen.count or 1)
            + _clipped(sign * some, end[0], weights[0]) / (len(some) or 1)
            for sign, extreme, end in zip((-1, 1), (seen.low, seen.high), ends, strict=True)
        )
        low, high = ends[0, 0] * REACHES, ends[1, 0] * REACHES
        noise = (np.add.outer(low, high) / (most - least)) ** 2 / 12
        rounded = np.minimum(some**2 / (noise[_AT_EXTREMES, _AT_EXTREMES] or 1), 1)
        errors = noise * (weights[0] @ rounded.sum(axis=0) / (len(some) or 1))
        errors += CLIPPING_WEIGHT * np.add.outer(below, above)

        # A few values say little of the next ones, and one channel too little of the tails.
        few = len(seen.low) < 2 or seen.count < FEW_ROWS
        allowed = (1.1 if few else 0.99 if some.shape[1] < 2 else 0) < REACHES
        valid = np.diag(allowed) if form.symmetric else np.outer(allowed, allowed)
        best = np.unravel_index(np.where(valid, errors, np.inf).argmin(), errors.shape)
        return Fit(
            Bounds(-float(low[best[0]]), float(high[best[1]])),
            float(errors[best]),
            Bounds(-float(ends[0, 0]), float(ends[1, 0])),
            float(errors[_AT_EXTREMES, _AT_EXTREMES]),
        )


@dataclass(frozen=True)
class Linked:
    """Tensors that must share one smoothing."""

    members: Sequence[Member]
    form: Form

    def smoothings(self, strength: Strength) -> Smoothing:
        """From all the samples, then from all but each fold."""
        first = self.members[0]
        shift = (first.low + first.high) / 2 * strength.centred
        sizes = [np.maximum(m.high - shift, shift - m.low) for m in self.members]
        sizes = [size / (np.quantile(size[0], 0.9) or size[0].max() or 1.0) for size in sizes]
        size = np.sqrt(np.square(sizes).mean(axis=0))
        gain = (np.where(size > 0, size, 1) + strength.floor) ** strength.power
        return Smoothing(gain.astype(np.float32), shift)

    def best(self, weight_share: float, needed: float, *, shift: bool) -> Strength:
        """A gain, and then a shift, must each leave less than the `needed` share of the error.
        `weight_share` is the part of the weights' error that their rounding will leave."""

        def error(strength: Strength) -> float:
            every = self.smoothings(strength)
            return sum(
                member.fit(every, self.form, _FEW_TOKENS).error
                + weight_share * sum(r.weight_error(every.first, self.form) for r in member.readers)
                for member in self.members
            )

        best, least = NONE, error(NONE)
        needed = CLEAR_GAIN if self.members[0].seen.count < FEW_ROWS else needed
        usual = [*_CURVES, _EQUAL] if self.form.per_channel == WEIGHTED else _CURVES
        for centred in (False, True)[: 1 + shift]:
            curves = [(0.0, 0.0), *usual] if centred else usual
            found, strength = min((error(s := Strength(*curve, centred)), s) for curve in curves)
            if found < needed * least:
                best, least = strength, found
        return best

    def with_noise(self, smoothing: Smoothing, rng: np.random.Generator) -> Smoothing:
        """NoisyQuant (arXiv 2211.16056): a fixed, uniform offset on each channel, which the next
        bias takes out again. Its size is the one that leaves the least error, and may be zero."""
        tokens = smoothing.applied(self.members[0].seen.tokens)
        grid = self.form.grid(Bounds(float(tokens.min(initial=0)), float(tokens.max(initial=0))))
        noise = grid.step * (2 * rng.random(smoothing.gain.size, np.float32) - 1)

        def error(size: float) -> float:
            noisy = tokens + size * noise
            return float(np.square(grid.fake_quantize(noisy) - noisy).sum())

        size = min(np.linspace(0, 1, 11).tolist(), key=error)
        return Smoothing(smoothing.gain, smoothing.shift - size * noise * smoothing.gain)


def _without_each(extremes: Array, pick: np.ufunc) -> Array:
    """The extremes of all the folds, then of all but each. A lone fold has only itself."""
    others = [np.delete(extremes, fold, 0) for fold in range(len(extremes))]
    found = np.stack([pick.reduce(x if len(x) else extremes) for x in (extremes, *others)])
    return np.where(np.isfinite(found), found, 0)


def _clipped(values: Array, end: Array, weights: Array) -> Array:
    """For each reach, the weighted squares of what the values exceed `end` times that reach by."""
    end = np.maximum(end, 1e-3 * np.abs(values).max(initial=1e-20))
    ratios = values / end
    beyond = ratios > REACHES[0]
    ratios, weights = ratios[beyond], np.broadcast_to(weights * end**2, beyond.shape)[beyond]
    bins = (_PER_OCTAVE * np.log2(ratios / REACHES[0])).astype(np.intp).clip(0, len(REACHES) - 1)
    count, total, squares = (
        np.bincount(bins, moment, len(REACHES))[::-1].cumsum()[::-1]
        for moment in accumulate([weights, ratios, ratios], np.multiply)
    )
    return np.asarray(np.maximum(squares - 2 * REACHES * total + REACHES**2 * count, 0))
