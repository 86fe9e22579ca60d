"""`qbisect gate`: may this quantized file be merged?"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from quant_bisect.analysis.gate import baseline as baselines
from quant_bisect.analysis.gate.baseline import Baseline
from quant_bisect.analysis.gate.limits import Check, Limits
from quant_bisect.analysis.gate.scoring import Metric, Scoring
from quant_bisect.analysis.gate.tally import FEWEST_EMBEDDINGS, Task
from quant_bisect.analysis.verdict import HEALTHY_COSINE
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.curves import Curve, trace_curve
from quant_bisect.commands.subject import WEIGHTS_UNSEEN, Subject, find_samples, open_pair
from quant_bisect.data.python import load_metric
from quant_bisect.data.sources import Data
from quant_bisect.errors import InputError, listing, one_of, suggestion
from quant_bisect.files import StrPath, check_output, sha256
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.selectors import select
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.paired import FEWEST_SAMPLES
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.kernels import environment, integer_share
from quant_bisect.runtime.sessions import RunError, Runtime


@dataclass(frozen=True)
class GateResult:
    subject: Subject
    passed: bool
    checks: tuple[Check, ...]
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
    metric: Metric | str | None = None,
    limits: Mapping[str, Any] | None = None,
    baseline: StrPath | None = None,
    save_baseline: StrPath | None = None,
    regression: float = 2.0,
    curves: bool = False,
    threads: int | None = None,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
) -> GateResult:
    """Judge the file as shipped, against the default limits as `limits` changes them.

    With a `baseline`, it must also be no worse than that; `regression` is the growth of the loss
    that must not go unseen. A pass costs one run of each model for each sample.
    """
    task, pool = one_of(Task, task, "task"), one_of(Pool, pool, "pool")
    if not 1 < regression < 1e6:
        raise InputError(f"--regression is {regression}. Give a factor above 1, such as 2.")
    reference, twin = open_pair(model, quantized, Path(workdir))
    pair = pair_up(reference, twin, outputs)
    rules = Limits.parse(limits or {})
    by_block = _block_limits(pair, rules)
    source = find_samples(reference, data, samples, labels=True)
    if source is None:
        command = Subject(reference.path, twin.path, None).command("gate", "--data", "samples.npz")
        raise InputError(f"A gate needs real samples. Run: {command}")
    subject = Subject.of(reference, twin, source, outputs)
    old = None if baseline is None else Baseline.load(Path(baseline))
    if save_baseline is not None:
        check_output(Path(save_baseline), subject.files, ".json")

    scoring = Scoring(pair, task, pool, load_metric(metric) if isinstance(metric, str) else metric)
    with Runtime(threads) as runtime:
        progress.stage("Running both models", source.count)
        scoring.run(runtime, source, old.traced if old else (), progress)
        checks, curve, cliff, needed = list(scoring.checks(rules)), Curve(), None, 0
        compared = old is not None or save_baseline is not None
        new = _measure(runtime, pair, scoring, _scored(pair, task, pool)) if compared else None
        if old and new:
            against, needed = baselines.regressions(old, new, regression)
            checks += against
        failed = not all(check.passed for check in checks)
        if needed and not failed:
            raise InputError(
                f"There are too few samples to see a {regression:g}-fold loss: that takes about "
                f"{needed}. Make the baseline on more samples, or ask for less with --regression."
            )
        traced = scoring.traceable(worst=failed and not compared)
        if failed or by_block or curves or save_baseline is not None:
            progress.stage("Tracing")
            with suppress(RunError):
                curve, cliff = trace_curve(runtime, pair, traced.values())

    checks += [
        Check.at_least("cosine", p.label, p.cosine, by_block[p.label])
        for p in curve
        if p.label in by_block
    ]
    passed = all(check.passed for check in checks)
    new = new and replace(new, traced=sorted(traced), blocks={p.label: 1 - p.cosine for p in curve})
    regressed = any(check.subject == "baseline" and not check.passed for check in checks)
    saved = None if save_baseline is None else Path(save_baseline)
    spared = saved is not None and not passed and saved.exists()
    saved = None if spared else saved
    if new and saved:
        new.save(saved)
    models, around = baselines.differences(old, new) if old and new else ([], [])
    start = baselines.first_new_damage(old, new) if old and new and regressed else None
    notices = [WEIGHTS_UNSEEN.format(reference.path)] if twin is reference else []
    notices += _notices(scoring, task, spared=spared, saved=saved is not None)
    return GateResult(
        subject=subject,
        passed=passed,
        checks=tuple(checks),
        samples=len(scoring.judged),
        left_out=len(scoring.read) - len(scoring.judged),
        damage_starts=start or _first_damage(curve, cliff, [c for c in checks if not c.passed]),
        changed_models=tuple(models),
        changed_environment=tuple(around),
        curves={"now": curve} if curve else {},
        baseline_cosines={label: 1 - error for label, error in old.blocks.items()} if old else {},
        saved_baseline=saved,
        notices=tuple(notices),
        next_command=subject.towards_engine(pair.twin) if passed else subject.command("diagnose"),
    )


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


def _scored(pair: Pair, task: Task, pool: Pool) -> str:
    places = listing(pair.reference.graph.outputs.index(name) for name in pair.outputs)
    return f"outputs {places} as {task}" + f" with {pool} pooling" * (task is Task.EMBEDDING)


def _measure(runtime: Runtime, pair: Pair, scoring: Scoring, scored: str) -> Baseline:
    """All of a baseline but its trace."""
    graphs = {"float": pair.reference.graph, "quantized": pair.twin}
    return Baseline(
        models={name: " ".join(map(sha256, g.storage.files)) for name, g in graphs.items()},
        environment=environment(),
        data=baselines.data_hash(scoring.read),
        samples=len(scoring.read),
        scored=scored,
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
    if scoring.labelled and not scoring.scored_task:
        yield "The labels were not used: they are not a class for each row of logits. See --metric."
    if task is Task.EMBEDDING and not scoring.tallies[0].has_neighbours:
        yield f"Neighbours were not compared, since that takes {FEWEST_EMBEDDINGS} embeddings."
    if spared:
        yield "The baseline was not replaced, as the gate failed. Delete it to accept this model."
    if saved and len(scoring.judged) < FEWEST_SAMPLES:
        yield f"A comparison with this baseline will need at least {FEWEST_SAMPLES} samples."
