"""What the gate keeps of the outputs as samples stream by, and the checks on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum

import numpy as np

from quant_bisect.analysis.gate.limits import Check, Limits, OutputLimits
from quant_bisect.graph.pair import Pair
from quant_bisect.metrics import Array
from quant_bisect.metrics.embedding import Pool, neighbour_overlap, pool
from quant_bisect.metrics.objective import WORST_LOSS, Layout
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.slices import Slice, small_slices
from quant_bisect.metrics.task import Reference
from quant_bisect.metrics.tokens import as_tokens, compare

MOST_EMBEDDINGS = 2000
FEWEST_EMBEDDINGS = 12
_FIRST_SAMPLES = 16


class Task(StrEnum):
    AUTO = "auto"
    LOGITS = "logits"
    FEATURES = "features"
    EMBEDDING = "embedding"

    def reading(self, layout: Layout) -> Layout:
        return layout if self is Task.AUTO else replace(layout, logits=self is Task.LOGITS)


class Tallies:
    """Of all a model's outputs."""

    def __init__(self, pair: Pair, task: Task, pooling: Pool) -> None:
        self.tallies = [Tally(p.tensor, p.layout, task, pooling) for p in pair.finals]
        self._discrete = {name: [0, 0] for name in pair.discrete_outputs}
        self.judged: list[int] = []

    def add(self, sample: int, reference: Reference, outputs: Sequence[Array]) -> None:
        """The twin's scored outputs, which its discrete ones may follow."""
        self.judged.append(sample)
        for tally, expected, actual in zip(self.tallies, reference.outputs, outputs, strict=False):
            tally.add(sample, expected, actual, reference.keys)
        discrete = zip(reference.discrete, outputs[len(self.tallies) :], strict=False)
        for counts, (expected, actual) in zip(self._discrete.values(), discrete, strict=False):
            same = int((actual == expected).sum()) if actual.shape == expected.shape else 0
            counts[:] = counts[0] + expected.size - same, counts[1] + expected.size

    def flush(self) -> None:
        for tally in self.tallies:
            tally.flush()

    def checks(self, limits: Limits) -> Iterator[Check]:
        for tally in self.tallies:
            yield from tally.checks(limits.of(tally.name), self.judged)
        for name, (changed, total) in self._discrete.items():
            if total:
                yield agreement("equal values", name, changed, total, limits.of(name).min_top1)


class Tally:
    """Keeps sums, and three numbers for each sample."""

    def __init__(self, name: str, layout: Layout, task: Task, pooling: Pool) -> None:
        self.name, self.layout = name, task.reading(layout)
        self._pooling = pooling if task is Task.EMBEDDING else None
        self.whole = Similarity()
        self._slices: dict[Slice, Similarity] | None = None
        self._waiting: list[tuple[int, Array, Array, Array | None]] = []
        self._vectors: list[tuple[Array, Array]] = []
        self._samples: list[tuple[float, float, float]] = []
        self._ruined: list[int] = []
        self._classes = 1

    def add(self, sample: int, reference: Array, actual: Array, keys: Array | None) -> None:
        """The first few samples wait, until together they show which slices are small."""
        self._waiting.append((sample, reference, actual, keys))
        enough = len(self._waiting) >= _FIRST_SAMPLES or reference.size * len(self._waiting) > 2**19
        if enough or self._slices is not None:
            self.flush()

    def flush(self) -> None:
        if self._slices is None:
            references = [reference for _, reference, _, _ in self._waiting]
            self._slices = dict.fromkeys(
                () if self._pooling else small_slices(references), Similarity()
            )
        while self._waiting:
            self._samples.append(self._judge(self._slices, *self._waiting.pop(0)))

    def _judge(
        self,
        slices: dict[Slice, Similarity],
        sample: int,
        reference: Array,
        actual: Array,
        keys: Array | None,
    ) -> tuple[float, float, float]:
        """The sample's loss by token and by slice, and its noise and size as a whole."""
        if reference.shape != actual.shape or (np.isfinite(reference) > np.isfinite(actual)).any():
            self._ruined.append(sample)
            return WORST_LOSS, 0, 0
        if not reference.size:
            return 0, 0, 0
        layout = self.layout
        if self._pooling:
            reference, actual = (
                pool(as_tokens(x, layout.axis), self._pooling, keys) for x in (reference, actual)
            )
            layout, keys = Layout(), None
            room = max(0, MOST_EMBEDDINGS - len(self._vectors))
            self._vectors += zip(reference[:room], actual[:room], strict=True)
        seen = layout.similarity(reference, actual, keys, sample)
        self.whole += seen
        self._classes = as_tokens(reference, layout.axis).shape[-1]
        loss = 0.0 if layout.logits else compare(reference, actual, layout.axis, keys).distance()
        for part in (part for part in slices if part.fits(reference)):
            compared = part.compare(reference, actual)
            slices[part] += Similarity.of(compared, sample)
            loss = max(loss, part.distance(compared))
        return loss, seen.noise, seen.signal + seen.energy

    def losses(self) -> Array:
        """For each sample. A few logits can all be near zero, so their usual size is a floor."""
        loss, noise, size = np.array(self._samples).T
        floor = max(size.mean() * min(1, 4 / self._classes) if self.layout.logits else 0, 1e-300)
        # An output of all zeros is no near miss.
        floors = np.where(noise == size, floor / 100, floor)
        return np.asarray(np.maximum(loss, noise / np.maximum(size, floors)))

    def checks(self, limits: OutputLimits, samples: list[int]) -> Iterator[Check]:
        name, whole = self.name, self.whole
        first = f"first in sample {self._ruined[0]}" if self._ruined else ""
        yield Check.up_to("samples not finite", name, len(self._ruined), 0, first)
        if not whole.tokens:
            return
        cosine = whole.pooled_cosine if self.layout.logits else whole.cosine
        yield Check.at_least(
            "pooled cosine" if self._pooling else "cosine", name, cosine, limits.min_cosine
        )
        yield _norm("norm error", name, whole, limits.max_norm_error)
        for part in (self._slices or {}).values():
            yield Check.at_least(
                "small values' cosine", name, part.pooled_cosine, limits.min_slice_cosine
            )
            yield _norm("small values' norm error", name, part, 2 * limits.max_norm_error)
        losses = self.losses()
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
    def has_neighbours(self) -> bool:
        return len(self._vectors) >= FEWEST_EMBEDDINGS

    @property
    def empty(self) -> bool:
        return not self.whole.tokens and not self._ruined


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
