"""What a repaired model has to reach."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from quant_bisect.analysis.gate.limits import Limits, OutputLimits
from quant_bisect.analysis.gate.scoring import Scoring
from quant_bisect.errors import InputError

MARGIN = 0.2
"""The share of the allowed error that is kept in hand when choosing, for other samples' sake."""


@dataclass(frozen=True)
class Goal:
    """With neither figure, it is to pass the default gate."""

    min_cosine: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if self.min_cosine is not None and not 0 < self.min_cosine <= 1:
            raise InputError(f"--min-cosine is {self.min_cosine}. Give it up to 1, as in 0.995.")
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(
                f"--max-drop is {self.max_drop}. Give points of the metric, as in 0.5."
            )

    def __str__(self) -> str:
        cosine = [f"a cosine of {self.min_cosine:g}"] if self.min_cosine else []
        drop = [] if self.max_drop is None else [f"at most {self.max_drop:g} points lost"]
        return " and ".join([*cosine, *drop]) or "the default gate"

    @property
    def given(self) -> bool:
        return self != Goal()

    def misses(self, scoring: Scoring, margin: float = 0.0) -> Iterator[str]:
        def raised(cosine: float) -> float:
            return cosine + margin * (1 - cosine)

        usual = OutputLimits()
        limits = replace(
            usual,
            min_cosine=raised(usual.min_cosine),
            min_centred_cosine=raised(usual.min_centred_cosine),
        )
        for check in scoring.checks(Limits(limits)):
            if not check.passed and (not self.given or check.name == "samples not finite"):
                yield f"{check.name} {check.value:.4g}, against {check.limit:g}"
        accuracy = scoring.accuracy()
        if self.min_cosine:
            cosine = min(min(x.cosine, x.pooled_cosine) for x in accuracy.outputs)
            if not cosine >= raised(self.min_cosine):
                yield f"cosine {cosine:.6f}"
        task = accuracy.task
        if (
            self.max_drop is not None
            and task
            and not task.drop <= (1 - margin) * self.max_drop + 1e-9
        ):
            yield f"{task.drop:.2f} points of {task.name} lost"
