"""A model's outputs to one number, lower being better."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.slices import Slice, small_slices
from quant_bisect.metrics.task import Mark, Reference, TaskMetric
from quant_bisect.metrics.tokens import MASK_FILL, as_tokens, compare, inner, unpadded

WORST_LOSS = 2.0
WORST_DIVERGENCE = 1e12
"""MSE and KL have no bound of their own."""
TIE_BREAK = 1e-6
"""The weight of the distance beside a task metric: less than one word in half a million."""
_LEAST_PROBABILITY = 1e-8


class Distance(StrEnum):
    COSINE = "cosine"
    MSE = "mse"
    KL = "kl"


@dataclass(frozen=True)
class Layout:
    """How to read a tensor."""

    axis: int = -1
    logits: bool = False
    floor: float = 0.0
    """The usual energy of a row of logits. Rows near zero would otherwise rule the loss."""
    slices: tuple[Slice, ...] = ()
    power: float = 1.0
    """The usual mean square, which is the unit of the MSE."""

    def similarity(
        self,
        reference: Array,
        actual: Array,
        keys: Array | None,
        sample: int,
        *,
        per_channel: bool = False,
    ) -> Similarity:
        tokens = compare(reference, actual, self.axis, keys, per_channel=per_channel)
        if not self.logits:
            return Similarity.of(tokens, sample)
        a, b = as_tokens(reference, self.axis), as_tokens(actual, self.axis)
        if a.shape[-1] < 2:
            return Similarity.of(tokens, sample)
        possible = a > -MASK_FILL
        centred = compare(_centred(a, possible), _centred(b, possible), keys=keys)
        flipped = (a.argmax(axis=-1) != b.argmax(axis=-1)) | np.isnan(b).any(axis=-1)
        found = Similarity.of(tokens, sample, flipped[centred.counted])
        return replace(found, centred=Similarity.of(centred, sample))

    def loss(self, reference: Array, actual: Array, keys: Array | None) -> float:
        """The largest distance: by token, as a whole, or in a slice of small values.

        Logits are also judged as probabilities, where an offset that all classes share cannot
        hide a changed decision.
        """
        if reference.shape != actual.shape:
            return WORST_LOSS
        if not reference.size:
            return 0.0
        a, b = as_tokens(reference, self.axis), as_tokens(actual, self.axis)
        tokens = compare(a, b, keys=keys)
        loss = max(tokens.distance(self.floor), tokens.pooled().distance(self.floor))
        if parts := [part for part in self.slices if part.fits(reference)]:
            return max(loss, *(part.distance(part.compare(reference, actual)) for part in parts))
        if self.logits:
            return (loss + compare(_softmax(a), _softmax(b), keys=keys).distance()) / 2
        return loss

    def squared_error(self, reference: Array, actual: Array, keys: Array | None) -> float:
        tokens = compare(reference, actual, self.axis, keys)
        width: int = reference.size // tokens.noise.size
        return _mean(tokens.noise[tokens.counted]) / width / self.power

    def divergence(self, reference: Array, actual: Array, keys: Array | None) -> float:
        """KL(float || twin) of the mean token, in nats. Probabilities are taken as they are."""
        a, b = (as_tokens(x, self.axis).astype(np.float64) for x in (reference, actual))
        if a.min() >= 0 and a.shape[-1] > 1 and np.allclose(a.sum(axis=-1), 1, atol=1e-2):
            a, b = (np.log(np.maximum(x, _LEAST_PROBABILITY)) for x in (a, b))
        if a.shape[-1] == 1:
            a, b = (np.concatenate([np.zeros_like(x), x], axis=-1) for x in (a, b))
        p, q = _log_softmax(a), _log_softmax(b)
        with np.errstate(all="ignore"):
            each = np.sum(np.exp(p) * (p - q), axis=-1, where=np.exp(p) > 0)
        return _mean(each[unpadded(keys, each.shape)].clip(0))

    def distance(
        self, kind: Distance, reference: Array, actual: Array, keys: Array | None
    ) -> float:
        if kind is Distance.COSINE:
            return self.loss(reference, actual, keys)
        if reference.shape != actual.shape:
            return WORST_DIVERGENCE
        measure = self.squared_error if kind is Distance.MSE else self.divergence
        found = measure(reference, actual, keys) if reference.size else 0.0
        return float(np.fmin(found, WORST_DIVERGENCE))


class Judgement(NamedTuple):
    """All that is kept of one run on one sample."""

    distance: float
    mark: Mark | None


class Losses(NamedTuple):
    """An objective and its two parts, each with a last axis of samples."""

    drops: Array
    """Their mean is what the task metric lost against the float model, as a share."""
    distances: Array
    total: Array

    def row(self, index: int) -> "Losses":
        return Losses(*(part[index] for part in self))


@dataclass(frozen=True)
class Objective:
    """A distance from the float model, each scored output weighing the same; and a task metric.

    If `by_task`, the objective is what that metric loses, and the distance only breaks its ties.
    Otherwise the metric is only reported.
    """

    layouts: Sequence[Layout]
    distance: Distance = Distance.COSINE
    metric: TaskMetric | None = None
    by_task: bool = False
    _exact: WeakKeyDictionary[Reference, Mark] = field(
        default_factory=WeakKeyDictionary, repr=False, compare=False
    )

    @property
    def name(self) -> str:
        return self.metric.name if self.metric and self.by_task else self.distance.value

    @property
    def smooth(self) -> "Objective":
        """The distance alone."""
        return replace(self, by_task=False)

    def scaled_to(self, references: Sequence[Reference]) -> "Objective":
        """With what some samples show of each output: its usual size, and its small slices."""

        def scaled(place: int, layout: Layout) -> Layout:
            outputs = [reference.outputs[place] for reference in references]
            floor = _usual_energy(outputs, layout.axis) if layout.logits else 0.0
            return replace(layout, floor=floor, slices=small_slices(outputs), power=_power(outputs))

        layouts = [scaled(place, layout) for place, layout in enumerate(self.layouts)]
        return replace(self, layouts=layouts)

    def loss(self, reference: Reference, outputs: Sequence[Array]) -> float:
        """One sample's distance. Discrete outputs may follow the scored ones."""
        scored = zip(self.layouts, reference.outputs, outputs, strict=False)
        return float(
            np.mean([x.distance(self.distance, a, b, reference.keys) for x, a, b in scored])
        )

    def judge(self, reference: Reference, outputs: Sequence[Array]) -> Judgement:
        """What `losses` needs of one run."""
        mark = self.marks(reference, outputs)[1] if self.by_task else None
        return Judgement(self.loss(reference, outputs), mark)

    def losses(
        self, references: Sequence[Reference], judged: Sequence[Sequence[Judgement]]
    ) -> Losses:
        """A row for each model that was judged on these samples. If they do not define the metric,
        as when no two have the same speaker, the distance decides."""
        shape = len(judged), len(references)
        distances = np.reshape([[one.distance for one in row] for row in judged], shape)
        if not (self.metric and self.by_task and distances.size):
            return Losses(np.zeros(shape), distances, distances)
        exact = self.metric.shares([self.marks(reference)[0] for reference in references])
        shares = [self.metric.shares([one.mark for one in row if one.mark]) for row in judged]
        drops = np.nan_to_num(shares - exact).round(12)
        return Losses(drops, distances, drops + TIE_BREAK * distances)

    def marks(self, reference: Reference, *runs: Sequence[Array]) -> list[Mark]:
        """The float model's, which is worked out once, and then that of each run."""
        metric = self.metric
        if metric is None:
            return []
        if (exact := self._exact.get(reference)) is None:
            exact = metric.mark(reference, [*reference.outputs, *reference.discrete])
            if not np.isfinite(exact[0]).all():
                raise self.undefined("a sample")
            self._exact[reference] = exact

        def mark(outputs: Sequence[Array]) -> Mark:
            found = metric.can_read(reference, outputs) and metric.mark(reference, outputs)
            return found if found and np.isfinite(found[0]).all() else metric.ruined(exact)

        return [exact, *map(mark, runs)]

    def check(self, references: Sequence[Reference], what: str) -> None:
        """Refuse labels that the task metric cannot use."""
        marks = (self.marks(reference)[0] for reference in references)
        if self.metric and self.by_task and np.isnan(self.metric.error(list(marks))):
            raise self.undefined(what)

    def undefined(self, what: str) -> InputError:
        assert self.metric
        return InputError(
            f"{self.metric.name} is not defined on {what}: it takes {self.metric.needs}. "
            "Check the labels, or give more samples."
        )

    def similarities(
        self, reference: Reference, outputs: Sequence[Array], sample: int
    ) -> list[Similarity]:
        scored = zip(self.layouts, reference.outputs, outputs, strict=False)
        return [
            layout.similarity(a, b if a.shape == b.shape else a * np.nan, reference.keys, sample)
            for layout, a, b in scored
        ]


def _mean(values: Array) -> float:
    return float(values.mean()) if values.size else 0.0


def _power(outputs: Sequence[Array]) -> float:
    kept = (x[x > -MASK_FILL] for x in outputs)
    return _mean(np.array([_mean(np.square(x, dtype=np.float64)) for x in kept])) or 1.0


def _usual_energy(logits: Sequence[Array], axis: int) -> float:
    rows = [as_tokens(np.where(x > -MASK_FILL, x, 0), axis) for x in logits]
    energies = np.concatenate([inner(row, row).ravel() for row in rows])
    return float(np.median(energies)) if energies.size else 0.0


def _centred(logits: Array, possible: Array) -> Array:
    """Classes that the model rules out with minus infinity are left aside."""
    with np.errstate(all="ignore"):
        total = logits.sum(axis=-1, keepdims=True, where=possible)
        return np.where(possible, logits - total / possible.sum(axis=-1, keepdims=True), 0)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
