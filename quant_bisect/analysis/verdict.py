"""Read a trace: a cliff, a gradual decline, or a healthy model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import fmean, median

from quant_bisect.graph.flow import Flow
from quant_bisect.graph.pair import Probe
from quant_bisect.metrics.similarity import Similarity

HEALTHY_COSINE = 0.98
HEALTHY_CENTRED_COSINE = 0.955
HEALTHY_NORM_ERROR = 0.1
HEALTHY_FLIPS = 0.1
SMALLEST_CLIFF = 0.02
SMALLEST_HARMLESS_CLIFF = 0.1
"""A drop that the outputs recover from must be this large, and last, to be called a cliff."""
CLIFF_SHARE = 1 / 4
"""A cliff takes at least this share of all the cosine that is lost."""


class Verdict(Enum):
    HEALTHY = "healthy"
    GRADUAL = "gradual decline"
    CLIFF = "cliff"


@dataclass(frozen=True)
class Drop:
    """The cosine coming into a probe, and at it."""

    label: str
    before: float
    after: float

    @property
    def size(self) -> float:
        return self.before - self.after


def shortfalls(outputs: Iterable[Similarity]) -> list[str]:
    """What keeps the outputs from being healthy. Among several decisions, one may flip."""
    found = []
    for output in outputs:
        if not output.cosine >= HEALTHY_COSINE:
            found.append(f"cosine {output.cosine:.3f}")
        if output.centred and not output.centred.pooled_cosine >= HEALTHY_CENTRED_COSINE:
            found.append(f"centred cosine {output.centred.pooled_cosine:.3f}")
        if not abs(output.norm_ratio - 1) <= HEALTHY_NORM_ERROR:
            found.append(f"norm ratio {output.norm_ratio:.2f}")
        if output.flips > max(output.decisions >= 4, HEALTHY_FLIPS * output.decisions):
            found.append(f"top-1 changed on {output.flips:,} of {output.decisions:,}")
    return found


def drops(flow: Flow, measured: Mapping[Probe, Similarity]) -> dict[Probe, Drop]:
    """Each probe against the worst of the nearest probes upstream. In a graph with branches, that
    is not the row above it."""
    inner = {
        p.tensor: s.cosine
        for p, s in measured.items()
        if p.label != p.block.label or not p.block.final
    }
    incoming = {spec.name: (0, 1.0) for spec in flow.graph.inputs}
    leaving = dict(incoming)
    for node, operands in flow.operands.items():
        probed = [leaving[name][1] for name in operands if leaving[name][0]]
        for name in node.outputs:
            incoming[name] = (len(probed), min(probed, default=1.0))
            leaving[name] = (1, inner[name]) if name in inner else incoming[name]
    found = {}
    for probe, similarity in measured.items():
        final = probe.block.final and probe.label == probe.block.label
        before = (leaving if final else incoming).get(flow.graph.source(probe.tensor), (0, 1.0))[1]
        found[probe] = Drop(probe.label, before, similarity.cosine)
    return found


def first_large(steps: Sequence[Drop]) -> Drop | None:
    """The first drop that is at least half the largest, if any is large enough to matter."""
    least = max([SMALLEST_CLIFF, *(step.size / 2 for step in steps)])
    return next((step for step in steps if step.size >= least), None)


def judge(flow: Flow, measured: Mapping[Probe, Similarity]) -> tuple[Verdict, Drop | None]:
    """The cliff is the first drop that stands out from the steps before it and from the rest."""
    outputs = [s for probe, s in measured.items() if probe.block.final] or [*measured.values()][-1:]
    healthy = not shortfalls(outputs)
    steps = list(drops(flow, measured).values())
    sizes = [step.size for step in steps]
    lost = 1 - min(step.after for step in steps)
    least = max(SMALLEST_HARMLESS_CLIFF if healthy else SMALLEST_CLIFF, CLIFF_SHARE * lost)
    for index, step in enumerate(steps):
        fleeting = healthy and -sum(sizes[index + 1 : index + 2]) > step.size / 2
        if step.size < least or fleeting:
            continue
        earlier = fmean(map(abs, sizes[:index] or [0]))
        usual = median(sizes[:index] + sizes[index + 1 :] or [0])
        if step.size >= max(4 * earlier, 2 * usual):
            return Verdict.CLIFF, step
    return Verdict.HEALTHY if healthy else Verdict.GRADUAL, None
