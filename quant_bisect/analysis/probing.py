"""Run both models in step and compare them at every probe, keeping no activations."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from quant_bisect.data import Feed
from quant_bisect.graph.blocks import Block
from quant_bisect.graph.pair import Pair, Probe
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.graph.selectors import Selection
from quant_bisect.metrics import Array
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.tokens import attended_keys
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain, Live
from quant_bisect.runtime.reference import check_reference
from quant_bisect.runtime.sessions import Runtime


def zoomed_probes(pair: Pair, selection: Selection) -> list[Probe]:
    """The probes of the blocks, each after the selected tensors inside its block."""
    flow, probes = pair.reference, []
    for end in pair.probes:
        names = (name for node in pair.operators[end.block] for name in node.outputs)
        for name in names:
            inside = name in flow.depth and name != end.tensor
            probe = pair.probe(end.block, name, f"{end.label}/{name}") if inside else None
            if probe and (end.block in selection.blocks or probe.twin in selection.tensors):
                probes.append(probe)
        probes.append(end)
    return probes


def measure_probes(
    runtime: Runtime,
    pair: Pair,
    probes: Sequence[Probe],
    feeds: Iterable[Feed],
    progress: Progress,
    *,
    per_channel: bool = False,
    recipe: Recipe | None = None,
) -> tuple[dict[Probe, Similarity], int]:
    """The similarity at each probe, and the number of samples. Progress counts whole samples as
    `len(pair.probes)` steps. A probe whose shape differs in the twin is left out. With a
    `recipe`, the twin is edited and run literally, on the CPU."""
    by_block: defaultdict[Block, list[Probe]] = defaultdict(list)
    for probe in probes:
        by_block[probe.block].append(probe)
    stages = [by_block[end.block] for end in pair.probes]
    scores = pair.reference.masked_scores
    masking = (
        i for i, nodes in enumerate(pair.operators.values()) for n in nodes if n.output == scores
    )
    masked_at = next(masking, -1)

    ours = [[probe.tensor for probe in stage] for stage in stages]
    ours[masked_at] += [scores] if scores else []
    theirs = [[probe.twin for probe in stage] for stage in stages]
    graph = pair.reference.graph
    segments = cut(graph, [end.tensor for end in pair.probes], ours)
    reference = Chain.of(runtime, graph, segments, pair.reference_recipe, literal=True)
    watch_twin = _twin_watcher(runtime, pair, theirs, recipe)

    def compare_sample(numbered: tuple[int, Feed]) -> dict[Probe, Similarity]:
        sample, feed = numbered
        found, keys = {}, None
        waiting: list[tuple[Probe, Array, Array]] = []
        both = runtime.abreast(reference.watch(feed), watch_twin(pair.for_twin(feed)))
        for index, (expected, actual) in enumerate(both):
            waiting += [(p, expected[p.tensor], actual[p.twin]) for p in stages[index]]
            if scores and index == masked_at and expected[scores].size:
                keys = attended_keys(expected[scores])
            while waiting and index >= masked_at:
                probe, a, b = waiting.pop()
                if probe.block.final:
                    check_reference(pair, probe.tensor, a)
                if a.shape == b.shape and a.size and a.dtype.kind == b.dtype.kind == "f":
                    b = probe.counterpart.comparable(b, probe.layout.axis)
                    found[probe] = probe.layout.similarity(
                        a, b, keys, sample, per_channel=per_channel
                    )
            progress.advance()
        return found

    totals: defaultdict[Probe, Similarity] = defaultdict(Similarity)
    count = 0
    for found in runtime.spread(compare_sample, enumerate(feeds)):
        count += 1
        for probe, similarity in found.items():
            totals[probe] += similarity
    return {probe: totals[probe] for probe in probes if totals[probe].tokens}, count


def _twin_watcher(
    runtime: Runtime, pair: Pair, wanted: Sequence[Sequence[str]], recipe: Recipe | None
) -> Callable[[Feed], Iterator[Live]]:
    """A provider gets the graph in one piece: it may decline a block that it takes in a model."""
    ends = [end.twin for end in pair.probes]
    if recipe or runtime.provider.is_cpu:
        segments = cut(pair.twin, ends, wanted)
        return Chain.of(
            runtime, pair.twin, segments, recipe or UNCHANGED, literal=bool(recipe)
        ).watch
    segments = cut(pair.twin, ends[-1:], [[name for names in wanted for name in names]])
    whole = Chain.of(runtime, pair.twin, segments, UNCHANGED, deployed=True)
    return lambda feed: (live for live in whole.watch(feed) for _ in wanted)
