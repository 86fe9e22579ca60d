"""`qbisect recalibrate`: new scales for the same graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

from quant_bisect.analysis.verdict import shortfalls
from quant_bisect.calib.cache import StatisticsCache
from quant_bisect.calib.calibrators import Calibrator, Method
from quant_bisect.calib.esc import Esc, Step
from quant_bisect.calib.journal import Journal
from quant_bisect.calib.observer import Observer
from quant_bisect.calib.regrid import regridded
from quant_bisect.calib.search import HARMLESS_LOSS
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.bench import Bench, Score, by_branch
from quant_bisect.commands.criterion import Criterion
from quant_bisect.commands.curves import Curve
from quant_bisect.commands.material import Given, Material
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import (
    Subject,
    blind_spots,
    open_pair,
)
from quant_bisect.data.sources import Data
from quant_bisect.data.split import fingerprint
from quant_bisect.errors import InputError, listing, one_of
from quant_bisect.files import StrPath, digest, sha256
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.groups import Group, find_groups
from quant_bisect.graph.model import Graph
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.selectors import ALL, select
from quant_bisect.metrics.custom import Function
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.evaluator import DEFAULT_MEMORY, Evaluator
from quant_bisect.targets import Target, tensorrt_rules


@dataclass(frozen=True)
class Stage(Score):
    """The model after a step."""

    step: Step
    kept: bool
    validation_loss: float


@dataclass(frozen=True)
class Change:
    tensor: str
    before: Bounds
    after: Bounds


@dataclass(frozen=True)
class RecalibrateResult:
    subject: Subject
    output: Path
    """The twin itself, if nothing was gained and the default name holds an earlier repair."""
    layers: str
    target: Target
    calibrator: Method
    converted: bool
    """Whether the target needed other types or zero points."""
    objective: str
    stages: tuple[Stage, ...]
    changes: tuple[Change, ...]
    """The activation ranges that moved, the largest move first."""
    selected: int
    searched: int
    evaluations: int
    generations: tuple[tuple[float, ...], ...]
    """The loss of each candidate of CMA-ES."""
    curves: Mapping[str, Curve]
    held_out: int
    in_sample: bool
    healthy: bool
    shortfalls: tuple[str, ...]
    """The figures that keep it from being healthy."""
    notices: tuple[str, ...]
    next_command: str

    @property
    def saved(self) -> Stage:
        return [stage for stage in self.stages if stage.kept][-1]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended the search. The best model so far is saved, and described by `result`."""

    def __init__(self, result: RecalibrateResult) -> None:
        super().__init__()
        self.result = result


def recalibrate(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    samples: int | None = None,
    layers: str = ALL,
    output: StrPath | None = None,
    outputs: Sequence[str] = (),
    objective: str | Function = "cosine",
    labels: StrPath | None = None,
    vocabulary: StrPath | None = None,
    blank: str | int | None = None,
    word_delimiter: str | None = None,
    eval_labels: StrPath | None = None,
    target: Target | str = Target.ORT,
    calibrator: Method | str = Method.ESC,
    percentile: float = 99.99,
    evaluations: int = 100,
    curves: bool = False,
    memory: int = DEFAULT_MEMORY,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> RecalibrateResult:
    """Fit the activation scales in `layers` again, by MSE and then CMA-ES, and save the model.

    Another `calibrator` sets them from the tensors' distributions, whether or not that helps.
    CMA-ES tries about `evaluations` candidates. An unfinished search is kept in `workdir`, and a
    call with the same arguments resumes it. With `curves`, it also traces before and after.
    """
    setup = Setup(**shared)
    target, method = one_of(Target, target, "target"), Calibrator.of(calibrator, percentile)
    criterion = Criterion.of(objective, labels, vocabulary, blank, word_delimiter)
    reference, twin = open_pair(model, quantized, Path(workdir))
    pair = pair_up(reference, twin, outputs)
    tunable = _tunable(pair.twin)
    chosen = _chosen(pair, tunable, layers)
    conversion = _conversion(pair.twin, target)
    again = (twin.path, "recalibrate", "--layers", layers)
    given = Given(data, samples, eval_data, eval_labels)
    material = Material.open(reference, setup, criterion, given, again=again)
    subject = Subject.of(reference, twin, material.source, outputs, setup, criterion)
    path = subject.free_name("recal") if output is None else Path(output)
    subject.check_output(path, *material.extra_files)

    with setup.runtime() as runtime:
        parts = by_branch(runtime, pair, material.split(seed))
        bench = Bench.set_up(
            runtime,
            pair,
            parts.fit,
            parts.choose,
            least=2,
            batches=4,
            progress=progress,
            criterion=criterion,
            seed=seed,
        )
        settings = (layers, target, seed, tuple(outputs), len(bench.fit), bench.fingerprints)
        journal = Journal.kept(Path(workdir), _digest(bench, criterion, settings))
        esc = _start(bench, journal, memory, seed)
        if warning := _damage_elsewhere(esc, chosen, tunable, layers):
            progress.notice(warning)
        converted = [group for group in tunable if group.name in conversion.by_name]
        if method.method is Method.ESC:
            esc.run(conversion, converted, chosen, evaluations)
        else:
            bench = replace(bench, also_fitted=parts.fit)
            esc.adopt(_calibrated(bench, method, conversion, [*chosen, *converted], Path(workdir)))
        best = esc.best.recipe
        if esc.interrupted and not best.edits:
            raise KeyboardInterrupt

        held = bench.held_out(parts.report)
        report = material.report(pair, held, bench.fingerprints)
        if not best.edits and output is None and path.exists():
            path = twin.path
        keep = None if path is twin.path else (best, path)
        recipes = [proposal.recipe for proposal in esc.proposals]
        accuracies, held_out = bench.check(recipes, *report, keep)
        traces = bench.curves(best, held or parts.choose) if curves else {}

    stages = tuple(
        Stage(
            **vars(Score.of(accuracies[p.recipe])), step=p.step, kept=p.kept, validation_loss=p.loss
        )
        for p in esc.proposals
    )
    task = accuracies[best].task
    wanting = [f"{task.drop:.1f} points of {task.name} lost"] if task and task.harmed else []
    wanting += shortfalls(accuracies[best].outputs)
    healthy = not wanting
    notices = blind_spots(reference, twin)
    notices += [warning] if warning and wanting else []
    notices += criterion.notices(task)
    result = RecalibrateResult(
        subject=subject,
        output=path,
        layers=layers,
        target=target,
        calibrator=method.method,
        converted=bool(conversion.edits),
        objective=bench.objective.name,
        stages=stages,
        changes=_changes(pair, esc.best.recipe),
        selected=sum(len(group.members) for group in chosen),
        searched=len(esc.searched),
        evaluations=sum(map(len, esc.generations)),
        generations=tuple(esc.generations),
        curves=traces,
        held_out=held_out,
        in_sample=parts.in_sample,
        healthy=healthy,
        shortfalls=tuple(wanting),
        notices=tuple(notices),
        next_command=_next(subject, path, healthy=healthy, partial=len(chosen) < len(tunable)),
    )
    if esc.interrupted:
        raise Interrupted(result)
    journal.discard()
    return result


def _tunable(twin: Graph) -> list[Group]:
    groups = [group for group in find_groups(twin) if group.members[0].encoding.tunable]
    if not groups:
        raise InputError(
            f"{twin.path} has no static per-tensor quantizer on an activation, so it has no scale "
            "to fit. `qbisect fix` makes a static model from it."
        )
    return groups


def _chosen(pair: Pair, tunable: Sequence[Group], layers: str) -> list[Group]:
    if chosen := select(pair, layers).groups(pair, tunable):
        return chosen
    names = listing(group.name for group in tunable)
    raise InputError(f"--layers {layers} holds no activation quantizer. There are some on {names}.")


def _conversion(twin: Graph, target: Target) -> Recipe:
    if target is Target.NPU:
        raise InputError("New scales cannot make a graph fit an NPU. Run: qbisect fix --target npu")
    if target is not Target.TENSORRT:
        return UNCHANGED
    if nodes := twin.integer_operators:
        raise InputError(
            f"{twin.path} has integer operators that TensorRT cannot take: "
            f"{listing({n.op_type for n in nodes})}. Run: qbisect fix --target tensorrt"
        )
    if twin.opset < 11:
        raise InputError(
            f"{twin.path} has opset {twin.opset}, in which onnxruntime cannot run float biases. "
            "Export the model with opset 13 or later, and quantize that."
        )
    return tensorrt_rules.conversion(twin)


def _calibrated(
    bench: Bench, calibrator: Calibrator, base: Recipe, groups: Sequence[Group], workdir: Path
) -> Recipe:
    pair, graph = bench.pair, bench.pair.twin
    feeds = [pair.for_twin(feed) for feed in bench.also_fitted]
    cache = StatisticsCache(workdir, graph, feeds)
    observer = Observer(
        bench.runtime, pair.twin_flow, feeds, bench.seed, bench.progress, True, cache
    )
    return next(regridded(observer, [calibrator], base, groups))


def _start(bench: Bench, journal: Journal, memory: int, seed: int) -> Esc:
    if journal.entries:
        bench.progress.notice("Resuming the search that was interrupted.")
    evaluator = Evaluator(bench.runtime, bench.pair, bench.objective, memory)
    return Esc(
        evaluator,
        bench.fit,
        bench.choose,
        batch=bench.batch,
        seed=seed,
        journal=journal,
        progress=bench.progress,
    )


def _digest(bench: Bench, criterion: Criterion, settings: object) -> str:
    """Of all that a search's measurements depend on."""
    graphs = bench.pair.reference.graph, bench.pair.twin
    paths = dict.fromkeys(file for graph in graphs for file in graph.storage.files)
    files = [sha256(file) for file in (*paths, *criterion.files) if file.is_file()]
    labels = [case.reference.label for case in (*bench.fit, *bench.choose)]
    marked = [fingerprint({"label": label}) for label in labels if label is not None]
    judged = bench.objective.name, criterion.options, marked
    return digest(version("qbisect"), files, judged, settings)


def _damage_elsewhere(
    esc: Esc, chosen: Sequence[Group], tunable: Sequence[Group], layers: str
) -> str | None:
    """Scales can hardly do better than having no quantizer at all."""
    harmless = esc.best.distance < HARMLESS_LOSS
    if harmless or (left := esc.remaining_without("chosen off", chosen)) < 0.5:
        return None
    everywhere = left if len(chosen) == len(tunable) else esc.remaining_without("all off", tunable)
    if everywhere < 0.5:
        return (
            f"The damage lies outside {layers}: with every activation quantizer there switched "
            f"off, {min(left, 1):.0%} of the error remains. Try --layers all."
        )
    return (
        f"The damage lies outside the activation scales, in the weights or the graph: with every "
        f"activation quantizer switched off, {min(everywhere, 1):.0%} of the error remains."
    )


def _changes(pair: Pair, recipe: Recipe) -> tuple[Change, ...]:
    moves = []
    for quantizer in pair.twin.activations:
        old, new = quantizer.encoding, recipe.encoding(quantizer)
        if new and new != old:
            size = abs(math.log(new.step) - math.log(old.step)) if old.valid else math.inf
            name = pair.float_name(quantizer)
            moves.append((size, Change(name, old.bounds, new.bounds)))
    return tuple(change for _, change in sorted(moves, key=lambda move: -move[0]))


def _next(subject: Subject, path: Path, *, healthy: bool, partial: bool) -> str:
    if partial and not healthy:
        return subject.command("recalibrate", "--layers", ALL, quantized=path)
    if healthy:
        return subject.towards_engine(read(path))
    return subject.command("fix", quantized=path)
