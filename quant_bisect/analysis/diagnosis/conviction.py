"""From measured parts to the groups that are guilty."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quant_bisect.analysis.diagnosis.bisection import HARMLESS, Part
from quant_bisect.analysis.diagnosis.findings import Cause
from quant_bisect.analysis.diagnosis.suspects import Suspect
from quant_bisect.graph.model import Quantizer

LEAST_DAMAGE = 0.005
STANDS_OUT = 0.5
"""A cause does at least this share of the damage that all the innocent do together."""
MOST_FAMILIES = 2
"""A cause with more origins than this is one finding."""


@dataclass(frozen=True, eq=False)
class Charge:
    cause: Cause
    suspects: tuple[Suspect, ...]
    """The most damaging first."""
    damage: float

    @property
    def quantizers(self) -> tuple[Quantizer, ...]:
        return tuple(q for suspect in self.suspects for q in suspect.quantizers)


def accused(parts: Sequence[Part]) -> list[Charge]:
    """Harmful suspects, by family. One with no symptom is charged only if it was tried alone, or
    in a set whose halves do harm only together."""
    families: defaultdict[object, dict[Suspect, float]] = defaultdict(dict)
    for part in parts:
        if part.joint and not part.symptom:
            families[part] = dict.fromkeys(part.suspects, part.damage / len(part.suspects))
        elif part.symptom or len(part.suspects) == 1:
            total = sum(suspect.error for suspect in part.suspects) or 1.0
            for suspect in part.suspects:
                share = suspect.error / total if len(part.suspects) > 1 else 1.0
                families[suspect.family if part.symptom else suspect][suspect] = share * part.damage
    charges = []
    for family, damages in families.items():
        least = min(HARMLESS, sum(damages.values()) / len(damages) / 4)
        guilty = sorted((s for s in damages if damages[s] >= least), key=lambda s: -damages[s])
        damage = sum(damages[suspect] for suspect in guilty)
        if damage >= max(LEAST_DAMAGE, HARMLESS / 2 * len(guilty)):
            symptom = None if isinstance(family, Part) else guilty[0].symptom
            cause = symptom or Cause.ACCUMULATED_ROUNDING
            charges.append(Charge(cause, tuple(guilty), damage))
    return charges


def standing_out(charges: Sequence[Charge], leftover: float) -> list[Charge]:
    """The charges that matter beside `leftover`, the loss with all of them off.

    At 4 bits every quantizer does harm and many have a symptom, but none is the culprit. One with
    no symptom must do more harm than all the innocent.
    """
    by_cause = defaultdict(list)
    for charge in sorted(charges, key=lambda charge: -charge.damage):
        by_cause[charge.cause].append(charge)
    plain = by_cause.pop(Cause.ACCUMULATED_ROUNDING, [])
    leftover += sum(charge.damage for charge in plain)
    kept = [c for c in plain[:1] if c.damage > max(leftover - c.damage, 4 * LEAST_DAMAGE)]
    leftover -= sum(charge.damage for charge in kept)
    for group in sorted(by_cause.values(), key=lambda group: sum(c.damage for c in group)):
        damage = sum(charge.damage for charge in group)
        if damage < STANDS_OUT * leftover:
            leftover += damage
            continue
        group = [c for c in group if c is group[0] or c.damage >= STANDS_OUT * leftover / 8]
        minor = group[-1].damage < STANDS_OUT * leftover
        if len(group) > MOST_FAMILIES or (minor and len(group) > 1):
            suspects = tuple(suspect for charge in group for suspect in charge.suspects)
            group = [Charge(group[0].cause, suspects, sum(charge.damage for charge in group))]
        kept += group
    return kept
