"""What FP16 cannot hold, by what a model's tensors reach on some samples."""

from collections.abc import Iterable, Sequence

from quant_bisect.calib.observer import Observer, Watch
from quant_bisect.data import Feed
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph
from quant_bisect.graph.pair import Pair
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets.half import LARGEST

OVERFLOW_SAMPLES = 4
HEADROOM = 4
"""Other samples may reach this many times further."""


def overflowing_nodes(
    runtime: Runtime, graph: Graph, feeds: Sequence[Feed], progress: Progress
) -> list[str]:
    """Those that write or read too large a value. A mask's fill is not one: it is clamped."""
    flow = Flow(graph)
    peaks = _peaks(runtime, flow, filter(graph.is_float, flow.depth), feeds, progress)
    large = {name for name, peak in peaks.items() if HEADROOM * peak > LARGEST}
    return [
        node.name
        for node, operands in flow.operands.items()
        if not large.isdisjoint((*operands, *node.outputs))
    ]


def overflowing_tensors(runtime: Runtime, pair: Pair, feeds: Sequence[Feed]) -> dict[str, float]:
    """The float model's that the twin holds in FP16 and that are beyond it, with their peaks.

    The twin's own run does not show them, since a CPU computes most FP16 operators in float32.
    """
    flow, twin = pair.reference, pair.twin
    if twin is flow.graph or not twin.has_half:
        return {}
    alike = ((ours, theirs) for ours, theirs in pair.counterparts.items() if theirs.gain is None)
    halved = {ours for ours, theirs in alike if twin.is_half(theirs.name)}
    names = [name for name in flow.depth if name in halved and not flow.graph.is_half(name)]
    peaks = _peaks(runtime, flow, names, feeds, SILENT) if names else {}
    return {name: peaks[name] for name in names if peaks.get(name, 0) > LARGEST}


def overflow_warning(peaks: dict[str, float]) -> str:
    first, *others = peaks
    return (
        f"The twin holds {first} in FP16, which ends at {LARGEST:,.0f}, and it reaches "
        f"{peaks[first]:.3g}{f' ({len(others)} more tensors overflow)' * bool(others)}. A CPU may "
        "hide that, and a GPU will not. Keep those operators in float32."
    )


def _peaks(
    runtime: Runtime, flow: Flow, names: Iterable[str], feeds: Sequence[Feed], progress: Progress
) -> dict[str, float]:
    seen = Observer(runtime, flow, feeds, 0, progress).observe(Watch(dict.fromkeys(names)))
    return {name: max(map(abs, channels.extremes)) for name, channels in seen.channels.items()}
