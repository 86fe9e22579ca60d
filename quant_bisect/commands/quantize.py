"""`qbisect quantize`: a plain QDQ model, with a named calibrator."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Unpack

from quant_bisect.analysis.verdict import shortfalls
from quant_bisect.calib import paper
from quant_bisect.calib.cache import StatisticsCache
from quant_bisect.calib.calibrators import Calibrator, Method
from quant_bisect.calib.esc import Esc
from quant_bisect.calib.fitting import Moves, fit_design
from quant_bisect.calib.journal import Journal
from quant_bisect.calib.observer import Observer, reached
from quant_bisect.calib.regrid import regridded
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.bench import Bench, Score
from quant_bisect.commands.criterion import Criterion
from quant_bisect.commands.material import Given, Material
from quant_bisect.commands.scheme import Scheme, Tensors
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import Subject, blind_spots
from quant_bisect.data.sources import Data
from quant_bisect.data.split import Split, fingerprint
from quant_bisect.errors import InputError, one_of
from quant_bisect.files import StrPath
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.layers import layers_of
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.preparing import with_norms_folded, with_opset
from quant_bisect.graph.provenance import fitted_on
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.custom import Function
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.evaluator import DEFAULT_MEMORY, Evaluator

_RIVALS = [Calibrator(method) for method in (Method.MSE, Method.PERCENTILE, Method.ENTROPY)]


class Preset(StrEnum):
    PAPER = "paper"


@dataclass(frozen=True)
class QuantizeResult:
    subject: Subject
    output: Path
    scheme: Scheme
    calibrator: Method
    preset: Preset | None
    additions: tuple[str, ...]
    """Of `smoothquant`, `bias-correction`, `rounding` and `noisyquant`."""
    score: Score
    shortfalls: tuple[str, ...]
    """The figures that keep it from being healthy."""
    quantizers: int
    evaluations: int
    passes: int
    """The runs of a candidate on a sample, from whichever block it first differs in."""
    fitted: int
    held_out: int
    in_sample: bool
    notices: tuple[str, ...]
    next_command: str


def quantize(
    model: StrPath,
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    samples: int | None = None,
    output: StrPath | None = None,
    outputs: Sequence[str] = (),
    calibrator: Method | str | None = None,
    percentile: float = 99.99,
    bits: int = 8,
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    symmetric: bool = False,
    per_channel: bool = True,
    tensors: Tensors | str | None = None,
    smoothquant: bool = False,
    bias_correction: bool = False,
    rounding: bool = False,
    noisyquant: bool = False,
    preset: Preset | str | None = None,
    evaluations: int = 100,
    objective: str | Function = "cosine",
    labels: StrPath | None = None,
    vocabulary: StrPath | None = None,
    blank: str | int | None = None,
    word_delimiter: str | None = None,
    eval_labels: StrPath | None = None,
    memory: int = DEFAULT_MEMORY,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> QuantizeResult:
    """By default MSE ranges on the weighted operators. Statistics are kept in `workdir`, so that
    another calibrator on the same model and samples needs no second pass."""
    setup = Setup(**shared)
    criterion = Criterion.of(objective, labels, vocabulary, blank, word_delimiter)
    named = None if preset is None else one_of(Preset, preset, "preset")
    if named:
        _check_paper(criterion, calibrator, tensors)
        calibrator, tensors, symmetric = Method.ESC, Tensors.ALL, True
    chosen = Calibrator.of(calibrator or Method.MSE, percentile)
    scope = one_of(Tensors, tensors or Tensors.WEIGHTED, "tensors")
    widths = (bits if own is None else own for own in (weight_bits, activation_bits))
    scheme = Scheme(next(widths), next(widths), symmetric, per_channel, scope)
    moves = Moves(smoothquant, bias_correction, rounding, noisyquant, chosen)

    given = _float_model(Path(model))
    graph = with_norms_folded(with_opset(given, scheme.opset))
    sources = Given(data, samples, eval_data, eval_labels)
    material = Material.open(given, setup, criterion, sources, again=(given.path, "quantize"))
    subject = Subject.of(given, given, material.source, outputs, setup, criterion)
    path = subject.free_name("quant") if output is None else Path(output)
    subject.check_output(path, *material.extra_files)
    float_pair = pair_up(graph, graph, outputs)
    parts = material.split(seed)
    pool = parts.pool

    with setup.runtime() as runtime, tempfile.TemporaryDirectory() as folder:
        feeds = [float_pair.for_twin(feed) for feed in pool]
        cache = StatisticsCache(Path(workdir), given, feeds)
        observer = Observer(
            runtime, reached(runtime, graph, feeds), feeds, seed, progress, True, cache
        )
        twin = _calibrated(observer, scheme, moves, Path(folder, path.name))
        pair = pair_up(graph, twin, outputs, any_weights=True)
        bench = _bench(observer, pair, parts, criterion, chosen.method, paper_like=bool(named))
        evaluator = Evaluator(runtime, pair, bench.objective, memory)
        recipe, tried = UNCHANGED, 0
        if named:
            recipe, tried = paper.calibrate(evaluator, bench.fit[: paper.SAMPLES], seed, progress)
        elif chosen.method is Method.ESC:
            recipe, tried = _searched(bench, evaluator, evaluations)
        report = material.report(pair, bench.held_out(parts.report), fitted_on(twin.proto))
        accuracies, held_out = bench.check([recipe], *report, (recipe, path))

    score, wanting = Score.of(accuracies[recipe]), shortfalls(accuracies[recipe].outputs)
    added = {
        "smoothquant": smoothquant,
        "bias-correction": bias_correction,
        "rounding": rounding,
        "noisyquant": noisyquant,
    }
    notices = blind_spots(given, given) + criterion.notices(score.task)
    if named and len(pool) < paper.SAMPLES:
        notices.append(f"The paper fits on {paper.SAMPLES} samples, and there were {len(pool)}.")
    return QuantizeResult(
        subject=subject,
        output=path,
        scheme=scheme,
        calibrator=chosen.method,
        preset=named,
        additions=tuple(name for name, used in added.items() if used),
        score=score,
        shortfalls=tuple(wanting),
        quantizers=len(twin.quantizers),
        evaluations=tried,
        passes=evaluator.runs,
        fitted=len(pool),
        held_out=held_out,
        in_sample=parts.in_sample,
        notices=tuple(notices),
        next_command=subject.command("diagnose" if wanting else "gate", quantized=path),
    )


def _float_model(path: Path) -> Graph:
    graph = read(path)
    if graph.quantized:
        raise InputError(
            f"{path} is already quantized. Give the float model, or run `qbisect recalibrate`."
        )
    layers_of(Flow(graph))
    return graph


def _check_paper(criterion: Criterion, calibrator: object, tensors: object) -> None:
    if calibrator not in (None, Method.ESC) or tensors not in (None, Tensors.ALL):
        raise InputError("--preset paper sets --calibrator and --tensors. Leave them out.")
    if criterion.metric is None:
        raise InputError(
            "The paper's recipe minimises a task's error. Give labels, and an --objective such as "
            "accuracy or wer; or use --calibrator esc, which needs none."
        )


def _calibrated(observer: Observer, scheme: Scheme, moves: Moves, path: Path) -> Graph:
    flow = observer.flow
    placement = scheme.placement(flow, layers_of(flow))
    moves = replace(moves, new_operators=scheme.tensors is Tensors.WEIGHTED)
    recipe = fit_design(observer, placement, moves).design.running(placement.kernels)
    write(flow.graph, recipe, path, fitted_on=map(fingerprint, observer.feeds))
    return read(path)


def _bench(
    observer: Observer,
    pair: Pair,
    parts: Split,
    criterion: Criterion,
    method: Method,
    *,
    paper_like: bool,
) -> Bench:
    set_up = partial(
        Bench.set_up,
        observer.runtime,
        pair,
        progress=observer.progress,
        criterion=criterion,
        seed=observer.seed,
    )
    pool = parts.pool
    if paper_like:
        return set_up(pool, pool, least=min(paper.SAMPLES, len(pool)), batches=paper.SAMPLES)
    if method is Method.ESC:
        return set_up(parts.fit, parts.choose, least=2, batches=4)
    few = pool if criterion.metric else pool[:2]  # Nothing is tried, so these only scale the loss.
    return set_up(few, few, least=2, batches=1)


def _searched(bench: Bench, evaluator: Evaluator, evaluations: int) -> tuple[Recipe, int]:
    esc = Esc(
        evaluator,
        bench.fit,
        bench.choose,
        batch=bench.batch,
        seed=bench.seed,
        journal=Journal(),
        progress=bench.progress,
    )
    groups, feeds = find_groups(bench.pair.twin), [case.feed for case in bench.fit]
    observer = Observer(
        bench.runtime, bench.pair.twin_flow, feeds, bench.seed, bench.progress, True
    )
    esc.run(UNCHANGED, [], groups, evaluations, [*regridded(observer, _RIVALS, UNCHANGED, groups)])
    if esc.interrupted:
        raise KeyboardInterrupt
    return esc.best.recipe, sum(map(len, esc.generations))
