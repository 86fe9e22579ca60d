"""Has the loss grown beyond noise? A paired test over samples.

Any change to a quantized model reshuffles its rounding, so each sample's loss moves by some factor.
The test is on the logarithms of those factors, which no one large loss can rule.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from quant_bisect.metrics import Array

FALSE_ALARMS, MISSES = 0.002, 0.03
FEWEST_SAMPLES = 4
_EXACT = 1e-9


@dataclass(frozen=True)
class Paired:
    ratio: float
    """Of the mean losses."""
    limit: float
    """The ratio that would have been a regression, given this much noise."""
    regressed: bool
    needed: int
    """How many samples it takes to see a regression of the size asked for."""


def paired_test(before: Array, after: Array, size: float) -> Paired:
    """A regression is significant, and at least a third of `size` in log scale.

    It may also lie in a few samples, which then stand far outside the spread of the others.
    """
    count = len(before)
    ratio = float((after.sum() + _EXACT) / (before.sum() + _EXACT))
    least = size ** (1 / 3)
    if count < 2:
        return Paired(ratio, math.inf, False, FEWEST_SAMPLES)
    cushion = before.mean() / 4 + _EXACT
    steps = np.log((after + cushion) / (before + cushion))
    spread = float(steps.std(ddof=1))
    margin = _t_quantile(1 - FALSE_ALARMS, count) * spread / math.sqrt(count)
    usual = 1.48 * np.median(np.abs(steps - np.median(steps)))
    struck = steps.max() > max(np.median(steps) + 6 * usual, math.log(4)) and ratio > size**0.75
    regressed = bool((ratio > least and steps.mean() > margin) or struck)

    effect = float(np.log((size * before + cushion + _EXACT) / (before + cushion)).mean())
    needed = FEWEST_SAMPLES
    while needed < 10**6 and _reach(needed) * spread > max(effect, 0.1):
        needed = math.ceil(1.05 * needed)
    limit = max(least, math.exp(margin * math.log(size) / effect))
    return Paired(ratio, min(limit, ratio) if regressed else max(limit, ratio), regressed, needed)


def standard_error(values: Array) -> float:
    """Of their mean."""
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def _reach(count: int) -> float:
    """The smallest effect, in standard deviations, that this many samples will show."""
    return (_t_quantile(1 - FALSE_ALARMS, count) + _t_quantile(1 - MISSES, count)) / math.sqrt(
        count
    )


def _t_quantile(level: float, count: int) -> float:
    """Student's t, by the Cornish-Fisher expansion."""
    z, freedom = NormalDist().inv_cdf(level), count - 1
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return float(z + sum(term / freedom**power for power, term in enumerate(terms, 1)))
