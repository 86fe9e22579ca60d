"""Compare two tensors token by token. A token is one vector along the channel axis."""

from dataclasses import dataclass

import numpy as np

from quant_bisect.metrics import Array

MASK_FILL = np.float32(1e30)
"""Values beyond this size stand for minus infinity. They are not signal. Typed, since FP16 would
make infinity of a plain number."""
FILL_IN_SCORES = -500
"""An attention score below this has been masked."""


@dataclass(frozen=True)
class Tokens:
    """Inner products for each token. `counted` is False at padding."""

    signal: Array
    energy: Array
    noise: Array
    dot: Array
    counted: Array

    @property
    def cosine(self) -> Array:
        """1 where both vectors are zero; 0 where only one is, or where the twin is not finite."""
        with np.errstate(all="ignore"):
            cosine = self.dot / np.sqrt(self.signal * self.energy)
        return np.where(self.noise == 0, 1.0, np.where(np.isfinite(cosine), cosine, 0).clip(-1, 1))

    def distance(self, floor: float = 0.0) -> float:
        """The mean of |a - b|² / (|a|² + |b|²), which is 1 - cosine when the norms agree and
        otherwise more. No denominator is taken to be under `floor`."""
        with np.errstate(all="ignore"):
            distance = self.noise / np.maximum(self.signal + self.energy, floor)
        distance = np.where(self.noise == 0, 0.0, np.where(np.isfinite(distance), distance, 2.0))
        return float(distance[self.counted].mean()) if self.counted.any() else 0.0

    def pooled(self) -> "Tokens":
        """All the counted tokens as one."""
        parts = (self.signal, self.energy, self.noise, self.dot)
        signal, energy, noise, dot = (part[self.counted].sum(keepdims=True) for part in parts)
        return Tokens(signal, energy, noise, dot, np.ones(1, dtype=bool))


def inner(a: Array, b: Array) -> Array:
    """Inner products along the last axis, as float64."""
    return np.asarray(np.einsum("...c,...c->...", a, b), dtype=np.float64)


def as_tokens(tensor: Array, axis: int) -> Array:
    """A view with the channels last. With a single channel, all its positions form one token."""
    tensor = np.atleast_2d(tensor).astype(np.promote_types(tensor.dtype, np.float32), copy=False)
    axis = axis if axis < tensor.ndim else -1
    if tensor.shape[axis] == 1:
        return tensor.reshape(len(tensor), -1)
    return np.moveaxis(tensor, axis, -1)


def unpadded(keys: Array | None, shape: tuple[int, ...]) -> Array:
    """Which tokens of this shape count, given the attended keys as [batch x heads, length]."""
    everything = np.ones(shape, dtype=bool)
    if keys is None or keys.all():
        return everything
    groups, length = keys.shape
    if len(shape) == 1 and shape[0] % length == 0:
        shape = (shape[0] // length, length)
    if len(shape) < 2 or length not in shape:
        return everything
    position = max(axis for axis, size in enumerate(shape) if size == length)
    batch = 0 if position else 1
    if groups % shape[batch]:
        return everything
    rows = keys.reshape(shape[batch], -1, length).any(axis=1)
    others = tuple(axis for axis in range(len(shape)) if axis not in (batch, position))
    spread = np.expand_dims(rows if position else rows.T, others)
    return np.broadcast_to(spread, shape).reshape(everything.shape)


def attended_keys(scores: Array) -> Array:
    """From masked attention scores, the keys that some query may see: [batch x heads, length]."""
    return np.asarray(scores.max(axis=-2) > FILL_IN_SCORES).reshape(-1, scores.shape[-1])


def compare(
    reference: Array,
    actual: Array,
    axis: int = -1,
    keys: Array | None = None,
    *,
    per_channel: bool = False,
) -> Tokens:
    """Products for each token or, turned round, for each channel over all positions of a sample."""
    a, b = as_tokens(reference, axis), as_tokens(actual, axis)
    counted = unpadded(keys, a.shape[:-1])
    if per_channel:
        a, b = a[counted].T, b[counted].T
        counted = np.ones(len(a), dtype=bool)
    with np.errstate(all="ignore"):
        signal, energy = inner(a, a), inner(b, b)
        if not np.isfinite(signal.sum() + energy.sum()):
            filled = np.abs(a.astype(np.float64)) > MASK_FILL
            a, b = (np.where(filled, 0, x).astype(np.float64) for x in (a, b))
            signal, energy = inner(a, a), inner(b, b)
        error = a - b
        return Tokens(signal, energy, inner(error, error), inner(a, b), counted)
