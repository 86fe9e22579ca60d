"""Faults that are no quantizer's: the graph differs, or the runtime departs from it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault
from quant_bisect.analysis.diagnosis.saturation import Kernel, Saturation, emulated_loss
from quant_bisect.analysis.probing import measure_probes, zoomed_probes
from quant_bisect.data import Feed
from quant_bisect.graph import ops
from quant_bisect.graph.model import Branch, Node
from quant_bisect.graph.pair import STRANGERS, Pair, Probe
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.graph.selectors import Selection
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.tokens import compare
from quant_bisect.progress import SILENT
from quant_bisect.runtime.chain import Chain, router
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case
from quant_bisect.runtime.sessions import Runtime

SATURATING = 0.02
"""The relative error in a layer's output from which its saturation is emulated."""
LEAST_RUNTIME_DAMAGE = 0.04
WIDESPREAD = 0.1
"""If fewer pairs than this saturate, and not on this CPU, it is a risk and not yet a fault."""


def visible_differences(pair: Pair) -> list[Node]:
    """The Relu and Clip nodes that the twin has lost, and layers with other weights."""
    lost = [
        node
        for node in pair.reference.operands
        if node.op in ops.CLAMPS
        and node.output not in pair.matching.tensors
        and (counterpart := pair.counterparts.get(node.output))
        and counterpart.clip is None
    ]
    return lost + [
        node for node, likeness in pair.matching.likeness.items() if likeness < STRANGERS
    ]


def other_branches(runtime: Runtime, pair: Pair, feeds: Sequence[Feed]) -> int:
    """On how many samples the twin goes another way than the float model."""
    graphs = pair.reference.graph, pair.twin
    if len(graphs[0].branches) != len(graphs[1].branches):
        return 0
    ours, theirs = (router(runtime, graph) for graph in graphs)

    def way(taken: Iterable[Branch]) -> list[list[bool]]:
        return sorted([side.when for side in branch.path] for branch in taken)

    return sum(way(ours(feed)) != way(theirs(pair.for_twin(feed))) for feed in feeds)


def graph_mismatch(runtime: Runtime, pair: Pair, all_off: Recipe, case: Case, loss: float) -> Fault:
    """Find the first block that differs with every quantizer off, then the first tensor in it."""
    feed = pair.for_reference(case.feed)

    def first_to_differ(probes: Sequence[Probe]) -> tuple[Probe, Similarity]:
        measured, _ = measure_probes(runtime, pair, probes, [feed], SILENT, recipe=all_off)
        worst = min((s.sqnr_db for s in measured.values()), default=0.0)
        differing = (item for item in measured.items() if item[1].sqnr_db <= max(worst, 0) + 20)
        return next(differing, (probes[-1], Similarity()))

    block = first_to_differ(pair.probes)[0].block
    probe, similarity = first_to_differ(
        zoomed_probes(pair, Selection(frozenset([block]), frozenset()))
    )
    node = pair.reference.producer(probe.tensor)
    unmatched = (
        [name for name in pair.reference.operands[node] if name not in pair.counterparts]
        if node
        else []
    )
    if probe.op in ops.CLAMPS and probe.tensor not in pair.matching.tensors:
        reason = f"The twin has no {probe.op} there, and no quantizer's range stands in for it."
    elif pair.twin.producer.get(probe.twin) in pair.twin.sealed:
        reason = f"What is quantized inside that {probe.op} cannot be switched off."
    elif pair.twin.is_half(probe.twin):
        reason = "The twin computes in FP16 there, which is too coarse or too narrow for it."
    elif node in pair.reference.weights:
        reason = f"That {probe.op} has other weights: is the twin from another checkpoint?"
    else:
        reason = f"That {probe.op}, or an operator just before it, is not the same in the twin."
    text = (
        f"With every quantizer off, the files still differ, first at {probe.tensor} in "
        f"{block.label} (cosine {similarity.cosine:.3f}). {reason}"
    )
    evidence = Evidence(text, {"block": block.label, "op": probe.op, "cosine": similarity.cosine})
    return Fault(Cause.GRAPH_MISMATCH, evidence, tensors=(probe.tensor, *unmatched), damage=loss)


def saturation(
    evaluator: Evaluator, recipe: Recipe, errors: Mapping[Kernel, Saturation], cases: Sequence[Case]
) -> Fault | None:
    """Proven by emulation, so the answer is the same on any CPU."""
    kernels = sorted(
        (k for k in errors if errors[k].error > SATURATING), key=lambda k: k.layer.index
    )
    if not kernels:
        return None
    exact = float(evaluator.losses([recipe], cases).mean())
    damage = emulated_loss(evaluator, recipe, kernels, cases) - exact
    if damage < max(LEAST_RUNTIME_DAMAGE, exact):
        return None
    pair, worst = evaluator.pair, max(kernels, key=errors.__getitem__)
    text = (
        "On x86 CPUs without VNNI, 8-bit products are added in pairs in 16 bits. Emulated here, "
        f"that saturates in the layer of {pair.float_name(worst.weight)}, and changes its output "
        f"by {errors[worst].error ** 0.5:.0%}."
    )
    evidence = Evidence(
        text, {"emulated": True, "layer_error": errors[worst].error, "pairs": errors[worst].share}
    )
    outputs = tuple(pair.float_names.get(k.layer.output, k.layer.output) for k in kernels)
    return Fault(
        Cause.RUNTIME_MISMATCH, evidence, tuple(k.weight for k in kernels), outputs, damage
    )


def fusion_mismatch(
    runtime: Runtime, pair: Pair, recipe: Recipe, case: Case, damage: float
) -> Fault:
    """Give each block the literal graph's input, and find where the optimised one departs most."""
    ends = [probe.twin for probe in pair.probes]
    segments = cut(pair.twin, ends, [[p.twin] if p.block.final else [] for p in pair.probes])
    chains = (
        Chain.of(runtime, pair.twin, segments, recipe, literal=x).steps for x in (True, False)
    )
    live, distances = case.feed, []
    for literal, optimised in zip(*chains, strict=True):
        expected, actual = literal.run(live), optimised.run(live)
        made = (
            name
            for name in literal.segment.outputs
            if pair.twin.is_float(name) and expected[name].size
        )
        distances.append(
            max((compare(expected[n], actual[n]).pooled().distance() for n in made), default=0)
        )
        live = literal.survivors(expected)
    probe = pair.probes[int(np.argmax(distances))]
    text = (
        "onnxruntime's optimised run is worse than the graph as written. Given the same input, "
        f"they differ most in {probe.label}, by a distance of {max(distances):.2g}."
    )
    evidence = Evidence(text, {"emulated": False, "block": probe.label, "distance": max(distances)})
    inside = (
        q for q in pair.twin.quantizers.values() if pair.block_of.get(q.tensor) == probe.block
    )
    return Fault(Cause.RUNTIME_MISMATCH, evidence, tuple(inside), damage=damage)
