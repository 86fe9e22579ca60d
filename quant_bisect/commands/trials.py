"""What the commands that try recipes share: the cases to try them on, and the final check."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quant_bisect.data import Feed
from quant_bisect.graph.lowering import write
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import Recipe
from quant_bisect.metrics.objective import Objective
from quant_bisect.metrics.tokens import as_tokens
from quant_bisect.progress import Progress
from quant_bisect.runtime.reference import Accuracy, Answers, Case, measure_files
from quant_bisect.runtime.sessions import Runtime

TRIAL_TOKENS = 1024
MOST_IN_BATCH = 16


@dataclass(frozen=True)
class Score:
    """A file on held-out samples. Of several outputs, the worst."""

    cosine: float
    sqnr_db: float
    norm_ratio: float
    top1: float | None
    loss: float

    @classmethod
    def of(cls, accuracy: Accuracy) -> "Score":
        worst = accuracy.worst
        return cls(worst.cosine, worst.sqnr_db, worst.norm_ratio, worst.top1, accuracy.loss)


def draw_cases(
    answers: Answers, feeds: Sequence[Feed], *, least: int, batches: int
) -> tuple[int, list[Case]]:
    """The samples that a trial needs to see enough output tokens, and `batches` times as many."""
    cases = list(answers.cases(feeds[: least * batches]))
    output, layout = cases[0].reference.outputs[0], answers.pair.finals[0].layout
    tokens = math.prod(as_tokens(output, layout.axis).shape[:-1])
    batch = min(max(least, TRIAL_TOKENS // max(tokens, 1)), MOST_IN_BATCH)
    return batch, cases + list(answers.cases(feeds[len(cases) : batch * batches]))


def check_as_files(
    runtime: Runtime,
    pair: Pair,
    objective: Objective,
    recipes: Sequence[Recipe],
    cases: Iterable[Case],
    progress: Progress,
    keep: tuple[int, Path] | None = None,
) -> tuple[list[Accuracy], int]:
    """Save each recipe and measure the file. The one to `keep` is named once that has worked."""
    name, home = (keep[1].name, keep[1].parent) if keep else ("model.onnx", None)
    if home:
        home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=".qbisect-") as folder:
        files = [Path(folder, str(place), name) for place in range(len(recipes))]
        for recipe, file in zip(recipes, files, strict=True):
            write(pair.twin, recipe, file)
        if keep:
            runtime.open_file(files[keep[0]])  # Nothing is kept that would not load when deployed.
        measured = measure_files(runtime, pair, objective, files, cases, progress)
        if keep:
            for file in sorted(files[keep[0]].parent.iterdir(), reverse=True):
                file.replace(keep[1].with_name(file.name))
    return measured
