"""Find values that share a tensor with far larger ones, like a detector's scores and boxes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quant_bisect.metrics import Array

UNLIKE = 16
"""The least ratio between the two ranges."""
_MOST_EDGES = 3
_FEWEST_VALUES = 4


@dataclass(frozen=True)
class Slice:
    axis: int
    indices: tuple[int, ...]

    def of(self, tensor: Array) -> Array:
        return tensor.take(self.indices, self.axis)


def small_slice(tensor: Array) -> Slice | None:
    """The runs of indices, along some axis, whose peaks all lie far below those of the others.

    Most of the large part must be large, or it is a peak on a quiet ground and not a kind of value.
    """
    sizes = np.abs(tensor)
    for axis in range(1, tensor.ndim):
        if tensor.shape[axis] < 2 or tensor.size < _FEWEST_VALUES * tensor.shape[axis]:
            continue
        peaks = sizes.max(axis=tuple(a for a in range(tensor.ndim) if a != axis))
        ranked = np.sort(peaks)
        gaps = np.flatnonzero((ranked[1:] / UNLIKE >= ranked[:-1]) & (ranked[:-1] > 0))
        if not gaps.size:
            continue
        ceiling = ranked[gaps[-1]]
        small = peaks <= ceiling
        dense = np.median(sizes.compress(~small, axis)) > 2 * ceiling
        if dense and np.count_nonzero(np.diff(small)) <= _MOST_EDGES:
            return Slice(axis, tuple(np.flatnonzero(small).tolist()))
    return None


def small_slices(reference: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """The small values of both tensors, then the small values among those, and so on."""
    while part := small_slice(reference):
        reference, actual = part.of(reference), part.of(actual)
        yield reference, actual
