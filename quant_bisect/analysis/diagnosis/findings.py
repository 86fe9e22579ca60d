"""What a diagnosis says."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from quant_bisect.graph.model import Quantizer
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.spread import Histogram


class Cause(StrEnum):
    ACTIVATION_OUTLIERS = "activation-outliers"
    SOFTMAX_UNDERFLOW = "softmax-underflow"
    MIXED_RANGES = "mixed-ranges"
    MASK_CONSTANT = "mask-constant"
    CLIPPING = "clipping"
    DATA_MISMATCH = "data-mismatch"
    WEIGHT_GRANULARITY = "weight-granularity"
    DEGENERATE_PARAMETER = "degenerate-parameter"
    GRAPH_MISMATCH = "graph-mismatch"
    RUNTIME_MISMATCH = "runtime-mismatch"
    ACCUMULATED_ROUNDING = "accumulated-rounding"


@dataclass(frozen=True)
class Picture:
    """A tensor's values against its quantizer's grid."""

    tensor: str
    low: float
    high: float
    step: float
    whole: Histogram
    ordinary: Histogram


@dataclass(frozen=True)
class Evidence:
    """Why, in a sentence and in the numbers that it quotes."""

    text: str
    numbers: Mapping[str, object] = field(default_factory=dict)
    picture: Picture | None = None


@dataclass(frozen=True, eq=False)
class Fault:
    cause: Cause
    evidence: Evidence
    quantizers: tuple[Quantizer, ...] = ()
    """Those whose removal cures it."""
    tensors: tuple[str, ...] = ()
    """Where it is, by the float model's names, if no quantizer is to blame."""
    damage: float | None = None
    """The loss that it causes alone. None if there was no data."""
    by_task: bool = False
    """Whether only the task metric showed it. Then `damage` is what that loses, as a share."""


def curing(faults: Iterable[Fault], but: Fault | None = None) -> Recipe:
    """The recipe that switches off the faults' quantizers."""
    return UNCHANGED.switching_off(
        q for fault in faults if fault is not but for q in fault.quantizers
    )
