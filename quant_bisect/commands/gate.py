"""`qbisect gate`: may this quantized file be merged?"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

from quant_bisect.analysis.gate import baseline as baselines
from quant_bisect.analysis.gate.baseline import Baseline
from quant_bisect.analysis.gate.limits import Check, Limits
from quant_bisect.analysis.gate.scoring import Scoring
from quant_bisect.analysis.gate.tally import FEWEST_EMBEDDINGS, Task
from quant_bisect.analysis.verdict import HEALTHY_COSINE
from quant_bisect.calib.overflow import overflowing_tensors
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.criterion import LABELS_UNUSED, Criterion
from quant_bisect.commands.curves import Curve, trace_curve
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import (
    Subject,
    blind_spots,
    find_samples,
    open_pair,
    path_argument,
)
from quant_bisect.data.inputs import LABEL
from quant_bisect.data.python import Named
from quant_bisect.data.sources import Data, Samples
from quant_bisect.errors import InputError, listing, one_of, suggestion
from quant_bisect.files import StrPath, check_output, sha256
from quant_bisect.graph.model import Graph
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.selectors import select
from quant_bisect.metrics.custom import Function
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.objective import Distance
from quant_bisect.metrics.paired import FEWEST_SAMPLES
from quant_bisect.metrics.task import TaskScore
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.engines import open_engine
from quant_bisect.runtime.kernels import environment, integer_share
from quant_bisect.runtime.sessions import RunError, Runtime

_ENGINES = (".engine", ".plan", ".trt")


@dataclass(frozen=True)
class GateResult:
    subject: Subject
    passed: bool
    checks: tuple[Check, ...]
    objective: str
    loss: float
    """The mean distance: the MSE or KL, if that is the objective."""
    task: TaskScore | None
    samples: int
    left_out: int
    """Samples that the quantized model was fitted on."""
    damage_starts: str | None
    """On a failure, the block where the damage, or the new damage, starts."""
    changed_models: tuple[str, ...]
    """Of `float` and `quantized`, those that are not the baseline's files."""
    changed_environment: tuple[str, ...]
    curves: Mapping[str, Curve]
    baseline_cosines: Mapping[str, float]
    saved_baseline: Path | None
    notices: tuple[str, ...]
    next_command: str

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]


def gate(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    data: Data | None = None,
    samples: int | None = None,
    outputs: Sequence[str] = (),
    task: Task | str = Task.AUTO,
    pool: Pool | str = Pool.MEAN,
    objective: str | Function = "cosine",
    labels: StrPath | None = None,
    vocabulary: StrPath | None = None,
    blank: str | int | None = None,
    word_delimiter: str | None = None,
    metric: Function | str | None = None,
    limits: Mapping[str, Any] | None = None,
    baseline: StrPath | None = None,
    save_baseline: StrPath | None = None,
    regression: float = 2.0,
    provider: str | None = None,
    curves: bool = False,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> GateResult:
    """Judge the file as shipped, against the default limits as `limits` changes them.

    With a `baseline`, it must also be no worse than that; `regression` is the growth of the loss
    that must not go unseen. A pass costs one run of each model for each sample.
    `quantized` may be a TensorRT engine, if there is a GPU. `metric` is another name for an
    `objective` that is a function.
    """
    setup = Setup(**shared)
    task, pool = one_of(Task, task, "task"), one_of(Pool, pool, "pool")
    if not 1 < regression < 1e6:
        raise InputError(f"--regression is {regression}. Give a factor above 1, such as 2.")
    criterion = Criterion.of(_either(objective, metric), labels, vocabulary, blank, word_delimiter)
    engine = Path(quantized) if quantized and Path(quantized).suffix in _ENGINES else None
    reference, twin = (
        [read(Path(model))] * 2 if engine else open_pair(model, quantized, Path(workdir))
    )
    pair = pair_up(reference, twin, outputs)
    rules = Limits.parse(limits or {})
    by_block = _block_limits(pair, rules)
    source = _samples(reference, twin, data, samples, setup, criterion)
    subject = Subject.of(reference, twin, source, outputs, setup, criterion)
    if engine:
        _check_engine(engine, baseline or save_baseline or by_block or provider)
        if setup.scheduler is not None:
            raise InputError("An engine runs on this machine's GPU. Leave out --scheduler.")
        subject = replace(subject, quantized=engine, files=(*subject.files, engine))
    old = None if baseline is None else Baseline.load(Path(baseline))
    keep = None if save_baseline is None else Path(save_baseline)
    if keep:
        check_output(keep, subject.files, ".json")

    layouts = [task.reading(probe.layout) for probe in pair.finals]
    scoring = Scoring(pair, task, pool, criterion.objective(pair, layouts, pool))
    with setup.runtime(provider) as runtime, ExitStack() as opened:
        if engine:
            session = opened.enter_context(open_engine(engine, reference.outputs))
        else:
            session = runtime.open_file(twin.path)
        progress.stage("Running both models", source.count)
        scoring.run(runtime, session, source, old.traced if old else (), progress)
        scoring.finish(seed)
        found = _Evidence([*scoring.checks(rules), *_overflow(runtime, pair, scoring)], old)
        if old or keep:
            found = found.compared(_measure(runtime, pair, scoring, task, pool), regression)
        if not engine and (not found.passed or by_block or curves or keep):
            progress.stage("Tracing")
            found = found.traced(runtime, pair, scoring, by_block)

    saved = found.save(keep)
    notices = [] if engine else blind_spots(reference, twin)
    notices += _notices(scoring, task, spared=keep != saved, saved=saved is not None)
    return _result(subject, pair, scoring, found, saved, notices)


@dataclass(frozen=True)
class _Evidence:
    """The checks, and what a comparison and a trace add to them."""

    checks: Sequence[Check]
    old: Baseline | None
    new: Baseline | None = None
    curve: Curve = ()
    cliff: str | None = None

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def compared(self, new: Baseline, regression: float) -> "_Evidence":
        """A pass on too few samples would mean nothing, so it is an error."""
        against, needed = baselines.regressions(self.old, new, regression) if self.old else ([], 0)
        found = replace(self, checks=[*self.checks, *against], new=new)
        if needed and found.passed:
            raise InputError(
                f"There are too few samples to see a {regression:g}-fold loss: that takes about "
                f"{needed}. Make the baseline on more samples, or ask for less with --regression."
            )
        return found

    def traced(
        self, runtime: Runtime, pair: Pair, scoring: Scoring, limits: Mapping[str, float]
    ) -> "_Evidence":
        feeds, curve, cliff = scoring.traceable(worst=not (self.passed or self.new)), Curve(), None
        with suppress(RunError):
            curve, cliff = trace_curve(runtime, pair, feeds.values())
        limited = (probe for probe in curve if probe.label in limits)
        checks = [Check.at_least("cosine", p.label, p.cosine, limits[p.label]) for p in limited]
        blocks = {probe.label: 1 - probe.cosine for probe in curve}
        new = self.new and replace(self.new, traced=sorted(feeds), blocks=blocks)
        return _Evidence([*self.checks, *checks], self.old, new, curve, cliff)

    def save(self, path: Path | None) -> Path | None:
        """A failure never replaces a baseline."""
        if not (path and self.new) or (path.exists() and not self.passed):
            return None
        self.new.save(path)
        return path

    def damage_starts(self) -> str | None:
        failures = [check for check in self.checks if not check.passed]
        regressed = any(check.subject == "baseline" for check in failures)
        old, new = self.old, self.new
        start = baselines.first_new_damage(old, new) if old and new and regressed else None
        return start or _first_damage(self.curve, self.cliff, failures)


def _result(
    subject: Subject,
    pair: Pair,
    scoring: Scoring,
    found: _Evidence,
    saved: Path | None,
    notices: Sequence[str],
) -> GateResult:
    old, new, passed = found.old, found.new, found.passed
    models, around = baselines.differences(old, new) if old and new else ([], [])
    return GateResult(
        subject=subject,
        passed=passed,
        checks=tuple(found.checks),
        objective=scoring.objective.name,
        loss=fmean(scoring.losses().values()),
        task=scoring.task,
        samples=len(scoring.judged),
        left_out=len(scoring.read) - len(scoring.judged),
        damage_starts=found.damage_starts(),
        changed_models=tuple(models),
        changed_environment=tuple(around),
        curves={"now": found.curve} if found.curve else {},
        baseline_cosines={label: 1 - error for label, error in old.blocks.items()} if old else {},
        saved_baseline=saved,
        notices=tuple(notices),
        next_command=_next(subject, pair, saved, passed=passed),
    )


def _overflow(runtime: Runtime, pair: Pair, scoring: Scoring) -> Iterator[Check]:
    if peaks := overflowing_tensors(runtime, pair, [*scoring.traceable(worst=False).values()]):
        yield Check.up_to("tensors beyond FP16", "model", len(peaks), 0, listing(peaks, 1))


def _next(subject: Subject, pair: Pair, saved: Path | None, *, passed: bool) -> str:
    if saved and passed:
        return subject.command("gate", "--baseline", path_argument(saved))
    if subject.quantized.suffix not in _ENGINES:
        return subject.towards_engine(pair.twin) if passed else subject.command("diagnose")
    if passed:
        return shlex.join(["trtexec", f"--loadEngine={subject.quantized}"])
    return subject.command("fix", "--target", "tensorrt", quantized=subject.model)


def _check_engine(engine: Path, inner_option: object) -> None:
    if not engine.is_file():
        raise InputError(f"{engine} does not exist. Build it first: qbisect build")
    if inner_option:
        raise InputError(
            f"{engine} is judged by its outputs alone. Leave out baselines, limits on blocks and "
            "--provider, or gate the ONNX file that it was built from."
        )


def _either(objective: str | Function, metric: Function | str | None) -> str | Function:
    if isinstance(metric, str) and not Named.parse(metric):
        raise InputError(f"The metric {metric} is not file.py:function. See --objective.")
    if metric is not None and objective not in (Distance.COSINE, metric):
        raise InputError("--metric and --objective both say what is judged. Give one of them.")
    return objective if metric is None else metric


def _samples(
    reference: Graph,
    twin: Graph,
    data: Data | None,
    limit: int | None,
    setup: Setup,
    criterion: Criterion,
) -> Samples:
    """Labels of any kind are read, so that those of no use can be pointed out."""
    if source := find_samples(reference, data, limit, setup, replace(criterion, label=LABEL)):
        return source
    subject = Subject(reference.path, twin.path, None, flags=setup.flags, judging=criterion.options)
    command = subject.command("gate", "--data", "samples.npz")
    raise InputError(f"A gate needs real samples. Run: {command}")


def _block_limits(pair: Pair, limits: Limits) -> dict[str, float]:
    """A limit on something that does not exist would pass for ever, so it is an error."""
    known = [*pair.outputs, *pair.discrete_outputs]
    for name in limits.outputs:
        if name not in known:
            raise InputError(
                f"[gate.outputs.{name}] names no scored output. {suggestion(name, known)}"
            )
    found = {}
    for selector, limit in limits.blocks.items():
        if not (blocks := select(pair, selector).blocks):
            raise InputError(f"[gate.blocks.{selector}] names tensors. Name blocks, such as L0.")
        found.update(dict.fromkeys((block.label for block in blocks), limit))
    return found


def _scored(pair: Pair, task: Task, pool: Pool, distance: Distance) -> str:
    places = listing(pair.reference.graph.outputs.index(name) for name in pair.outputs)
    pooled = f" with {pool} pooling" * (task is Task.EMBEDDING)
    return f"outputs {places} as {task}{pooled}" + f" by {distance}" * (
        distance is not Distance.COSINE
    )


def _measure(runtime: Runtime, pair: Pair, scoring: Scoring, task: Task, pool: Pool) -> Baseline:
    """All of a baseline but its trace."""
    graphs = {"float": pair.reference.graph, "quantized": pair.twin}
    return Baseline(
        models={name: " ".join(map(sha256, g.storage.files)) for name, g in graphs.items()},
        environment=environment(runtime),
        data=baselines.data_hash(scoring.read),
        samples=len(scoring.read),
        scored=_scored(pair, task, pool, scoring.objective.distance),
        integer_share=round(integer_share(runtime, pair.twin_flow), 4),
        traced=(),
        blocks={},
        losses=scoring.losses(),
    )


def _first_damage(curve: Curve, cliff: str | None, failures: Sequence[Check]) -> str | None:
    """The cliff, or else the first block that is under its limit, or not healthy, or an output."""
    subjects = [check.subject for check in failures if check.subject != "baseline"]
    if not subjects:
        return None
    limited = (p for p in curve if p.label in subjects)
    unhealthy = (p for p in curve if not p.cosine >= HEALTHY_COSINE)
    outputs = (p for p in reversed(curve) if p.tensor in subjects)
    return cliff or next((p.label for p in chain(limited, unhealthy, outputs, curve[-1:])), None)


def _notices(scoring: Scoring, task: Task, *, spared: bool, saved: bool) -> Iterator[str]:
    if scoring.labelled and not scoring.task:
        yield LABELS_UNUSED
    if task is Task.EMBEDDING and not scoring.tallies[0].has_neighbours:
        yield f"Neighbours were not compared, since that takes {FEWEST_EMBEDDINGS} embeddings."
    if spared:
        yield "The baseline was not replaced, as the gate failed. Delete it to accept this model."
    if saved and len(scoring.judged) < FEWEST_SAMPLES:
        yield f"A comparison with this baseline will need at least {FEWEST_SAMPLES} samples."
