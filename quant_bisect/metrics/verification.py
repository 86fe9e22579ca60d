"""Metrics of verification: the equal error rate, and the least detection cost."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array
from quant_bisect.metrics.classes import Ranking
from quant_bisect.metrics.embedding import Pool, cosines, pool
from quant_bisect.metrics.task import Head, Mark, Reference, SetError

MOST_TRIALS = 50_000
"""Of each kind: targets, and the others."""
TARGET_PRIOR = 0.01
"""With equal costs, as in NIST SRE 2016 and on VoxCeleb."""


@dataclass(frozen=True)
class Verification(Ranking):
    """Every two embeddings are a trial, scored by cosine, and a target if their labels are equal.

    An output of one or two values is the score of a trial itself, whose label is 1 for a target.
    """

    head: Head
    pooling: Pool

    higher_is_better = False
    needs = "both target and non-target trials, such as several samples of each of two speakers"

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        vectors = np.nan_to_num(pool(self.head.tokens(outputs), self.pooling, reference.keys))
        label = reference.label
        assert label is not None
        if label.size != len(vectors):
            raise InputError(
                f"A label has {label.size} values, and {self.head.name} has {len(vectors)} rows. "
                f"{self.name} takes one identity for each."
            )
        if vectors.shape[1] > 2:
            return vectors, label.astype(str).ravel()
        if label.dtype.kind not in "biuf" or not np.isin(label, (0, 1)).all():
            raise InputError(
                f"{self.head.name} scores a trial, and a label is {str(label.flat[0])[:60]!r}. "
                "Label targets 1 and the others 0."
            )
        return vectors, label.astype(bool).ravel()

    def over(self, marks: Sequence[Mark]) -> SetError:
        from sklearn.metrics import roc_curve

        scores, targets, members = _trials(*self.rows(marks))

        def error(counts: Array) -> float:
            weights = counts[members].prod(axis=0)
            if not (weights[targets].any() and weights[~targets].any()):
                return np.nan
            alarms, hits, _ = roc_curve(targets, scores, sample_weight=weights)
            return self.summary(alarms, 1 - hits)

        return error

    @abstractmethod
    def summary(self, false_alarms: Array, misses: Array) -> float:
        """From the two rates at each threshold, the strictest first."""


class EqualErrorRate(Verification):
    name = "EER"

    def summary(self, false_alarms: Array, misses: Array) -> float:
        return float(np.interp(0, false_alarms - misses, false_alarms))


class DetectionCost(Verification):
    name = "minDCF"

    def summary(self, false_alarms: Array, misses: Array) -> float:
        """As a share of the cost of rejecting everyone."""
        return float((misses + false_alarms * (1 - TARGET_PRIOR) / TARGET_PRIOR).min())


def _trials(vectors: Array, labels: Array, samples: Array) -> tuple[Array, Array, Array]:
    """Each trial's score, whether it is a target, and the samples in it as [1 or 2, trials].

    Of too many, the labels alone choose some, so that every model gets the same.
    """
    if vectors.shape[1] <= 2:
        return np.diff(vectors, prepend=0)[:, -1], labels, samples[None]
    identities = np.unique(labels, return_inverse=True)[1]
    pairs = np.array(np.triu_indices(len(vectors), 1))
    targets = np.equal(*identities[pairs])
    rng = np.random.default_rng(0)
    kinds = (rng.permutation(np.flatnonzero(kind))[:MOST_TRIALS] for kind in (targets, ~targets))
    chosen = np.concatenate(list(kinds))
    first, second = pairs = pairs[:, chosen]
    return cosines(vectors)[first, second], targets[chosen], samples[pairs]
