"""The nodes that FP16 cannot hold, by what a model's tensors reach on some samples."""

from collections.abc import Sequence

from quant_bisect.calib.observer import Observer, Watch
from quant_bisect.data import Feed
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph
from quant_bisect.progress import Progress
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets.half import LARGEST

HEADROOM = 4
"""Other samples may reach this many times further."""


def overflowing_nodes(
    runtime: Runtime, graph: Graph, feeds: Sequence[Feed], progress: Progress
) -> list[str]:
    """Those that write or read too large a value. A mask's fill is not one: it is clamped."""
    flow = Flow(graph)
    watch = Watch(dict.fromkeys(name for name in flow.depth if graph.is_float(name)))
    channels = Observer(runtime, flow, feeds, 0, progress).observe(watch).channels
    large = {n for n, seen in channels.items() if HEADROOM * max(map(abs, seen.extremes)) > LARGEST}
    return [
        node.name
        for node, operands in flow.operands.items()
        if not large.isdisjoint((*operands, *node.outputs))
    ]
