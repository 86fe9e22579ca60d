"""The rows of a trace, as results hold them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from quant_bisect.analysis.probing import measure_probes
from quant_bisect.analysis.verdict import judge
from quant_bisect.data import Feed
from quant_bisect.graph.pair import Pair, Probe
from quant_bisect.graph.recipe import Recipe
from quant_bisect.metrics.similarity import Similarity, Strip, WorstToken
from quant_bisect.progress import SILENT
from quant_bisect.runtime.sessions import Runtime


@dataclass(frozen=True)
class ProbeResult:
    label: str
    """A block's label, or `block/tensor` for a tensor inside it."""
    layer: str
    tensor: str
    """The float model's name for it."""
    op: str
    inner: bool
    cosine: float
    sqnr_db: float
    norm_ratio: float
    top1: float | None
    worst: tuple[WorstToken, ...]
    strip: Strip | None = field(repr=False)
    """The first sample, token by token."""

    @classmethod
    def of(cls, probe: Probe, similarity: Similarity) -> "ProbeResult":
        return cls(
            label=probe.label,
            layer=probe.block.layer,
            tensor=probe.tensor,
            op=probe.op,
            inner=probe.label != probe.block.label,
            cosine=similarity.cosine,
            sqnr_db=similarity.sqnr_db,
            norm_ratio=similarity.norm_ratio,
            top1=similarity.top1,
            worst=similarity.worst,
            strip=similarity.strip,
        )


Curve = tuple[ProbeResult, ...]


def trace_curve(
    runtime: Runtime, pair: Pair, feeds: Iterable[Feed], recipe: Recipe | None = None
) -> tuple[Curve, str | None]:
    """A row for each block, and the label of the cliff if there is one."""
    measured, _ = measure_probes(runtime, pair, pair.probes, feeds, SILENT, recipe=recipe)
    cliff = judge(pair.reference, measured)[1] if measured else None
    return tuple(ProbeResult.of(*item) for item in measured.items()), cliff.label if cliff else None
