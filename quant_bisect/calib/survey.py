"""Estimate what each of many quantizers does to the output, from a few trials of sets of them.

Small errors add up, so a set's damage is about the sum of its members'. The set with the most is
split again and again; what is left unsplit is shared out by local error.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from quant_bisect.progress import Progress

T = TypeVar("T")

MOSTLY = 0.7
"""If the pieces that were tried have more than this share of a set's damage, the last is too."""
MINOR = 0.02
"""A set with less than this share of all the damage is not split."""
SATURATED = 0.05
"""Damage beyond this no longer adds up."""


@dataclass(frozen=True, eq=False)
class _Part(Generic[T]):
    items: Sequence[T]
    damage: float


def survey(
    families: Sequence[Sequence[T]],
    local_errors: Mapping[T, float],
    measure: Callable[[Sequence[Sequence[T]]], Sequence[float]],
    trials: int,
    progress: Progress,
) -> dict[T, float]:
    """Each family is in graph order. Trials come in pairs, to run side by side.

    One family may take twice the `trials`, while a set that ruins the model is still unsplit.
    A set's first piece is found by subtraction, since a trial runs from its first change.
    """
    progress.stage("Measuring what each quantizer costs", trials)

    def tried(sets: Sequence[Sequence[T]]) -> list[_Part[T]]:
        nonlocal trials
        trials -= len(sets)
        progress.advance(len(sets))
        return list(map(_Part, sets, measure(sets))) if sets else []

    parts = tried(_pieces(families[0], 2) if len(families) == 1 else families)
    spare = trials if len(families) == 1 else 0
    while splits := _next_splits(parts):
        if trials + spare * any(part.damage > SATURATED / 5 for part in splits) <= 0:
            break
        later, unclear = iter(tried([x for pieces in splits.values() for x in pieces[1:]])), []
        for parent, (first, *rest) in splits.items():
            found = [next(later) for _ in rest]
            parts = [part for part in parts if part is not parent] + found
            known = sum(part.damage for part in found)
            if parent.damage > SATURATED or (trials > 0 and known > MOSTLY * parent.damage):
                unclear.append(first)
            else:
                parts.append(_Part(first, max(parent.damage - known, parent.damage / 6)))
        parts += tried(unclear)
    return {item: share for part in parts for item, share in _shared_out(part, local_errors)}


def _next_splits(parts: Sequence[_Part[T]]) -> dict[_Part[T], list[Sequence[T]]]:
    """The worst two sets in halves or, if one stands out, that one in thirds."""
    least = MINOR * sum(min(part.damage, SATURATED) for part in parts)
    open_parts = (part for part in parts if len(part.items) > 1 and part.damage > least)
    worst = sorted(open_parts, key=lambda part: -part.damage)[:2]
    worst = [part for part in worst if 3 * part.damage >= worst[0].damage]
    return {part: _pieces(part.items, 4 - len(worst)) for part in worst}


def _pieces(items: Sequence[T], count: int) -> list[Sequence[T]]:
    pieces = (items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count))
    return [piece for piece in pieces if piece]


def _shared_out(part: _Part[T], local_errors: Mapping[T, float]) -> Iterator[tuple[T, float]]:
    """Local error foretells damage only loosely, so it counts by its square root."""
    weights = [local_errors[item] ** 0.5 + 1e-9 for item in part.items]
    return zip(part.items, (part.damage * w / sum(weights) for w in weights), strict=True)
