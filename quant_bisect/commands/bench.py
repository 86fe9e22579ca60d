"""What the commands that try recipes share: the cases to try them on, and the final check."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from quant_bisect.commands.criterion import UNLABELLED, Criterion
from quant_bisect.commands.curves import Curve, trace_curve
from quant_bisect.data import Feed
from quant_bisect.data.split import Split, fingerprint
from quant_bisect.files import staged
from quant_bisect.graph.lowering import write
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.objective import Objective
from quant_bisect.metrics.task import TaskScore
from quant_bisect.metrics.tokens import as_tokens
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import router
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Accuracy, Answers, Case, measure_files, open_somehow
from quant_bisect.runtime.sessions import Runtime

TRIAL_TOKENS = 1024
LEAST_FOR_TASK, MOST_IN_BATCH = 4, 16
RUINED_LOSS = 0.25


@dataclass(frozen=True)
class Score:
    """A file on held-out samples. Of several outputs, the worst."""

    cosine: float
    sqnr_db: float
    norm_ratio: float
    top1: float | None
    loss: float
    task: TaskScore | None = field(default=None, kw_only=True)
    """With labels: the task metric, and in `drop` the points lost against the float model."""

    @classmethod
    def of(cls, accuracy: Accuracy) -> Score:
        worst = accuracy.worst
        figures = worst.cosine, worst.sqnr_db, worst.norm_ratio, worst.top1
        return cls(*figures, accuracy.loss, task=accuracy.task)


def by_branch(runtime: Runtime, pair: Pair, parts: Split) -> Split:
    """The samples in an order in which the first few take every branch that any of them does."""
    return parts.alternating(router(runtime, pair.reference.graph))


@dataclass(frozen=True)
class Bench:
    runtime: Runtime
    pair: Pair
    objective: Objective
    batch: int
    """How many samples a trial needs, to see enough output tokens."""
    fit: Sequence[Case]
    choose: Sequence[Case]
    progress: Progress
    seed: int = 0
    also_fitted: Sequence[Feed] = ()
    """Samples that gave only statistics."""

    @classmethod
    def set_up(
        cls,
        runtime: Runtime,
        pair: Pair,
        fit: Sequence[Feed],
        choose: Sequence[Feed],
        *,
        least: int,
        batches: int,
        progress: Progress,
        criterion: Criterion = UNLABELLED,
        seed: int = 0,
    ) -> Bench:
        """Run the float model on that many `batches` of the samples, of at `least` this size."""
        progress.stage("Running the float model")
        answers, objective = Answers(runtime, pair), criterion.objective(pair)
        if objective.metric and objective.by_task:
            least = max(least, MOST_IN_BATCH if objective.metric.ranks else LEAST_FOR_TASK)
        cases = list(answers.cases(fit[: least * batches]))
        tokens = as_tokens(cases[0].reference.outputs[0], pair.finals[0].layout.axis)
        batch = min(max(least, TRIAL_TOKENS // max(math.prod(tokens.shape[:-1]), 1)), MOST_IN_BATCH)
        cases += answers.cases(fit[len(cases) : batch * batches])
        others = cases if choose is fit else list(answers.cases(choose[: 3 * batch]))
        objective = objective.scaled_to([case.reference for case in cases])
        used = dict.fromkeys(case.reference for case in (*cases, *others))
        objective.check(list(used), f"the {len(used)} samples that are fitted on")
        return cls(runtime, pair, objective, batch, cases, others, progress, seed)

    def held_out(self, feeds: Sequence[Feed], enough: int | None = None) -> Sequence[Feed]:
        """Those to report on. A task metric is noisier than a distance, and takes them all."""
        return feeds if self.objective.by_task else feeds[: enough or 4 * self.batch]

    @cached_property
    def fingerprints(self) -> list[str]:
        """Of the samples that a result depends on."""
        feeds = [case.feed for case in (*self.fit, *self.choose)]
        return sorted({*map(fingerprint, [*feeds, *map(self.pair.for_twin, self.also_fitted)])})

    def ruined(self, feeds: Sequence[Feed]) -> dict[Case, Feed]:
        """Up to a batch of the samples on which the twin fails outright, among a bounded number."""
        feeds = feeds[: 12 * self.batch if self.batch > 1 else 6]
        self.progress.stage("Looking for rare failures", len(feeds))
        answers, evaluator = (
            Answers(self.runtime, self.pair),
            Evaluator(self.runtime, self.pair, self.objective.smooth, 0),
        )

        def judge(feed: Feed) -> Case | None:
            case = answers.case(feed)
            loss = self.objective.loss(case.reference, evaluator.outputs(UNCHANGED, case))
            self.progress.advance()
            return case if loss > RUINED_LOSS else None

        found = zip(self.runtime.map(judge, feeds), feeds, strict=True)
        return dict(islice(((case, feed) for case, feed in found if case), self.batch))

    def check(
        self,
        recipes: Sequence[Recipe],
        feeds: Iterable[Feed],
        count: int | None,
        keep: tuple[Recipe, Path] | None,
    ) -> tuple[dict[Recipe, Accuracy], int]:
        """Save each recipe and measure the file. The one to `keep` is named if that works."""
        self.progress.stage("Checking the saved file on held-out samples", count)
        runtime, pair = self.runtime, self.pair
        with tempfile.TemporaryDirectory() as folder, ExitStack() as saving:
            files = {recipe: Path(folder, f"{n}.onnx") for n, recipe in enumerate(recipes)}
            if keep:
                files[keep[0]] = saving.enter_context(staged(keep[1]))
            for recipe, file in files.items():
                write(pair.twin, recipe, file, fitted_on=self.fingerprints if recipe.edits else ())
            kept = files[keep[0]] if keep else None  # Nothing is kept that cannot be deployed.
            sessions = [
                runtime.open_file(file) if file is kept else open_somehow(runtime, file)
                for file in files.values()
            ]
            cases = Answers(runtime, pair).cases(feeds)
            before = list(files).index(UNCHANGED) if UNCHANGED in files else None
            found, count = measure_files(
                runtime,
                pair,
                self.objective,
                sessions,
                cases,
                self.progress,
                before=before,
                seed=self.seed,
            )
        return dict(zip(files, found, strict=True)), count

    def curves(self, recipe: Recipe, feeds: Sequence[Feed]) -> dict[str, Curve]:
        """A trace before the recipe and, if it changes anything, after."""
        self.progress.stage("Tracing")
        feeds = feeds[: self.batch]
        recipes = {"before": None, "after": recipe} if recipe.edits else {"before": None}
        return {
            name: trace_curve(self.runtime, self.pair, feeds, r)[0] for name, r in recipes.items()
        }
