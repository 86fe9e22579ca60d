"""A model's outputs to one number, lower being better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.slices import Slice, small_slices
from quant_bisect.metrics.tokens import MASK_FILL, as_tokens, compare, inner

WORST_LOSS = 2.0


@dataclass(frozen=True)
class Layout:
    """How to read a tensor."""

    axis: int = -1
    logits: bool = False
    floor: float = 0.0
    """The usual energy of a row of logits. Rows near zero would otherwise rule the loss."""
    slices: tuple[Slice, ...] = ()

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


@dataclass(frozen=True)
class Reference:
    """What the float model gave for one sample."""

    outputs: Sequence[Array]
    keys: Array | None = None
    discrete: Sequence[Array] = ()
    """The outputs that are not floating-point."""


@dataclass(frozen=True)
class Objective:
    """Agreement with the float model, each scored output weighing the same."""

    layouts: Sequence[Layout]

    def scaled_to(self, references: Sequence[Reference]) -> "Objective":
        """With what some samples show of each output: its usual size, and its small slices."""

        def scaled(place: int, layout: Layout) -> Layout:
            outputs = [reference.outputs[place] for reference in references]
            floor = _usual_energy(outputs, layout.axis) if layout.logits else 0.0
            return replace(layout, floor=floor, slices=small_slices(outputs))

        return Objective([scaled(place, layout) for place, layout in enumerate(self.layouts)])

    def loss(self, reference: Reference, outputs: Sequence[Array]) -> float:
        scored = zip(self.layouts, reference.outputs, outputs, strict=True)
        return float(np.mean([layout.loss(a, b, reference.keys) for layout, a, b in scored]))

    def similarities(
        self, reference: Reference, outputs: Sequence[Array], sample: int
    ) -> list[Similarity]:
        scored = zip(self.layouts, reference.outputs, outputs, strict=True)
        return [
            layout.similarity(a, b if a.shape == b.shape else a * np.nan, reference.keys, sample)
            for layout, a, b in scored
        ]


def _usual_energy(logits: Sequence[Array], axis: int) -> float:
    rows = [as_tokens(np.where(x > -MASK_FILL, x, 0), axis) for x in logits]
    energies = np.concatenate([inner(row, row).ravel() for row in rows])
    return float(np.median(energies)) if energies.size else 0.0


def _centred(logits: Array, possible: Array) -> Array:
    """Classes that the model rules out with minus infinity are left aside."""
    with np.errstate(all="ignore"):
        total = logits.sum(axis=-1, keepdims=True, where=possible)
        return np.where(possible, logits - total / possible.sum(axis=-1, keepdims=True), 0)


def _softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
