"""A layer's weight as codes, and the change of bias that makes up for their mean error."""

from collections.abc import Sequence

import numpy as np

from quant_bisect.calib import rounding
from quant_bisect.calib.design import Weight
from quant_bisect.calib.smoothing import Reader, Smoothing
from quant_bisect.metrics import Array
from quant_bisect.targets.placement import Form

_BIAS_STEPS = 2**30
"""What an int32 bias may hold. A float one too, since onnxruntime may make it int32."""


def fit_weight(
    reader: Reader,
    smoothings: tuple[Smoothing, Smoothing | None],
    form: Form,
    input_step: float,
    rows: Sequence[Array],
    *,
    compensate: bool,
) -> tuple[Weight, float]:
    """`smoothings` are the input's and the output's. To `compensate` is to make rounding errors
    cancel on the `rows`, and the share of the error that this leaves is returned too."""
    layer, (before, after) = reader.layer, smoothings
    gain = layer.per_row(before.gain.astype(np.float32))
    values = np.multiply(layer.matrices(), gain[..., None], order="C")
    step = np.maximum(values.max(axis=1), -values.min(axis=1)).ravel() / form.largest_code
    moved = (layer.per_row(before.shift)[:, None] @ layer.matrices()).ravel()
    bias = layer.bias_values + moved - (after.shift if after else 0)
    step = np.maximum(step, np.abs(bias) / input_step / _BIAS_STEPS)
    if layer.node.op not in form.per_channel:
        scale = after.gain if after else np.ones(layer.fan_out)
        step = (step / scale).max() * scale
    step = np.where(step > 1e-30, step, 1.0).astype(np.float32)
    values /= step.reshape(layer.groups, 1, -1)

    mean = layer.per_row(reader.seen.mean.astype(np.float32))
    if rows and (compensate or layer.pads):
        inputs = np.concatenate(rows).astype(np.float32).reshape(-1, *gain.shape)
        mean = inputs.mean(axis=0) if layer.pads else mean  # Padding lowers it, tap by tap.
    if compensate:
        inputs -= mean
        inputs /= gain
        codes, left = rounding.compensated(values, inputs.swapaxes(0, 1), form.largest_code)
    else:
        codes, left = rounding.nearest(values, form.largest_code), 1.0
    values -= codes
    centre = ((mean - layer.per_row(before.shift)) / gain).astype(np.float32)
    correction = (centre[:, None] @ values).ravel() * step
    return Weight(np.ascontiguousarray(layer.stored(codes.astype(np.int8))), step, correction), left
