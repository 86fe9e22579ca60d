"""Draw a few rows that stand for a whole tensor, its rare extremes included."""

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import MASK_FILL


def extremeness(tensor: Array, axis: int) -> Array:
    """How near each row comes to either end of the tensor's range."""
    others = tuple(a for a in range(tensor.ndim) if a != axis % tensor.ndim)
    ends = [tensor.max(axis=others).astype(float), -tensor.min(axis=others).astype(float)]
    with np.errstate(all="ignore"):
        return np.asarray(np.fmax(*((end - end.min()) / np.ptp(end) for end in ends)))


def stratified(
    extremeness: Array, width: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """`count` bands of rows, and how many each stands for.

    Bands are ranked and put in strata, and one is drawn from each. The first two strata are the two
    extremes alone, and the others grow geometrically.
    """
    length, bands = len(extremeness), len(extremeness) // width
    if bands <= count:
        return np.arange(length), np.ones(length)
    ranked = np.argsort(-extremeness[: bands * width].reshape(bands, width).max(axis=1))
    spare = np.rint(np.geomspace(1, bands - count + 1, count - 1)).astype(int) - 1
    edges = np.arange(count + 1) + np.concatenate([[0, 0], spare])
    chosen = ranked[rng.integers(edges[:-1], edges[1:])]
    return (chosen[:, None] * width + np.arange(width)).ravel(), np.diff(edges).repeat(width)


def finite_extremes(values: Array) -> tuple[float, float]:
    """Without NaN, infinity and mask fills, which no grid should try to hold."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if low > -MASK_FILL and high < MASK_FILL:
        return low, high
    return finite_extremes(values[np.abs(values.astype(np.float64)) < MASK_FILL])
