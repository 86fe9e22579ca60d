"""Find values that share a tensor with far larger ones, like a detector's scores and boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import MASK_FILL, Tokens, compare

UNLIKE, UNLIKE_AGAIN = 16, 4
"""The least ratio between two ranges: at first, and then among the small values."""
_FEWEST_VALUES = 4
_MOST_EDGES, _SCORE = 3, 0.05
"""Scattered indices with peaks under a modest score are dead channels, and no kind of value."""


@dataclass(frozen=True)
class Slice:
    axis: int
    length: int
    indices: tuple[int, ...]
    energy: float
    """Its mean energy in a sample."""

    def fits(self, tensor: Array) -> bool:
        return tensor.ndim >= -self.axis and tensor.shape[self.axis] == self.length

    def compare(self, reference: Array, actual: Array) -> Tokens:
        a, b = (tensor.take(self.indices, self.axis) for tensor in (reference, actual))
        return compare(a, b).pooled()

    def distance(self, compared: Tokens) -> float:
        """A sample that has next to nothing in the slice has next to nothing to lose."""
        return compared.distance(self.energy / 2)


def small_slices(samples: Sequence[Array]) -> tuple[Slice, ...]:
    """Along some axis, the indices whose peaks all lie far below the others' in every sample;
    then those among them that are smaller still."""
    for axis in range(-1, -1 - min((sample.ndim for sample in samples), default=0), -1):
        lengths = {sample.shape[axis] for sample in samples}
        if len(lengths) > 1 or (length := lengths.pop()) < 2:
            continue
        rows = [np.moveaxis(sample, axis, 0).reshape(length, -1) for sample in samples]
        sizes = np.abs(np.concatenate(rows, axis=1), dtype=np.float32)
        if sizes.shape[1] >= _FEWEST_VALUES and (found := list(_ever_smaller(sizes))):
            energies = (float(np.square(sizes[i], dtype=float).sum()) / len(samples) for i in found)
            pairs = zip(found, energies, strict=True)
            return tuple(Slice(axis, length, tuple(i.tolist()), energy) for i, energy in pairs)
    return ()


def _ever_smaller(sizes: Array) -> Iterator[Array]:
    """Most of the large part must be large, or it is a peak on a quiet ground."""
    peaks = sizes.max(axis=1)
    remaining, ratio = peaks < MASK_FILL, UNLIKE
    while True:
        ranked = np.sort(peaks[remaining])
        gaps = np.flatnonzero((ranked[1:] / ratio >= ranked[:-1]) & (ranked[:-1] > 0))
        if not gaps.size:
            return
        ceiling = ranked[gaps[-1]]
        small = peaks <= ceiling
        scattered = ratio != UNLIKE or np.count_nonzero(np.diff(small)) > _MOST_EDGES
        if (scattered and ceiling < _SCORE) or np.median(sizes[remaining & ~small]) <= 2 * ceiling:
            return
        yield np.flatnonzero(small)
        remaining, ratio = small, UNLIKE_AGAIN
