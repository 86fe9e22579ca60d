"""What the gate keeps of one output as samples stream by, and the checks on it."""

from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

import numpy as np

from quant_bisect.analysis.gate.limits import Check, OutputLimits
from quant_bisect.metrics import Array
from quant_bisect.metrics.embedding import Pool, neighbour_overlap, pool
from quant_bisect.metrics.objective import WORST_LOSS, Layout
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.slices import small_slices
from quant_bisect.metrics.tokens import as_tokens, compare

MOST_EMBEDDINGS = 2000
FEWEST_EMBEDDINGS = 12


class Task(StrEnum):
    AUTO = "auto"
    LOGITS = "logits"
    FEATURES = "features"
    EMBEDDING = "embedding"


class Tally:
    """Keeps sums, and four numbers for each sample."""

    def __init__(self, name: str, layout: Layout, task: Task, pooling: Pool) -> None:
        logits = layout.logits if task is Task.AUTO else task is Task.LOGITS
        self.name, self.layout = name, replace(layout, logits=logits)
        self._pooling = pooling if task is Task.EMBEDDING else None
        self._whole = Similarity()
        self._slices: dict[int, Similarity] = {}
        self._vectors: list[tuple[Array, Array]] = []
        self._samples: list[tuple[float, float, float, float]] = []
        self._ruined: list[int] = []
        self._classes = 1

    def add(self, sample: int, reference: Array, actual: Array, keys: Array | None) -> None:
        if reference.shape != actual.shape or (np.isfinite(reference) > np.isfinite(actual)).any():
            self._ruined.append(sample)
            self._samples.append((WORST_LOSS, 0, 0, 0))
            return
        layout = self.layout
        if self._pooling and reference.size:
            reference, actual = (
                pool(as_tokens(x, layout.axis), self._pooling, keys) for x in (reference, actual)
            )
            layout, keys = Layout(), None
            room = max(0, MOST_EMBEDDINGS - len(self._vectors))
            self._vectors += zip(reference[:room], actual[:room], strict=True)
        if not reference.size:
            self._samples.append((0, 0, 0, 0))
            return
        seen = layout.similarity(reference, actual, keys, sample)
        self._whole += seen
        a, b = as_tokens(reference, layout.axis), as_tokens(actual, layout.axis)
        self._classes = a.shape[-1]
        in_slices = 0.0
        for depth, (ours, theirs) in enumerate(small_slices(reference, actual)):
            part = compare(ours, theirs).pooled()
            self._slices[depth] = self._slices.get(depth, Similarity()) + Similarity.of(
                part, sample
            )
            in_slices = max(in_slices, part.distance())
        by_token = 0.0 if layout.logits else compare(a, b, keys=keys).distance()
        self._samples.append((by_token, in_slices, seen.noise, seen.signal + seen.energy))

    def losses(self, *, slices: bool = True) -> Array:
        """For each sample. A few logits can all be near zero, so their usual size is a floor."""
        by_token, in_slices, noise, size = np.array(self._samples).T
        floor = max(size.mean() * min(1, 4 / self._classes) if self.layout.logits else 0, 1e-300)
        return np.asarray(
            np.max([by_token, in_slices * slices, noise / np.maximum(size, floor)], axis=0)
        )

    def checks(self, limits: OutputLimits, samples: list[int]) -> Iterator[Check]:
        name, whole = self.name, self._whole
        first = f"first in sample {self._ruined[0]}" if self._ruined else ""
        yield Check.up_to("samples not finite", name, len(self._ruined), 0, first)
        if not whole.tokens:
            return
        cosine = whole.pooled_cosine if self.layout.logits else whole.cosine
        yield Check.at_least(
            "pooled cosine" if self._pooling else "cosine", name, cosine, limits.min_cosine
        )
        yield _norm("norm error", name, whole, limits.max_norm_error)
        for part in self._slices.values():
            yield Check.at_least(
                "small values' cosine", name, part.pooled_cosine, limits.min_slice_cosine
            )
            yield _norm("small values' norm error", name, part, 2 * limits.max_norm_error)
        losses = self.losses(slices=False)
        worst = f"sample {samples[losses.argmax()]}"
        yield Check.up_to(
            "worst sample's loss", name, float(losses.max()), limits.max_sample_loss, worst
        )
        if whole.centred and whole.decisions:
            yield Check.at_least(
                "centred cosine", name, whole.centred.pooled_cosine, limits.min_centred_cosine
            )
            yield agreement("top-1 agreement", name, whole.flips, whole.decisions, limits.min_top1)
        if self.has_neighbours:
            k = min(10, len(self._vectors) // 4)
            exact, found = map(np.stack, zip(*self._vectors, strict=True))
            overlap = neighbour_overlap(exact, found, k)
            yield Check.at_least(
                "neighbour overlap", name, overlap, limits.min_neighbours, f"of the nearest {k}"
            )

    @property
    def last_loss(self) -> float:
        by_token, in_slices, noise, size = self._samples[-1]
        return max(by_token, in_slices, noise / size if size else 0)

    @property
    def has_neighbours(self) -> bool:
        return len(self._vectors) >= FEWEST_EMBEDDINGS

    @property
    def empty(self) -> bool:
        return not self._whole.tokens and not self._ruined


def agreement(name: str, output: str, changed: int, total: int, limit: float) -> Check:
    """The default limit is not held against a few close decisions in a small set."""
    check = Check.at_least(
        name, output, 1 - changed / total, limit, f"{changed:,} of {total:,} changed"
    )
    chance = limit <= OutputLimits.min_top1 and changed <= min(total // 4, 3)
    return replace(check, passed=True) if chance else check


def _norm(name: str, output: str, seen: Similarity, limit: float) -> Check:
    return Check.up_to(
        name, output, abs(seen.norm_ratio - 1), limit, f"ratio {seen.norm_ratio:.3f}"
    )
