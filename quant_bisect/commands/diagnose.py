"""`qbisect diagnose`: which quantizers are guilty, and why?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Unpack

from quant_bisect.analysis.diagnosis.degenerate import degenerate_faults
from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault, Picture, curing
from quant_bisect.analysis.diagnosis.investigation import Investigation, Report, Trial
from quant_bisect.analysis.diagnosis.mismatch import other_branches
from quant_bisect.analysis.diagnosis.suspects import Suspect
from quant_bisect.calib.overflow import OVERFLOW_SAMPLES, overflow_warning, overflowing_tensors
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.advice import CURES, curing_command, nodes_to_exclude
from quant_bisect.commands.bench import Bench, Score, by_branch
from quant_bisect.commands.criterion import Criterion
from quant_bisect.commands.curves import Curve
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import (
    Subject,
    blind_spots,
    find_samples,
    open_models,
)
from quant_bisect.commands.synthetic import blaming_noise, synthetic_samples
from quant_bisect.commands.twin import make_twin
from quant_bisect.data.sources import Data, Samples
from quant_bisect.data.split import Split, split
from quant_bisect.errors import one_of
from quant_bisect.files import StrPath
from quant_bisect.graph.lowering import write
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.custom import Function
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.evaluator import DEFAULT_MEMORY
from quant_bisect.targets import Target

CDF_BINS = 32
NO_DATA = "No data was given, so only the parameters were checked. Give samples with --data."


@dataclass(frozen=True)
class Finding:
    cause: Cause
    tensors: tuple[str, ...]
    """By the float model's names."""
    blocks: tuple[str, ...]
    explanation: str
    evidence: Mapping[str, object]
    picture: Picture | None
    damage: float | None
    """The loss that it causes with all else off."""
    by_task: bool
    """Whether only the task metric showed it. Then `damage` is what that loses, as a share."""
    uncured: Score | None
    """With every other finding switched off. Curing this one too gives the result's `after`."""
    cure: str
    command: str


@dataclass(frozen=True)
class ActivationRange:
    """A quantizer's range beside its tensor's values."""

    tensor: str
    block: str
    low: float
    high: float
    step: float
    least: float
    most: float
    cdf: tuple[float, ...]
    """The share of values under each of 32 equal steps from `least` to `most`."""


@dataclass(frozen=True)
class DiagnoseResult:
    subject: Subject
    objective: str
    findings: tuple[Finding, ...]
    """Worst first. Empty for a healthy pair."""
    before: Score | None
    after: Score | None
    """With the quantizers of all the findings switched off."""
    switched_off: int
    quantizers: int
    excluded_nodes: tuple[str, ...]
    """The float model's nodes to leave out, for those who quantize it again themselves."""
    ranges: tuple[ActivationRange, ...]
    trials: int
    bisection: tuple[Trial, ...]
    curves: Mapping[str, Curve]
    held_out: int
    in_sample: bool
    output: Path | None
    notices: tuple[str, ...]
    next_command: str


def diagnose(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    data: Data | None = None,
    samples: int | None = None,
    output: StrPath | None = None,
    outputs: Sequence[str] = (),
    objective: str | Function = "cosine",
    labels: StrPath | None = None,
    vocabulary: StrPath | None = None,
    blank: str | int | None = None,
    word_delimiter: str | None = None,
    target: Target | str = Target.ORT,
    curves: bool = False,
    memory: int = DEFAULT_MEMORY,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> DiagnoseResult:
    """Find the quantizers whose removal restores the model, and prove it on held-out samples.

    With `output`, the model with those quantizers switched off is saved there. With `curves`,
    the result holds a trace before and after.
    """
    setup = Setup(**shared)
    target = one_of(Target, target, "target")
    criterion = Criterion.of(objective, labels, vocabulary, blank, word_delimiter)
    reference, twin = open_models(model, quantized)
    source = find_samples(reference, data, samples, setup, criterion)
    notices = blind_spots(reference, twin)
    path = None if output is None else Path(output)
    with setup.runtime() as runtime:
        if twin is None:
            seen = source or synthetic_samples(reference, None, seed)
            with blaming_noise(reference, seen):
                twin, unseen, notice = make_twin(
                    runtime,
                    reference,
                    seen,
                    Path(workdir),
                    target=target,
                    seed=seed,
                    progress=progress,
                )
            source = source and unseen
            notices.append(notice)
        pair = pair_up(reference, twin, outputs, any_weights=True)
        subject = Subject.of(reference, twin, source or Samples([]), outputs, setup, criterion)
        if path:
            subject.check_output(path)
        if source is None:
            found, proof = Report(list(degenerate_faults(pair))), _Proof()
            notices.append(NO_DATA)
            if path:
                write(pair.twin, curing(found.faults), path)
        else:
            parts = by_branch(runtime, pair, split(source, seed))
            bench = Bench.set_up(
                runtime,
                pair,
                parts.pool,
                (),
                least=1,
                batches=2,
                progress=progress,
                criterion=criterion,
                seed=seed,
            )
            found, proof = _investigate(bench, parts, memory, path, curves=curves)
            notices += [*found.notices, *criterion.notices(proof.scores[UNCHANGED].task)]

    faults, scores = found.faults, proof.scores
    findings = tuple(
        _finding(subject, pair, fault, scores.get(curing(faults, but=fault))) for fault in faults
    )
    cured = curing(faults)
    return DiagnoseResult(
        subject=subject,
        objective=criterion.objective(pair).name,
        findings=findings,
        before=scores.get(UNCHANGED),
        after=scores.get(cured),
        switched_off=len(cured.by_name),
        quantizers=len(pair.twin.quantizers),
        excluded_nodes=tuple(dict.fromkeys(nodes_to_exclude(pair, faults))),
        ranges=tuple(_ranges(pair, found.suspects)),
        trials=found.runs,
        bisection=tuple(found.trials),
        curves=proof.curves,
        held_out=proof.held_out,
        in_sample=proof.in_sample,
        output=path,
        notices=tuple(notices),
        next_command=_next(subject, pair, findings, path, has_data=source is not None),
    )


@dataclass(frozen=True)
class _Proof:
    scores: Mapping[Recipe, Score] = field(default_factory=dict)
    curves: Mapping[str, Curve] = field(default_factory=dict)
    held_out: int = 0
    in_sample: bool = False


def _investigate(
    bench: Bench, parts: Split, memory: int, path: Path | None, *, curves: bool
) -> tuple[Report, _Proof]:
    """If the usual samples show nothing, look among more for the rare one that is ruined."""
    begin = partial(
        Investigation,
        bench.runtime,
        bench.pair,
        bench.objective,
        memory=memory,
        seed=bench.seed,
        progress=bench.progress,
    )
    found = begin().run(bench.fit, bench.batch)
    if not found.faults and (ruined := bench.ruined([*parts.report, *parts.pool])):
        bench, parts = replace(bench, fit=list(ruined)), Split((), (), list(ruined.values()), True)
        found = begin().run(bench.fit, bench.batch)
    found = _with_what_trials_miss(bench, found)
    return found, _prove(bench, found.faults, parts, path, curves=curves)


def _with_what_trials_miss(bench: Bench, found: Report) -> Report:
    runtime, pair = bench.runtime, bench.pair
    feeds = [pair.for_reference(case.feed) for case in bench.fit]
    if peaks := overflowing_tensors(runtime, pair, feeds[:OVERFLOW_SAMPLES]):
        evidence = Evidence(overflow_warning(peaks), {"peak": max(peaks.values())})
        fault = Fault(Cause.GRAPH_MISMATCH, evidence, tensors=tuple(peaks))
        found = replace(found, faults=[fault, *found.faults])
    if strayed := other_branches(runtime, pair, feeds):
        notice = (
            f"On {strayed} of {len(feeds)} samples the twin takes another branch of an If than the "
            "float model. Leave float all that its condition is computed from."
        )
        found = replace(found, notices=[*found.notices, notice])
    return found


def _prove(
    bench: Bench, faults: Sequence[Fault], parts: Split, path: Path | None, *, curves: bool
) -> _Proof:
    """Measure the model as it is, cured, and with each fault left in."""
    cured, feeds = curing(faults), bench.held_out(parts.report, 2 if bench.batch == 1 else None)
    recipes = [cured, UNCHANGED, *(curing(faults, but=fault) for fault in faults)]
    accuracies, count = bench.check(recipes, feeds, len(feeds), (cured, path) if path else None)
    scores = {recipe: Score.of(accuracy) for recipe, accuracy in accuracies.items()}
    return _Proof(scores, bench.curves(cured, feeds) if curves else {}, count, parts.in_sample)


def _finding(subject: Subject, pair: Pair, fault: Fault, uncured: Score | None) -> Finding:
    quantizers = fault.quantizers
    tensors = tuple(dict.fromkeys([*map(pair.float_name, quantizers), *fault.tensors]))
    places = [q.tensor for q in quantizers] + [
        pair.counterparts[n].name for n in fault.tensors if n in pair.counterparts
    ]
    inside = {pair.block_of.get(name) for name in places}
    blocks = tuple(block.label for block in pair.blocks if block in inside)
    return Finding(
        cause=fault.cause,
        tensors=tensors,
        blocks=blocks,
        explanation=fault.evidence.text,
        evidence=fault.evidence.numbers,
        picture=fault.evidence.picture,
        damage=fault.damage,
        by_task=fault.by_task,
        uncured=uncured
        if fault.quantizers and not fault.evidence.numbers.get("emulated")
        else None,
        cure=CURES[fault.cause],
        command=curing_command(subject, fault, tensors, blocks),
    )


def _ranges(pair: Pair, suspects: Iterable[Suspect]) -> Iterator[ActivationRange]:
    for suspect in suspects:
        least, most = suspect.spread.extremes
        cdf = tuple(
            round(x, 6) for x in accumulate(suspect.spread.histogram(least, most, CDF_BINS).shares)
        )
        low, high = suspect.encoding.bounds
        block, step = (
            pair.block_of[suspect.witness.tensor].label,
            suspect.encoding.step,
        )
        for quantizer in suspect.quantizers:
            yield ActivationRange(
                pair.float_name(quantizer), block, low, high, step, least, most, cdf
            )


def _next(
    subject: Subject, pair: Pair, findings: Sequence[Finding], path: Path | None, *, has_data: bool
) -> str:
    if not has_data:
        return subject.command("diagnose", "--data", "samples.npz")
    if path:
        return subject.command("trace", quantized=path)
    return findings[0].command if findings else subject.towards_engine(pair.twin)
