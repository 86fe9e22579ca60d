"""Similarity summed over a stream of samples, in constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import Tokens

WORST_KEPT = 5
STRIP_BINS = 250


@dataclass(frozen=True, order=True)
class WorstToken:
    cosine: float
    sample: int
    position: tuple[int, ...]
    """The token's index in the tensor, without the channel axis."""


@dataclass(frozen=True)
class Strip:
    """A sample's tokens in a few hundred bins, each with its lowest cosine and its largest norm."""

    tokens: int
    cosines: tuple[float, ...]
    norms: tuple[float, ...]

    @classmethod
    def of(cls, cosines: Array, signal: Array) -> Strip:
        starts = np.unique(np.arange(STRIP_BINS) * len(cosines) // STRIP_BINS)
        lowest, largest = np.minimum.reduceat(cosines, starts), np.maximum.reduceat(signal, starts)
        return cls(len(cosines), tuple(lowest.round(3).tolist()), tuple(np.sqrt(largest).tolist()))


@dataclass(frozen=True)
class Similarity:
    """Sums over the tokens seen so far. Add two to pool their tokens."""

    tokens: int = 0
    cosine_sum: float = 0.0
    signal: float = 0.0
    energy: float = 0.0
    noise: float = 0.0
    dot: float = 0.0
    decisions: int = 0
    flips: int = 0
    worst: tuple[WorstToken, ...] = ()
    strip: Strip | None = None
    centred: Similarity | None = None
    """Of logits, after each row's mean is taken off."""

    @classmethod
    def of(cls, tokens: Tokens, sample: int, flipped: Array | None = None) -> Similarity:
        cosine, counted = tokens.cosine, tokens.counted
        places = np.flatnonzero(counted)
        values = cosine.ravel()[places]
        kept = min(WORST_KEPT, len(values))
        lowest = places[np.argpartition(values, kept - 1)[:kept]] if kept else places
        positions = zip(*(i.tolist() for i in np.unravel_index(lowest, cosine.shape)), strict=True)
        return cls(
            tokens=len(values),
            cosine_sum=float(values.sum()),
            signal=float(tokens.signal[counted].sum()),
            energy=float(tokens.energy[counted].sum()),
            noise=float(tokens.noise[counted].sum()),
            dot=float(tokens.dot[counted].sum()),
            strip=Strip.of(values, tokens.signal[counted]) if kept and not sample else None,
            decisions=0 if flipped is None else flipped.size,
            flips=0 if flipped is None else int(flipped.sum()),
            worst=tuple(sorted(WorstToken(float(cosine[at]), sample, at) for at in positions)),
        )

    def __add__(self, other: Similarity) -> Similarity:
        return Similarity(
            self.tokens + other.tokens,
            self.cosine_sum + other.cosine_sum,
            self.signal + other.signal,
            self.energy + other.energy,
            self.noise + other.noise,
            self.dot + other.dot,
            self.decisions + other.decisions,
            self.flips + other.flips,
            tuple(sorted(self.worst + other.worst)[:WORST_KEPT]),
            self.strip or other.strip,
            self.centred + other.centred
            if self.centred and other.centred
            else self.centred or other.centred,
        )

    @property
    def cosine(self) -> float:
        """The mean over tokens."""
        return self.cosine_sum / self.tokens if self.tokens else math.nan

    @property
    def pooled_cosine(self) -> float:
        """Of all the tokens as one vector."""
        scale = math.sqrt(self.signal * self.energy)
        return 1.0 if self.noise == 0 else min(self.dot / scale, 1.0) if scale > 0 else 0.0

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def norm_ratio(self) -> float:
        """The twin's norm over the reference's."""
        if self.signal == 0:
            return 1.0 if self.energy == 0 else math.inf
        return math.sqrt(self.energy / self.signal)

    @property
    def top1(self) -> float | None:
        """The share of decisions that agree, or None if the tensor does not hold logits."""
        return 1 - self.flips / self.decisions if self.decisions else None
