"""Word and character error rates, through greedy CTC decoding."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array
from quant_bisect.metrics.task import Head, Mark, Rate, Reference
from quant_bisect.metrics.tokens import unpadded

_SPARE_CLASSES = 2
"""A model may have a blank, or marks of start and end, that its vocabulary does not list."""


@dataclass(frozen=True)
class Vocabulary:
    spellings: Sequence[str]
    """What each class writes: nothing for the blank, and a space for the word delimiter."""

    def decode(self, logits: Array) -> str:
        """From [frames, classes]. Classes beyond the vocabulary write nothing."""
        classes, known = logits.shape[-1], len(self.spellings)
        if abs(classes - known) > _SPARE_CLASSES:
            raise InputError(
                f"The vocabulary has {known} tokens, and the model {classes} classes. Give the "
                "model's own --vocabulary, and choose its CTC logits with --outputs."
            )
        if classes <= known and "" not in self.spellings:
            raise InputError("No token of the vocabulary looks like a blank. Name it with --blank.")
        path = (index for index, _ in groupby(logits.argmax(axis=-1).tolist()))
        return "".join(self.spellings[index] for index in path if index < known)


@dataclass(frozen=True)
class WordErrorRate(Rate):
    """Of the corpus: all the edits over all the words."""

    head: Head
    vocabulary: Vocabulary

    name = "WER"
    higher_is_better = False
    needs = "a transcript that is not empty"

    def mark(self, reference: Reference, outputs: Sequence[Array]) -> Mark:
        logits, label = self.head.tokens(outputs), reference.label
        counted = unpadded(reference.keys, logits.shape[:-1])
        clips = logits.reshape(-1, *logits.shape[-2:])
        assert label is not None
        if label.size != len(clips):
            raise InputError(
                f"A label has {label.size} values, and {self.head.name} has a batch of "
                f"{len(clips)}. {self.name} takes one transcript for each, as text."
            )
        frames = zip(clips, counted.reshape(clips.shape[:2]), strict=True)
        heard = [normalised(self.vocabulary.decode(clip[kept])) for clip, kept in frames]
        said = [normalised(t.decode() if isinstance(t, bytes) else str(t)) for t in label.flat]
        return self._edits(said, heard)

    def _edits(self, said: list[str], heard: list[str]) -> Mark:
        import jiwer

        align = jiwer.process_words if self.name == "WER" else jiwer.process_characters
        found = align(said, heard)
        missed = found.substitutions + found.deletions
        return missed + found.insertions, missed + found.hits


class CharacterErrorRate(WordErrorRate):
    name = "CER"


def normalised(text: str) -> str:
    """In lower case, with single spaces, and with no punctuation but apostrophes within words."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    text = "".join(" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in text)
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", " ", text).split())
