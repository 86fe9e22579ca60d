"""Metrics of classifiers: top-1 accuracy, and mean average precision."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array
from quant_bisect.metrics.embedding import Pool, pool
from quant_bisect.metrics.task import Head, Mark, Rate, Reference, SetError, TaskMetric

_UNLABELLED = (0.0, 0.0)


@dataclass(frozen=True)
class TopOne(Rate):
    """A label has a class for each row of logits. Rows with a negative one are not counted."""

    head: Head

    name = "accuracy"
    higher_is_better = True

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        logits = self.head.tokens(outputs)
        label, rows = _numbers(reference.label), logits.size // max(logits.shape[-1], 1)
        if label.size == logits.size != rows:
            label = label.reshape(rows, -1).argmax(axis=1)
        if label.size != rows:
            raise InputError(
                f"A label has {label.size} classes, and {self.head.name} has {rows} rows. Accuracy "
                "takes a class for each row: choose another --objective, or other --outputs."
            )
        return _misses(logits, _classes(label, logits.shape[-1], self.head))


@dataclass(frozen=True)
class IncidentalTopOne(Rate):
    """Accuracy that nobody asked for: of the first head that the labels fit, if there is one."""

    heads: Sequence[Head]

    name = TopOne.name
    higher_is_better = True

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        label = reference.label
        if label is not None and label.dtype.kind in "iu":
            for logits in (head.tokens(outputs) for head in self.heads):
                if logits.size == label.size * logits.shape[-1]:
                    return _misses(logits, label.ravel())
        return _UNLABELLED


class Ranking(TaskMetric):
    """A mark holds a vector and a truth for each row of a sample's batch."""

    ranks = True
    resamples = 200
    most_samples = 2000

    def ruined(self, exact: Mark) -> Mark:
        return np.zeros_like(exact[0]), exact[1]

    @staticmethod
    def rows(marks: Sequence[Mark]) -> tuple[Array, Array, Array]:
        """The vectors, the truths, and the sample of each."""
        vectors, truths = zip(*marks, strict=True)
        if len({vector.shape[1:] for vector in vectors}) > 1:
            raise InputError(
                "The output's width differs between samples, so they cannot be ranked. "
                "Choose another output with --outputs."
            )
        samples = np.repeat(np.arange(len(marks)), [len(vector) for vector in vectors])
        return np.concatenate(vectors), np.concatenate(truths), samples


@dataclass(frozen=True)
class MeanAveragePrecision(Ranking):
    """Of tagging: the mean, over the classes that occur, of how well each ranks the samples."""

    head: Head

    name = "mAP"
    higher_is_better = True

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        scores = np.nan_to_num(pool(self.head.tokens(outputs), Pool.MEAN, reference.keys))
        label = _numbers(reference.label)
        if label.size == scores.size and np.isin(label, (0, 1)).all():
            return scores, label.reshape(scores.shape).astype(bool)
        if label.size % len(scores):
            raise InputError(
                f"A label has {label.size} classes for a batch of {len(scores)}. "
                "Give each row a 0 or a 1 for every class."
            )
        classes = _classes(label, scores.shape[1], self.head).reshape(len(scores), -1, 1)
        return scores, (classes == np.arange(scores.shape[1])).any(axis=1)

    def over(self, marks: Sequence[Mark]) -> SetError:
        from sklearn.metrics import average_precision_score

        scores, truths, samples = self.rows(marks)

        def error(counts: Array) -> float:
            rows = np.repeat(np.arange(len(samples)), counts[samples].astype(int))
            truth, score = truths[rows], scores[rows]
            occurring = np.flatnonzero(truth.any(axis=0))
            each = [average_precision_score(truth[:, c], score[:, c]) for c in occurring]
            return 1 - float(np.mean(each)) if each else np.nan

        return error


def _misses(logits: Array, classes: Array) -> Mark:
    if not (known := classes >= 0).any():
        return _UNLABELLED
    return float(np.mean((logits.argmax(axis=-1).ravel() != classes)[known])), 1.0


def _numbers(label: Array | None) -> Array:
    """Text holds whole numbers, with spaces, commas or semicolons between them."""
    assert label is not None
    if label.dtype.kind in "biuf":
        return label.ravel()
    text = " ".join(label.astype(str).ravel())
    words = re.findall(r"[^\s,;|\[\]]+", text)
    if not all(re.fullmatch(r"-?[0-9]{1,9}", word) for word in words):
        raise InputError(
            f"The label {text[:60]!r} is not a class. Give classes as numbers from 0, "
            "or choose another --objective."
        )
    return np.array([int(word) for word in words], dtype=int)


def _classes(label: Array, count: int, head: Head) -> Array:
    if (wrong := label[(label >= count) | (label % 1 != 0)]).size:
        raise InputError(
            f"The label {wrong[0]} is not one of the {count} classes of {head.name}. "
            "Number the classes from 0, or choose another output with --outputs."
        )
    return label.astype(int)
