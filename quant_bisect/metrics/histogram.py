"""Count values in bins that need no range, so that one pass is enough and batches do not matter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quant_bisect.metrics import Array

_DROPPED_BITS = 16
_CHUNK = 2**18


@dataclass(frozen=True)
class Counts:
    """A bin is the values that share the top half of a float32, and is under 0.8% wide."""

    bins: Array
    counts: Array

    @classmethod
    def of(cls, values: Array) -> Counts:
        bits = np.ascontiguousarray(values, np.float32).ravel().view(np.uint32)
        counts = np.zeros(2 ** (32 - _DROPPED_BITS), np.int64)
        for start in range(0, bits.size, _CHUNK):
            counts += np.bincount(bits[start : start + _CHUNK] >> _DROPPED_BITS, None, counts.size)
        bins = np.flatnonzero(counts)
        return cls(bins.astype(np.uint32), counts[bins])

    def __add__(self, other: Counts) -> Counts:
        bins, places = np.unique(np.concatenate([self.bins, other.bins]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts]), len(bins))
        return Counts(bins, counts.astype(np.int64))

    @property
    def middles(self) -> Array:
        return _value(self.bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1)

    def sizes(self) -> tuple[Array, Array]:
        """The distribution of |x| as a curve: rising sizes, and how many values lie below each."""
        bins, places = np.unique(self.bins & 2 ** (31 - _DROPPED_BITS) - 1, return_inverse=True)
        counts = np.bincount(places, self.counts, len(bins))
        edges = _value(np.stack([bins, bins + 1], axis=1).ravel() << _DROPPED_BITS)
        return edges, np.stack([counts.cumsum() - counts, counts.cumsum()], axis=1).ravel()


def _value(bits: Array) -> Array:
    return bits.astype(np.uint32).view(np.float32).astype(np.float64)
