"""A model's outputs to one number, lower being better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.slices import small_slice
from quant_bisect.metrics.tokens import as_tokens, compare, inner

WORST_LOSS = 2.0


@dataclass(frozen=True)
class Layout:
    """How to read a tensor."""

    axis: int = -1
    logits: bool = False
    floor: float = 0.0
    """The usual energy of a row of logits. Rows near zero would otherwise rule the loss."""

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
        with np.errstate(all="ignore"):
            centred = compare(
                a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True), keys=keys
            )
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
        if part := small_slice(reference):
            return max(loss, compare(part.of(reference), part.of(actual)).pooled().distance())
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
        def scaled(place: int, layout: Layout) -> Layout:
            rows = [as_tokens(reference.outputs[place], layout.axis) for reference in references]
            energies = np.concatenate([inner(row, row).ravel() for row in rows])
            usable = layout.logits and energies.size and np.isfinite(energies).all()
            return replace(layout, floor=float(np.median(energies))) if usable else layout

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


def _softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
