"""Faults that show in the parameters alone, with no data."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault
from quant_bisect.analysis.diagnosis.screening import is_masked
from quant_bisect.errors import listing
from quant_bisect.graph.groups import bias_factors
from quant_bisect.graph.model import Quantizer, Role
from quant_bisect.graph.pair import Pair

_MASKED = "A mask's infinite fill was calibrated, so the scale is not a number that can be used"


def degenerate_faults(pair: Pair) -> Iterator[Fault]:
    """One fault for each kind of bad parameter."""
    found = defaultdict(list)
    for quantizer in pair.twin.quantizers.values():
        if flaw := _flaw(pair, quantizer):
            found[flaw].append(quantizer)
    for flaw, quantizers in found.items():
        scales = [_worst_scale(quantizer) for quantizer in quantizers]
        text = f"{flaw}. Scale: {listing((f'{scale:.3g}' for scale in scales), 4)}."
        cause = Cause.MASK_CONSTANT if flaw == _MASKED else Cause.DEGENERATE_PARAMETER
        # onnxruntime quantizes a float bias again, to the same grid, while its weight is quantized.
        weights = [factors[1] for q in quantizers if (factors := bias_factors(pair.twin, q))]
        yield Fault(cause, Evidence(text, {"scales": scales}), (*quantizers, *weights))


def _flaw(pair: Pair, quantizer: Quantizer) -> str | None:
    encoding = quantizer.encoding
    if not encoding.valid:
        infinite = not np.isfinite(encoding.scale).all()
        if infinite and _in_masked_scores(pair, quantizer):
            return _MASKED
        return "A scale is zero, negative, NaN or infinite"
    if not quantizer.consistent:
        return "A Q and its DQ have different scales or zero points"
    codes = pair.twin.constant(quantizer.tensor) if quantizer.role is Role.BIAS else None
    if codes is not None and (np.abs(codes.astype(np.int64)) >= encoding.limits[1] - 128).any():
        return "An int32 bias is at its limit, because its layer's scales are so small"
    return None


def _in_masked_scores(pair: Pair, quantizer: Quantizer) -> bool:
    """The scores after the mask, the mask itself, or the constant that fills it."""
    names = [quantizer.tensor]
    if quantizer.role is not Role.ACTIVATION:
        names = [node.output for node in pair.twin.readers.get(quantizer.outputs[0], ())]
    return any(is_masked(pair.twin_flow, name) for name in names)


def _worst_scale(quantizer: Quantizer) -> float:
    scale = quantizer.encoding.scale.ravel()
    return float(scale[np.where(np.isfinite(scale), scale, -np.inf).argmin()])
