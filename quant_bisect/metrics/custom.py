"""The user's own function as a task metric."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array
from quant_bisect.metrics.task import Mark, Rate, Reference

Function = Callable[[Mapping[str, Array], Any], Any]
"""One sample's outputs and label to a score from 0 to 1, or to a score and its weight.

Higher is better, unless the function has an attribute `lower_is_better` that is true.
"""


class Custom(Rate):
    needs = "a finite score of the float model, with a weight above zero"

    def __init__(self, function: Function, outputs: Sequence[str]) -> None:
        self._function, self._outputs = function, outputs
        self.name = getattr(function, "__name__", type(function).__name__)
        self.higher_is_better = not getattr(function, "lower_is_better", False)

    def can_read(self, reference: Reference, outputs: Sequence[Array]) -> bool:
        """Shapes may differ, as they do between lists of detections."""
        return not any(np.isnan(output).any() for output in outputs[: len(reference.outputs)])

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        """The function gets copies, since what it is given may be scored again."""
        named = {name: np.array(x) for name, x in zip(self._outputs, outputs, strict=True)}
        label = reference.label
        given = None if label is None else label.item() if label.size == 1 else label.copy()
        score, weight = self._parsed(self._function(named, given))
        return weight * (1 - score if self.higher_is_better else score), weight

    def ruined(self, exact: Mark) -> Mark:
        """Never better than the float model, even if its score is out of range."""
        errors, weight = exact
        return weight * max(1, math.ceil(errors / weight)) if weight else 0.0, weight

    def _parsed(self, result: Any) -> tuple[float, float]:
        try:
            parts = result if isinstance(result, tuple) else (result, 1)
            score, weight = (float(np.asarray(part).item()) for part in parts)
            if not 0 <= weight < math.inf:
                raise ValueError(weight)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{self.name} returned {result!r:.60}. Return a score, or a score and its weight."
            ) from error
        return score, weight
