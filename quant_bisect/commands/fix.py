"""`qbisect fix`: the best static INT8 model that can be made for a target, verified."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from quant_bisect.analysis.gate.limits import Check, Limits
from quant_bisect.calib.goal import Goal
from quant_bisect.calib.overflow import overflowing_nodes
from quant_bisect.calib.remedies import FEWEST_INTEGER_WEIGHTS, INTEGER_WEIGHTS
from quant_bisect.commands.bench import Score, by_branch
from quant_bisect.commands.blueprint import Blueprint, check_outputs, recipe_beside
from quant_bisect.commands.criterion import Criterion, Metric
from quant_bisect.commands.effort import deadline_in
from quant_bisect.commands.material import Given, Material
from quant_bisect.commands.plan import Gain, Plan, Spared, Wish
from quant_bisect.commands.repair import Repair
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.starting import Start
from quant_bisect.commands.subject import Subject, blind_spots, find_data
from quant_bisect.commands.verification import Latency, verify
from quant_bisect.data.sources import Data
from quant_bisect.errors import InputError, listing, one_of
from quant_bisect.files import StrPath, staged
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.reading import read
from quant_bisect.graph.work import Work, product_work, share, weight_share
from quant_bisect.metrics.custom import Function
from quant_bisect.metrics.objective import Distance
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.evaluator import DEFAULT_MEMORY
from quant_bisect.runtime.kernels import integer_nodes
from quant_bisect.targets import Target

NEEDS_VNNI = (
    "On an x86 CPU this file needs VNNI (Cascade Lake, Alder Lake, Zen 4 or later), or its sums "
    "can overflow. --portable makes one that is right on every CPU."
)


@dataclass(frozen=True)
class Integer:
    """The shares that run in integer kernels."""

    weights: float
    macs: float
    """Attention's products count too."""

    @classmethod
    def of(cls, work: Mapping[Node, Work], nodes: Sequence[Node]) -> Integer:
        return cls(weight_share(work, nodes), share(work, nodes))


@dataclass(frozen=True)
class FixResult:
    subject: Subject
    output: Path
    recipe: Path
    target: Target
    minimal: bool
    goal: str
    met: bool | None
    """None if there was one sample, on which no goal can be claimed."""
    missed: tuple[str, ...]
    before: Score | None
    """The user's quantized file, if there was one."""
    after: Score
    checks: tuple[Check, ...]
    """The default gate's."""
    gains: tuple[Gain, ...]
    spared: tuple[Spared, ...]
    integer: Integer
    wide_quantizers: tuple[int, int] | None
    """For an NPU, the activation quantizers at 16 bits, and all of them."""
    unsupported: tuple[str, ...]
    """The nodes that an NPU cannot take."""
    simulated: bool
    """Whether the target is not this CPU. If so, `integer` is by placement, with no latency."""
    latency: Latency | None
    size: int
    float_size: int
    evaluations: int
    fitted: int
    held_out: int
    in_sample: bool
    notices: tuple[str, ...]
    next_command: str


def fix(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    samples: int | None = None,
    output: StrPath | None = None,
    outputs: Sequence[str] = (),
    target: Target | str = Target.ORT,
    min_cosine: float | None = None,
    max_drop: float | None = None,
    minimal: bool = False,
    time_limit: float | None = None,
    portable: bool = False,
    fp16: bool = False,
    shapes: str | None = None,
    objective: str | Function = "cosine",
    labels: StrPath | None = None,
    vocabulary: StrPath | None = None,
    blank: str | int | None = None,
    word_delimiter: str | None = None,
    eval_labels: StrPath | None = None,
    memory: int = DEFAULT_MEMORY,
    seed: int = 0,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> FixResult:
    """Quantize the float model afresh or, if `minimal`, edit the quantized file. Save the result
    with its recipe, whether or not it meets the goal, and measure it on held-out samples.

    `time_limit`, in seconds, buys more samples, more trials and CMA-ES.
    """
    setup = Setup(**shared)
    target, goal = one_of(Target, target, "target"), Goal(min_cosine, max_drop)
    wish = Wish(target, goal, minimal, portable, fp16, deadline_in(time_limit), memory, seed)
    if max_drop is not None and objective == Distance.COSINE:
        objective = Metric.ACCURACY
    criterion = Criterion.of(objective, labels, vocabulary, blank, word_delimiter)
    if max_drop is not None and criterion.metric is None:
        raise InputError(f"--max-drop is in points of a task metric, which {objective} is not.")

    with Start.open(model, quantized, minimal=minimal) as start, setup.runtime() as runtime:
        blueprint = start.blueprint(target, shapes)
        pair, earlier = start.pair(blueprint, outputs), start.earlier(outputs)
        twin = start.twin or start.given
        fed = replace(pair.reference.graph, storage=start.given.storage)
        given = Given(
            find_data(start.given) if data is None else data, samples, eval_data, eval_labels
        )
        material = Material.open(fed, setup, criterion, given, again=(twin.path, "fix"))
        subject = Subject.of(start.given, twin, material.source, outputs, setup, criterion)
        path = subject.free_name("fixed") if output is None else Path(output)
        check_outputs(subject, path, material.extra_files)

        parts = by_branch(runtime, pair, material.split(seed))
        repair = Repair.set_up(runtime, pair, criterion, parts, wish, progress)
        held = repair.bench.held_out(parts.report, repair.effort.samples)
        feeds, count = material.report(pair, held, repair.fingerprints)
        plan = repair.plan(reserve=2 * (count or repair.effort.samples))
        with staged(path) as draft:
            progress.stage("Saving")
            blueprint = replace(blueprint, recipe=plan.recipe, fitted_on=repair.fingerprints)
            saved = _save(repair, blueprint, plan, start.source, draft)
            progress.stage("Checking the saved file on held-out samples", count)
            simulated = target is not Target.ORT
            verified = verify(draft, repair.bench, earlier, feeds, setup, simulated=simulated)

    missed = list(goal.misses(verified.after))
    least = FEWEST_INTEGER_WEIGHTS if goal.given else INTEGER_WEIGHTS
    if not minimal and saved.integer.weights < least:
        missed.append(f"{saved.integer.weights:.1%} of the weights integer, against {least:.0%}")
    after = Score.of(verified.after.accuracy())
    notices = blind_spots(start.given, start.source)
    return FixResult(
        subject=subject,
        output=path,
        recipe=recipe_beside(path),
        target=target,
        minimal=minimal,
        goal=str(goal),
        met=None if parts.in_sample else not missed,
        missed=tuple(missed),
        before=Score.of(verified.before.accuracy()) if verified.before else None,
        after=after,
        checks=tuple(verified.after.checks(Limits())),
        gains=tuple(plan.gains),
        spared=tuple(plan.spared),
        integer=saved.integer,
        wide_quantizers=plan.wide,
        unsupported=tuple(node.name for node in plan.unsupported),
        simulated=simulated,
        latency=verified.latency,
        size=saved.size,
        float_size=start.given.storage.size,
        evaluations=plan.evaluations,
        fitted=len(repair.fingerprints),
        held_out=len(verified.after.judged),
        in_sample=parts.in_sample,
        notices=(*notices, *_notices(plan, wish, verified.latency), *criterion.notices(after.task)),
        next_command=_next(subject, path, wish, missed=bool(missed)),
    )


@dataclass(frozen=True)
class _Saved:
    size: int
    integer: Integer


def _save(repair: Repair, blueprint: Blueprint, plan: Plan, source: Graph, path: Path) -> _Saved:
    runtime, graph = repair.bench.runtime, repair.bench.pair.twin
    blueprint.write(graph, path)
    if repair.wish.fp16:
        kept = overflowing_nodes(runtime, read(path), repair.feeds, repair.bench.progress)
        blueprint = replace(blueprint, fp32_nodes=kept)
        blueprint.write(graph, path)
    blueprint.save(source, path)
    saved = read(path)
    if repair.wish.target is not Target.ORT:
        return _Saved(saved.storage.size, Integer.of(repair.work, plan.integer))
    flow = Flow(saved, saved.possible_branches)
    shapes = {name: value.shape for name, value in repair.feeds[0].items()}
    integer = Integer.of(product_work(flow, shapes), integer_nodes(runtime, flow))
    return _Saved(saved.storage.size, integer)


def _notices(plan: Plan, wish: Wish, latency: Latency | None) -> Iterator[str]:
    if latency and latency.speedup < 1:
        yield "It is slower than the float model on this CPU, so it saves only space here."
    if plan.skipped:
        yield (
            "Only Conv, and Gemm and MatMul of an input by a float32 weight, are quantized, where "
            "the samples reach them. These layers are not: "
            f"{listing((f'{node.name} ({node.op})' for node in plan.skipped), 6)}."
        )
    if plan.needs_vnni:
        yield NEEDS_VNNI
    if plan.float_tail:
        yield (
            "16 bits are too coarse for the decode after the last layers, whose values differ too "
            f"much in size, so it is left float: {listing((n.name for n in plan.float_tail), 6)}."
        )
    if plan.unsupported:
        kinds = Counter(node.op for node in plan.unsupported)
        yield (
            f"QNN has no kernel for {listing(f'{op} ({n})' for op, n in kinds.items())}, which "
            "would run on the CPU. Export the model without them; from opset 20, Gelu needs no Erf."
        )
    if wish.target is not Target.ORT:
        yield f"The accuracy is simulated on this CPU, and the {wish.target} target has not run it."


def _next(subject: Subject, path: Path, wish: Wish, *, missed: bool) -> str:
    targeted = [] if wish.target is Target.ORT else ["--target", wish.target.value]
    if missed and wish.minimal:
        return subject.command("fix", *targeted)
    if missed and (wish.goal.given or wish.target is Target.NPU):
        return subject.command("diagnose", quantized=path)
    if missed:
        return subject.command("fix", *targeted, "--min-cosine", "0.99")
    if wish.target is Target.TENSORRT:
        return subject.towards_engine(read(path))
    return subject.command("gate", "--save-baseline", "baseline.json", quantized=path)
