"""Which sets of suspects to try next. It knows nothing of models: the caller measures.

Each set is tried with only its own quantizers on. That way faults cannot mask each other, as they
do when quantizers are removed from a model that several of them would each destroy.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.analysis.diagnosis.findings import Cause
from quant_bisect.analysis.diagnosis.suspects import Suspect

HARMLESS = 0.002
"""A set that adds less than this to the loss is innocent."""
FIRST_FAMILIES = 5
WEAK = 1 / 16
"""A suspect with this share of the largest local error in its set may be there by mistake."""


@dataclass(frozen=True, eq=False)
class Part:
    suspects: tuple[Suspect, ...]
    """The largest local error first."""
    damage: float
    misled: bool = False
    """Whether the damage was on the side where the screen did not expect it."""
    joint: bool = False
    """Whether its halves do harm only together, so that it stays whole."""

    @property
    def symptom(self) -> Cause | None:
        """The one that all its suspects share, if they do."""
        symptoms = {suspect.symptom for suspect in self.suspects}
        return symptoms.pop() if len(symptoms) == 1 else None

    @property
    def strong(self) -> int:
        """How many of its suspects are not weak."""
        return sum(suspect.error >= WEAK * self.suspects[0].error for suspect in self.suspects)


class Bisection:
    """Ask for sets, tell their damage, and repeat until there are none or the budget is spent.

    Unless `thorough`, a set is not split once its symptom explains all its members.
    """

    def __init__(self, suspects: Sequence[Suspect], *, thorough: bool) -> None:
        self.parts: list[Part] = []
        self._thorough = thorough
        self._parent: Part | None = None
        self._asked = _by_family(sorted(suspects, key=lambda suspect: -suspect.error))

    def ask(self) -> list[tuple[Suspect, ...]]:
        if not self._asked and (parent := self._most_promising()):
            self._parent, self._asked = parent, _halves(parent)
        return self._asked

    def tell(self, damages: Sequence[float]) -> None:
        parent, asked, self._asked = self._parent, self._asked, []
        misled = parent is not None and damages[-1] > damages[0]
        parts = [Part(suspects, d, misled) for suspects, d in zip(asked, damages, strict=True)]
        if parent and parent.damage > 5 * HARMLESS and sum(damages) < parent.damage / 4:
            parts = [replace(parent, joint=True)]
        self.parts = [part for part in self.parts if part is not parent] + parts

    def _most_promising(self) -> Part | None:
        """Unexplained damage comes first, while it is concentrated enough to hide a culprit."""
        diffuse = sum(part.damage for part in self.parts if part.symptom is None)

        def promise(part: Part) -> float:
            weak = len(part.suspects) - part.strong
            if len(part.suspects) == 1 or part.damage < HARMLESS or part.joint:
                return 0
            if part.symptom is None:
                return part.damage if part.damage >= max(diffuse / 3, 2 * HARMLESS) else 0
            if self._thorough or (weak and part.damage >= diffuse / 4):
                return min(part.damage, HARMLESS * (1 + 4 * weak))
            return 0

        return max(filter(promise, self.parts), key=promise, default=None)


def _by_family(ranked: Sequence[Suspect]) -> list[tuple[Suspect, ...]]:
    """The families with the largest local errors, the others by symptom, and everyone else."""
    errors: defaultdict[object, float] = defaultdict(float)
    for suspect in ranked:
        errors[suspect.family] += suspect.error if suspect.symptom else 0
    first = sorted(errors, key=lambda family: -errors[family])[:FIRST_FAMILIES]
    sets = defaultdict(list)
    for suspect in ranked:
        key = suspect.family if suspect.family in first else suspect.symptom
        sets[key if suspect.symptom and suspect.notable else None].append(suspect)
    return [tuple(members) for members in sets.values()]


def _halves(part: Part) -> list[tuple[Suspect, ...]]:
    """Split off weak suspects. Else split into equal shares of local error or, once that has
    misled, into equal numbers."""
    errors = np.array([suspect.error for suspect in part.suspects]) + 1e-12
    cut = int(np.searchsorted(errors.cumsum(), errors.sum() / 2)) + 1
    if part.symptom and part.strong < len(errors):
        cut = part.strong
    elif part.misled:
        cut = len(errors) // 2
    cut = min(cut, len(errors) - 1)
    return [part.suspects[:cut], part.suspects[cut:]]
