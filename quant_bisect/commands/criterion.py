"""What `--objective`, `--labels` and `--vocabulary` ask for."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from quant_bisect.data import LABELS, Feed
from quant_bisect.data.inputs import CLASS_LABEL, LABEL, Input
from quant_bisect.data.labels import Table
from quant_bisect.data.processor import Processor
from quant_bisect.data.python import Named
from quant_bisect.data.sources import Data, Samples, open_samples
from quant_bisect.data.vocabulary import read_vocabulary
from quant_bisect.errors import InputError, suggestion
from quant_bisect.files import StrPath
from quant_bisect.graph.pair import Pair
from quant_bisect.metrics.classes import IncidentalTopOne, MeanAveragePrecision, TopOne
from quant_bisect.metrics.custom import Custom, Function
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.objective import Distance, Layout, Objective
from quant_bisect.metrics.speech import CharacterErrorRate, Vocabulary, WordErrorRate
from quant_bisect.metrics.task import Head, TaskMetric, TaskScore
from quant_bisect.metrics.verification import DetectionCost, EqualErrorRate

LABELS_UNUSED = (
    "The labels were not used: they are not a class for each row of logits. See --objective."
)


class Metric(StrEnum):
    ACCURACY = "accuracy"
    MAP = "map"
    WER = "wer"
    CER = "cer"
    EER = "eer"
    MIN_DCF = "mindcf"


@dataclass(frozen=True)
class Criterion:
    """It is read and checked before any model is, and gives the samples and the `Objective`."""

    distance: Distance = Distance.COSINE
    metric: Metric | Function | None = None
    label: Input = CLASS_LABEL
    """Unless a metric is to read them, labels in the data count only if they are classes."""
    table: Table | None = None
    vocabulary: Vocabulary | None = None
    files: tuple[Path, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    """The flags that ask for it again."""

    @classmethod
    def of(
        cls,
        objective: str | Function = Distance.COSINE,
        labels: StrPath | None = None,
        vocabulary: StrPath | None = None,
        blank: str | int | None = None,
        word_delimiter: str | None = None,
    ) -> Criterion:
        named = Named.parse(objective) if isinstance(objective, str) else None
        chosen = named.metric() if named else _known(objective)
        decodes = chosen in (Metric.WER, Metric.CER)
        given = {
            "--objective": None if callable(objective) or chosen is Distance.COSINE else objective,
            "--labels": labels,
            "--vocabulary": vocabulary if decodes else None,
            "--blank": blank if decodes else None,
            "--word-delimiter": word_delimiter if decodes else None,
        }
        return cls(
            distance=chosen if isinstance(chosen, Distance) else Distance.COSINE,
            metric=None if isinstance(chosen, Distance) else chosen,
            label=CLASS_LABEL if isinstance(chosen, Distance) else LABEL,
            table=None if labels is None else Table.read(Path(labels)),
            vocabulary=_vocabulary(chosen, vocabulary, blank, word_delimiter) if decodes else None,
            files=tuple(Path(file) for file in (labels, vocabulary, named and named.path) if file),
            options=tuple((flag, str(value)) for flag, value in given.items() if value is not None),
        )

    def objective(
        self, pair: Pair, layouts: Sequence[Layout] = (), pooling: Pool = Pool.MEAN
    ) -> Objective:
        """A metric reads the first output of logits, or else the first that is scored."""
        layouts = layouts or pair.objective.layouts
        heads = [Head(p.tensor, place, p.layout.axis) for place, p in enumerate(pair.finals)]
        logits = [head for head in heads if layouts[head.place].logits]
        if self.metric is None or not heads:
            return Objective(layouts, self.distance, IncidentalTopOne(logits))
        if isinstance(self.metric, Metric):
            metric = self._built_in((logits or heads)[0], pooling)
        else:
            metric = Custom(self.metric, [*(head.name for head in heads), *pair.discrete_outputs])
        return Objective(layouts, self.distance, metric, by_task=True)

    def samples(
        self, data: Data, inputs: Sequence[Input], processor: Processor | None = None
    ) -> Samples:
        """With their labels, from the table or else from the data."""
        if self.table:
            return open_samples(data, inputs, processor).labelled(self.table)
        samples = open_samples(data, [*inputs, self.label], processor)
        needed = isinstance(self.metric, Metric)
        return replace(samples, feeds=self._all_labelled(samples)) if needed else samples

    def other_samples(
        self,
        data: Data,
        inputs: Sequence[Input],
        labels: StrPath | None,
        processor: Processor | None = None,
    ) -> Samples:
        """Those of `--eval-data`. The table of `--data` serves them only if it names them.

        Files are read through once now, so that bad values are refused before a search.
        """
        table = None if labels is None else Table.read(Path(labels))
        on_disk = isinstance(data, str | os.PathLike)
        if table is None and self.table and on_disk:
            names = open_samples(data, inputs, processor).names
            table = self.table if self.table.by_name(names) else None
        own = replace(self, table=table)
        if on_disk and ((samples := own.samples(data, inputs, processor)).count or processor):
            deque(samples, maxlen=0)
        return own.samples(data, inputs, processor)

    def notices(self, task: TaskScore | None) -> list[str]:
        """What the lack of a figure means."""
        if task is None and self.metric:
            return ["The held-out samples do not define the task metric. Give more samples."]
        return [LABELS_UNUSED] if task is None and self.table else []

    def _built_in(self, head: Head, pooling: Pool) -> TaskMetric:
        if self.vocabulary:
            rate = WordErrorRate if self.metric is Metric.WER else CharacterErrorRate
            return rate(head, self.vocabulary)
        if self.metric in (Metric.EER, Metric.MIN_DCF):
            return (EqualErrorRate if self.metric is Metric.EER else DetectionCost)(head, pooling)
        return TopOne(head) if self.metric is Metric.ACCURACY else MeanAveragePrecision(head)

    def _all_labelled(self, samples: Samples) -> Iterator[Feed]:
        for index, feed in enumerate(samples):
            if LABELS not in feed:
                raise InputError(
                    f"--objective {self.metric} needs labels, and sample {index} of "
                    f"{samples.source or 'the data'} has none. Save an array `labels` beside the "
                    "inputs, or give a table with --labels (--eval-labels for --eval-data)."
                )
            yield feed


UNLABELLED = Criterion()


def _known(objective: str | Function) -> Distance | Metric | Function:
    if callable(objective):
        return objective
    known: dict[str, Distance | Metric] = {kind.value: kind for kind in (*Distance, *Metric)}
    if (word := str(objective).strip().lower()) not in known:
        hint = suggestion(word, [*known, "FILE.py:FUNCTION"])
        raise InputError(f"There is no objective {objective!r}. {hint}")
    return known[word]


def _vocabulary(
    metric: object, path: StrPath | None, blank: str | int | None, delimiter: str | None
) -> Vocabulary:
    if path is None:
        raise InputError(
            f"--objective {metric} decodes CTC logits, and needs the model's tokens. Give "
            "--vocabulary vocab.json. For another decoder, give --objective FILE.py:FUNCTION."
        )
    vocabulary = read_vocabulary(Path(path), blank, delimiter)
    if metric is Metric.WER and not any(" " in spelling for spelling in vocabulary.spellings):
        raise InputError(
            f"No token of {path} looks like the end of a word. Name it with --word-delimiter, "
            "or give --objective cer."
        )
    return vocabulary
