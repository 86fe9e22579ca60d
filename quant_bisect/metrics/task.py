"""What every task metric is: a small mark for each sample, and an error for a set of marks.

Corpus WER, mAP and EER are no mean over samples. So a set's error is a function of how often each
sample counts, and that one function gives the figure, each sample's share of it, and its interval.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import as_tokens

TOLERATED_DROP = 3.0

Mark = tuple[Any, Any]
"""All that is kept of a sample: what the model earned, and what that is held against."""
SetError = Callable[[Array], float]
"""From a count for each sample to the error, which is NaN if those samples do not define it."""


@dataclass(frozen=True, eq=False)
class Reference:
    """What the float model gave for one sample, and the sample's label."""

    outputs: Sequence[Array]
    keys: Array | None = None
    discrete: Sequence[Array] = ()
    """The outputs that are not floating-point."""
    label: Array | None = None


@dataclass(frozen=True)
class Head:
    """The output that a metric reads."""

    name: str
    place: int
    axis: int

    def tokens(self, outputs: Sequence[Array]) -> Array:
        return as_tokens(outputs[self.place], self.axis)


class TaskMetric(ABC):
    """An error is a share, lower being better. An accuracy is one minus its error."""

    name: str
    higher_is_better: bool
    resamples: ClassVar[int]
    most_samples: ClassVar[int | None] = None
    """Of a stream, if the marks are large."""
    ranks: ClassVar[bool] = False
    """Whether it holds samples against each other, and so needs many at once."""
    needs: ClassVar[str] = "a sample with a label"

    @abstractmethod
    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        """`outputs` are the scored ones, and then the discrete ones."""

    @abstractmethod
    def ruined(self, exact: Mark) -> Mark:
        """The mark of a run that failed, given the float model's."""

    @abstractmethod
    def over(self, marks: Sequence[Mark]) -> SetError: ...

    def can_read(self, reference: Reference, outputs: Sequence[Array]) -> bool:
        pairs = zip(reference.outputs, outputs, strict=False)
        return all(a.shape == b.shape and not np.isnan(b).any() for a, b in pairs)

    def counted(self, marks: Sequence[Mark]) -> int:
        """How many of these samples have a say."""
        return len(marks)

    def error(self, marks: Sequence[Mark]) -> float:
        return self.over(marks)(np.ones(len(marks)))

    def shares(self, marks: Sequence[Mark]) -> Array:
        """A term for each sample, whose mean is the set's error and whose spread is its noise.

        These are the jackknife's pseudo-values. Of a plain mean, they are the samples' own errors.
        """
        error, count = self.over(marks), len(marks)
        whole = error(np.ones(count))
        without = np.array([error(np.arange(count) != left) for left in range(count)])
        without = np.where(np.isnan(without), whole, without)
        return np.asarray(whole + (count - 1) * (without.mean() - without))

    def points(self, error: float) -> float:
        return 100 * (1 - error if self.higher_is_better else error)


class Rate(TaskMetric):
    """A mark is a number of errors and of chances to err. The error is the ratio of their sums."""

    resamples = 2000

    def ruined(self, exact: Mark) -> Mark:
        return max(exact), exact[1]

    def counted(self, marks: Sequence[Mark]) -> int:
        return sum(chances > 0 for _, chances in marks)

    def over(self, marks: Sequence[Mark]) -> SetError:
        errors, chances = np.array(marks, dtype=float).T
        return lambda counts: float(counts @ errors / n) if (n := counts @ chances) else np.nan


@dataclass(frozen=True)
class TaskScore:
    """A model's task metric, in points from 0 to 100. Intervals are 95%, and paired."""

    name: str
    samples: int
    float_model: float
    value: float
    drop: float
    """Points lost against the float model, whichever way the metric points."""
    drop_interval: tuple[float, float]
    gain: float | None = None
    """Points won against the twin as it was, if this is an edit of it."""
    gain_interval: tuple[float, float] | None = None

    @property
    def harmed(self) -> bool:
        """Whether it lost more than is usually tolerated, and more than chance explains."""
        return self.drop > TOLERATED_DROP and self.drop_interval[0] > 0


class MarkBook:
    """The marks of the float model and of some others, as samples stream by."""

    def __init__(self, metric: TaskMetric | None) -> None:
        self._metric = metric
        self._rows: list[Sequence[Mark]] = []

    def add(self, marks: Sequence[Mark]) -> None:
        """One sample's: the float model's first."""
        if self._metric and len(self._rows) != self._metric.most_samples:
            self._rows.append(marks)

    def scores(self, seed: int, before: int | None = None) -> list[TaskScore]:
        """For each of the others; or none, if these samples do not define the metric.

        Gains are against the one at `before`. Every model is scored on the same resamples.
        """
        metric, count = self._metric, len(self._rows)
        if metric is None or not count:
            return []
        models = [metric.over(marks) for marks in zip(*self._rows, strict=True)]
        whole = [error(np.ones(count)) for error in models]
        if np.isnan(whole[0]):
            return []
        counted = metric.counted([marks[0] for marks in self._rows])
        rng = np.random.default_rng(seed)
        draws = (rng.integers(count, size=count) for _ in range(metric.resamples))
        counts = (np.bincount(draw, minlength=count) for draw in draws)
        resampled = np.array([[error(times) for error in models] for times in counts])
        resampled = resampled[~np.isnan(resampled[:, 0])]

        def excess(a: int, b: int) -> tuple[float, tuple[float, float]]:
            low, high = np.quantile(100 * (resampled[:, a] - resampled[:, b]), [0.025, 0.975])
            return 100 * (whole[a] - whole[b]), (float(low), float(high))

        def score(model: int) -> TaskScore:
            gain = (
                (None, None) if before is None or before + 1 == model else excess(before + 1, model)
            )
            figures = metric.points(whole[0]), metric.points(whole[model])
            return TaskScore(metric.name, counted, *figures, *excess(model, 0), *gain)

        return [score(model) for model in range(1, len(models))]
