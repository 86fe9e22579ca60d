"""Estimate what each of many quantizers does to the output, from a few trials of sets of them.

Small errors add up, so a set's damage is about the sum of its members'. The set with the most is
halved again and again; what is left unsplit is shared out by local error.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from quant_bisect.progress import Progress

T = TypeVar("T")

MOSTLY = 0.6
"""If one half has more than this share of a set's damage, a subtraction says too little."""
MINOR = 0.02
"""A set with less than this share of all the damage is not split."""
_SATURATED = 0.05


@dataclass(frozen=True, eq=False)
class _Part(Generic[T]):
    items: Sequence[T]
    damage: float


def survey(
    families: Iterable[Sequence[T]],
    local_errors: Mapping[T, float],
    measure: Callable[[Sequence[Sequence[T]]], Sequence[float]],
    *,
    trials: int,
    abreast: int,
    progress: Progress,
) -> dict[T, float]:
    """Each family is in graph order. `measure` is best given `abreast` sets at once.

    The later half of a set is the one that is tried, since a trial runs from its first change.
    """
    progress.stage("Measuring what each quantizer costs", trials)
    parts: list[_Part[T]] = []
    pending: list[tuple[Sequence[T], _Part[T] | None]] = [(family, None) for family in families]
    if len(pending) == 1 and len(whole := pending[0][0]) > 1:
        pending = [(half, None) for half in _halves(whole)]
    while pending:
        tried, pending = pending, []
        for (items, parent), damage in zip(tried, measure([x for x, _ in tried]), strict=True):
            parts.append(_Part(items, damage))
            if parent:
                earlier = _halves(parent.items)[0]
                unclear = damage > MOSTLY * parent.damage or parent.damage > _SATURATED
                if unclear and trials > len(tried):
                    pending.append((earlier, None))
                else:
                    parts.append(_Part(earlier, max(parent.damage - damage, parent.damage / 8)))
        trials -= len(tried)
        progress.advance(len(tried))
        least = MINOR * sum(min(part.damage, _SATURATED) for part in parts)
        splittable = [part for part in parts if len(part.items) > 1 and part.damage > least]
        splittable.sort(key=lambda part: -part.damage)
        for part in splittable[: max(0, min(abreast, trials) - len(pending))]:
            parts.remove(part)
            pending.append((_halves(part.items)[1], part))
    return {item: share for part in parts for item, share in _shared_out(part, local_errors)}


def _halves(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _shared_out(part: _Part[T], local_errors: Mapping[T, float]) -> Iterable[tuple[T, float]]:
    """Local error foretells damage only loosely, so it counts by its square root."""
    weights = [local_errors[item] ** 0.5 + 1e-9 for item in part.items]
    return zip(part.items, (part.damage * w / sum(weights) for w in weights), strict=True)
