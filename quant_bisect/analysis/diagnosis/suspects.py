"""From the screen: how large each quantizer's local error is, and what would explain it.

A symptom proves nothing. It orders the search, and names the cause once the search has shown guilt.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.analysis.diagnosis.findings import Cause
from quant_bisect.analysis.diagnosis.outliers import Lineage, is_spiky
from quant_bisect.analysis.diagnosis.screening import Screen, is_masked
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.groups import Group, witness
from quant_bisect.graph.model import Graph, Quantizer, Role
from quant_bisect.graph.pair import Pair
from quant_bisect.metrics import Array
from quant_bisect.metrics.spread import Spread
from quant_bisect.metrics.tokens import FILL_IN_SCORES

TOO_WIDE = 6
"""A range this many times wider than the values was calibrated on something else."""
BULK = 0.15
"""If more than this share of the values is clipped, they are not rare ones."""
LOST_MASS = 0.03
UNEVEN = 4
"""How many times smaller a weight's error must be per channel for granularity to be the cause."""
DEAD = 1e-5
"""An output channel this much smaller than the largest has been pruned."""
NOTABLE = 2e-3
_NARROWEST_CODES = 40
"""Weights of 3 bits, stored as int8, leave less of the range unused than this."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """Quantizers that are switched together."""

    quantizers: tuple[Quantizer, ...]
    witness: Quantizer
    spread: Spread
    rounding: float
    clipping: float
    symptom: Cause | None = None
    origin: str | None = None
    """The tensor in which its outliers are born."""

    @property
    def family(self) -> tuple[Cause | None, str | None]:
        """Suspects of one family are one fault."""
        return self.symptom, self.origin

    @property
    def error(self) -> float:
        return self.rounding + self.clipping

    @property
    def notable(self) -> bool:
        """A small slice can be ruined with next to no error in the tensor as a whole."""
        return self.error > NOTABLE or self.symptom is Cause.MIXED_RANGES

    @property
    def encoding(self) -> Encoding:
        return self.witness.encoding.on(*self.spread.extremes)

    @property
    def outside(self) -> Array:
        """Which values are clipped."""
        return np.asarray(_clipped(self.encoding, self.spread.values) != self.spread.values)

    @property
    def slack(self) -> float:
        """How many times wider the range is than the values need."""
        needed = self.encoding.covering(*self.spread.extremes, symmetric=self.encoding.symmetric)
        return self.encoding.step / needed.step if self.spread.peak else 1.0


def activation_suspects(pair: Pair, groups: Sequence[Group], screen: Screen) -> list[Suspect]:
    suspects = []
    for group in groups:
        member = witness(pair.twin, group)
        if spread := screen.spreads.get(member.tensor):
            suspect = Suspect(
                group.members,
                member,
                spread,
                *_errors(member.encoding.on(*spread.extremes), spread),
            )
            suspects.append(replace(suspect, symptom=_symptom(pair, screen, suspect)))
    return list(_with_origins(pair, screen, _with_shifted_data(pair, suspects)))


def weight_suspects(pair: Pair, quantizers: Iterable[Quantizer], seed: int) -> Iterator[Suspect]:
    """A weight's tokens are its output channels."""
    twin, rng = pair.twin, np.random.default_rng(seed)
    for quantizer in quantizers:
        if quantizer.role is Role.ACTIVATION or not quantizer.encoding.valid:
            continue
        exact, rounded = twin.unrounded(quantizer), twin.constant(quantizer.outputs[0])
        if rounded is None or not exact.size:
            continue
        exact, rounded = (by_channel(twin, quantizer, x) for x in (exact, rounded))
        peaks = np.abs(exact).max(axis=1)
        if (alive := peaks > DEAD * peaks.max()).any() and not alive.all():
            exact, rounded = exact[alive], rounded[alive]
        spread = Spread.draw(np.nan_to_num(exact), -1, 2**16, rng)
        clipped = _clipped(quantizer.encoding, spread.values)
        clipping = spread.error(clipped)
        error = spread.error(np.nan_to_num(rounded[spread.tokens]).ravel().astype(np.float32))
        suspect = Suspect((quantizer,), quantizer, spread, max(error - clipping, 0), clipping)
        yield replace(suspect, symptom=_weight_symptom(suspect))


def by_channel(graph: Graph, quantizer: Quantizer, weight: Array) -> Array:
    """A weight as [output channels, the rest]."""
    readers = graph.readers.get(quantizer.outputs[0], [])
    last = any(r.op in ops.PRODUCTS and not r.attribute("transB") for r in readers)
    weight = np.atleast_2d(weight.T if last else weight)
    return weight.reshape(len(weight), -1)


def _errors(encoding: Encoding, spread: Spread) -> tuple[float, float]:
    """Rounding and clipping apart. A per-channel grid is judged by its widest channel."""
    if not encoding.per_tensor:
        widest = Encoding.unit(encoding.dtype)
        encoding = widest.covering(*encoding.bounds, symmetric=encoding.symmetric)
    clipped = _clipped(encoding, spread.values)
    rounded = spread.values + (encoding.fake_quantize(spread.values) - clipped)
    return spread.error(rounded), spread.error(clipped)


def _clipped(encoding: Encoding, values: Array) -> Array:
    """Up to half a step beyond the range, a value is only rounded."""
    (low, high), half = encoding.bounds, encoding.step / 2
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(values, np.float32(low - half), np.float32(high + half)))


def _symptom(pair: Pair, screen: Screen, suspect: Suspect) -> Cause | None:
    flow, name = pair.twin_flow, suspect.witness.tensor
    low = suspect.encoding.bounds.low
    fill = screen.fills.get(name, low if is_masked(flow, name) and low < FILL_IN_SCORES else 0)
    if fill and low < 10 * -suspect.spread.peak:
        return Cause.MASK_CONSTANT
    if suspect.clipping > suspect.rounding:
        return Cause.CLIPPING
    source = flow.producer(flow.origin(name, ops.RESHAPES | ops.COPIES))
    if source and source.op == "Softmax" and suspect.encoding.bounds.high < 2:
        return Cause.SOFTMAX_UNDERFLOW if lost_mass(suspect) > LOST_MASS else None
    if suspect.slack > TOO_WIDE:
        return Cause.DATA_MISMATCH
    if name in screen.sliced:
        return Cause.MIXED_RANGES
    return Cause.ACTIVATION_OUTLIERS if is_spiky(suspect.spread) else None


def lost_mass(suspect: Suspect) -> float:
    """The share of a Softmax's probability that rounds to zero."""
    spread = suspect.spread
    lost = np.where(spread.values < suspect.encoding.step / 2, spread.values, 0)
    return spread.mean(spread.row_sums(lost)) / max(
        spread.mean(spread.row_sums(spread.values)), 1e-30
    )


def _weight_symptom(suspect: Suspect) -> Cause | None:
    if suspect.clipping > suspect.rounding:
        return Cause.CLIPPING
    spread, encoding = suspect.spread, suspect.encoding
    if not encoding.per_tensor or not spread.peak:
        return None
    steps = channel_peaks(spread) / spread.peak * encoding.scale.item()
    step = np.maximum(steps, 1e-30).repeat(spread.lengths)
    finer = spread.error(np.rint(spread.values / step) * step)
    if len(steps) > 1 and suspect.rounding > UNEVEN * finer:
        return Cause.WEIGHT_GRANULARITY
    return Cause.DATA_MISMATCH if suspect.slack > _NARROWEST_CODES else None


def channel_peaks(spread: Spread) -> Array:
    return np.asarray(np.abs(spread.values).reshape(len(spread.lengths), -1).max(axis=1))


def _with_shifted_data(pair: Pair, suspects: Sequence[Suspect]) -> list[Suspect]:
    """If the bulk of an input is clipped and later tensors are too, no one range is at fault."""
    clipped = [s for s in suspects if s.symptom is Cause.CLIPPING]
    bulk = [s for s in clipped if s.spread.share(s.outside) > BULK]
    at_input = any(pair.twin_flow.depth.get(s.witness.tensor) == 0 for s in bulk)
    if not ((at_input and len(clipped) > 1) or len(bulk) > max(1, len(suspects) / 2)):
        return list(suspects)
    return [replace(s, symptom=Cause.DATA_MISMATCH) if s in clipped else s for s in suspects]


def _with_origins(pair: Pair, screen: Screen, suspects: Sequence[Suspect]) -> Iterator[Suspect]:
    """Outliers that descend from one another are one fault. Those that descend from a mixture of
    ranges are that fault."""
    spiky = [s for s in suspects if s.symptom is Cause.ACTIVATION_OUTLIERS and s.notable]
    shared = {q.tensor: suspect.spread for suspect in suspects for q in suspect.quantizers}
    lineage = Lineage(pair.twin_flow, {**shared, **screen.spreads})
    births = lineage.families([suspect.witness.tensor for suspect in spiky])
    for suspect in suspects:
        if suspect.symptom is Cause.ACTIVATION_OUTLIERS:
            line = lineage.ancestors(suspect.witness.tensor)
            if screen.sliced.isdisjoint(line):
                suspect = replace(suspect, origin=births.get(line[0], line[-1]))
            else:
                suspect = replace(suspect, symptom=Cause.MIXED_RANGES)
        yield suspect
