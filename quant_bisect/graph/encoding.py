"""The grid that a quantizer rounds to, at any width."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from quant_bisect.metrics import Array

_INTEGERS: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT32: (-(2**31), 2**31 - 1),
}
_LARGEST_FLOAT: dict[int, int] = {
    TensorProto.FLOAT4E2M1: 6,
    TensorProto.FLOAT8E4M3FN: 448,
    TensorProto.FLOAT8E4M3FNUZ: 240,
    TensorProto.FLOAT8E5M2: 57344,
    TensorProto.FLOAT8E5M2FNUZ: 57344,
}
CODE_LIMITS = _INTEGERS | {dtype: (-most, most) for dtype, most in _LARGEST_FLOAT.items()}


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def within(self, other: Bounds) -> Bounds:
        return Bounds(max(self.low, other.low), min(self.high, other.high))

    def union(self, other: Bounds) -> Bounds:
        return Bounds(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True, eq=False)
class Encoding:
    """value = (code - zero_point) * scale, per tensor, per axis, or per block along an axis."""

    dtype: int
    scale: Array
    zero_point: Array
    axis: int = 1
    block_size: int = 0
    dynamic: bool = False
    """Whether the grid is made on each run, from the extremes. Then the scale means nothing."""

    @classmethod
    def unit(cls, dtype: int) -> Encoding:
        """A per-tensor encoding with scale 1 and zero point 0, to be given a range."""
        return cls(dtype, np.array(1, np.float32), np.array(0, np.int64))

    @cached_property
    def _key(self) -> tuple[object, ...]:
        layout = () if self.per_tensor else (self.axis, self.block_size)
        return self.dtype, self.scale.tobytes(), self.zero_point.tobytes(), layout, self.dynamic

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def type_name(self) -> str:
        return TensorProto.DataType.Name(self.dtype).lower()

    @property
    def limits(self) -> tuple[int, int]:
        return CODE_LIMITS[self.dtype]

    @property
    def typed_zero_point(self) -> Array:
        return self.zero_point.astype(helper.tensor_dtype_to_np_dtype(self.dtype))

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    @property
    def tunable(self) -> bool:
        """Whether it has one scale, which the file holds."""
        return self.per_tensor and not self.dynamic

    @property
    def step(self) -> float:
        """The distance between codes, in the coarsest channel."""
        return float(np.abs(self.scale).max())

    @property
    def middle(self) -> int:
        return (sum(self.limits) + 1) // 2

    @property
    def symmetric(self) -> bool:
        return bool((self.zero_point == self.middle).all())

    @property
    def valid(self) -> bool:
        """A block's scale may be negative, to give its largest weight the one extra code."""
        sizes = np.abs(self.scale) if self.block_size else self.scale
        return bool((np.isfinite(sizes) & (sizes > 0)).all())

    @property
    def bounds(self) -> Bounds:
        """The lowest and highest value that any channel can hold."""
        with np.errstate(invalid="ignore"):
            low, high = ((code - self.zero_point) * self.scale for code in self.limits)
        if self.block_size:
            low, high = np.minimum(low, high), np.maximum(low, high)
        return Bounds(float(low.min()), float(high.max()))

    def enforces(self, clip: Bounds) -> bool:
        """Whether saturation alone keeps values inside `clip`, to half a step."""
        if self.dynamic:
            return clip == Bounds()
        if not self.valid:
            return clip.low < 0 or bool((self.zero_point == self.limits[0]).all())
        slack = 0.501 * self.step
        return self.bounds.low >= clip.low - slack and self.bounds.high <= clip.high + slack

    def with_scale(self, scale: Array | float) -> Encoding:
        """Kept positive and finite in the scale's own type."""
        kind = np.finfo(np.float16 if self.scale.dtype == np.float16 else np.float32)
        held = np.clip(np.asarray(scale, np.float64), float(kind.tiny), float(kind.max))
        shape = self.scale.shape if held.size == self.scale.size else held.shape
        zero_point = np.resize(self.zero_point, shape)
        return replace(
            self, scale=np.asarray(held, self.scale.dtype).reshape(shape), zero_point=zero_point
        )

    def stretched(self, factor: float, clip: Bounds) -> Encoding:
        """With a scale that many times as large, unless it would then stop enforcing `clip`."""
        new = self.with_scale(self.scale.astype(float) * factor)
        return new if new.enforces(clip) or not self.enforces(clip) else self

    def covering(self, low: Array | float, high: Array | float, *, symmetric: bool) -> Encoding:
        """The finest grid of this type that holds zero and everything from `low` to `high`."""
        least, most = self.limits
        below, above = -np.minimum(low, 0.0, dtype=float), np.maximum(high, 0.0, dtype=float)
        if symmetric:
            scale = np.maximum(below, above) / (most - self.middle)
        else:
            scale = (below + above) / (most - least)
        scale = np.where(scale > 0, scale, 1.0)
        zero = np.full(scale.shape, self.middle) if symmetric else least + np.rint(below / scale)
        scaled = self.with_scale(scale)
        return replace(scaled, zero_point=np.asarray(zero, np.int64).reshape(scaled.scale.shape))

    def on(self, low: float, high: float) -> Encoding:
        """The grid that values with these extremes are rounded to."""
        static = replace(self, dynamic=False)
        return static.covering(low, high, symmetric=False) if self.dynamic else self

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Scale and zero point, shaped to broadcast against a tensor."""

        def fit(values: Array) -> Array:
            if self.per_tensor:
                return values.reshape(())
            if self.block_size:
                return values.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
            return values.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

        work = np.float64 if self.dtype == TensorProto.INT32 else np.float32
        return fit(self.scale.astype(work)), fit(self.zero_point.astype(work))

    def quantize(self, values: Array) -> Array:
        scale, zero = self.spread(values.shape)
        codes = self._steps(values, scale, zero) + zero
        return np.asarray(codes).astype(helper.tensor_dtype_to_np_dtype(self.dtype))

    def dequantize(self, codes: Array) -> Array:
        scale, zero = self.spread(codes.shape)
        with np.errstate(all="ignore"):
            return np.asarray((codes.astype(scale.dtype) - zero) * scale, self.scale.dtype)

    def fake_quantize(self, values: Array) -> Array:
        """The values as they come out of a Q and a DQ."""
        scale, zero = self.spread(values.shape)
        steps = self._steps(values, scale, zero)
        with np.errstate(all="ignore"):
            steps *= scale
        return steps.astype(values.dtype, copy=False)

    def _steps(self, values: Array, scale: Array, zero: Array) -> Array:
        """Codes less the zero point, in a new array."""
        with np.errstate(all="ignore"):
            steps = np.asarray(values / scale)
        np.clip(steps, self.limits[0] - zero, self.limits[1] - zero, out=steps)
        if self.dtype in _INTEGERS:
            return np.rint(steps, out=steps)
        return steps.astype(helper.tensor_dtype_to_np_dtype(self.dtype)).astype(steps.dtype)


DYNAMIC = Encoding(TensorProto.UINT8, np.array(1, np.float32), np.array(128), dynamic=True)
