"""ESC's second stage: CMA-ES on a few scales, judged by the model's final output."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quant_bisect.calib.evolution import Evolution
from quant_bisect.graph.recipe import Recipe
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Losses
from quant_bisect.metrics.paired import standard_error
from quant_bisect.runtime.reference import Case

DIMENSIONS = 14
HARMLESS_LOSS = 0.005
"""A model this good is changed only for a clear and consistent gain."""
LEAST_GAIN, CLEAR_GAIN = 0.02, 0.2
"""Shares of the validation loss. A gain between them is kept if it is consistent over samples."""
_TIED = 1e-9

Measure = Callable[[str, Sequence[Recipe], Sequence[Case]], Losses]
"""The losses of recipes on cases. The key is the same whenever the question is."""


@dataclass(frozen=True)
class Strategy:
    sigma: float = 0.4
    logarithmic: bool = True
    """Whether a candidate holds the logarithms of factors on the scales, or the factors less 1."""
    racing: bool = True
    """Whether the worse half of a generation is dropped after the first few of its samples."""
    diagonal: bool = True

    def factors(self, candidate: Array) -> Array:
        return np.exp(candidate.clip(-5, 5)) if self.logarithmic else (1 + candidate).clip(0.01)


class Search:
    """Each generation is scored on the next `batch` of the cases, so that none can be learnt."""

    def __init__(
        self,
        strategy: Strategy,
        dimensions: int,
        decode: Callable[[Array], Recipe],
        measure: Measure,
        cases: Sequence[Case],
        *,
        batch: int,
        seed: int,
    ) -> None:
        self._strategy, self._decode, self._measure = strategy, decode, measure
        self._cases, self._batch = cases, min(batch, len(cases))
        self._evolution = Evolution(dimensions, strategy.sigma, seed, diagonal=strategy.diagonal)
        self.population = self._evolution.population
        self.generations: list[tuple[float, ...]] = []
        """Each candidate's loss, on the samples that it was run on."""

    @property
    def mean(self) -> Recipe:
        return self._decode(self._strategy.factors(self._evolution.mean))

    def step(self) -> None:
        turn = len(self.generations)
        recipes = [self._decode(self._strategy.factors(x)) for x in self._evolution.ask()]
        cases = [
            self._cases[(turn * self._batch + i) % len(self._cases)] for i in range(self._batch)
        ]
        heat = first_heat(len(cases)) if self._strategy.racing else len(cases)
        losses = self._measure(f"generation {turn}", recipes, cases[:heat]).total.mean(axis=1)
        ranks = losses.argsort(kind="stable")
        if rest := cases[heat:]:
            leaders = ranks[: len(ranks) // 2].copy()
            later = self._measure(f"final {turn}", [recipes[i] for i in leaders], rest).total
            losses[leaders] = (heat * losses[leaders] + later.sum(axis=1)) / len(cases)
            ranks[: len(leaders)] = leaders[losses[leaders].argsort(kind="stable")]
        self._evolution.tell(ranks.argsort().tolist())
        self.generations.append(tuple(losses.tolist()))


def first_heat(batch: int) -> int:
    """How many samples tell the better half from the worse. One alone misleads."""
    return min(batch, max(2, math.ceil(batch / 3)))


def is_gain(before: Losses, after: Losses) -> bool:
    """The task metric decides, unless it is tied or gains less than its noise."""
    gains = before.drops - after.drops
    if gains.mean() < -_TIED or gains.mean() > standard_error(gains) + _TIED:
        return bool(gains.mean() > 0)
    return _is_nearer(before.distances, after.distances)


def _is_nearer(before: Array, after: Array) -> bool:
    """Any change of scale reshuffles the rounding, so a small gain on a few samples may be luck."""
    gains = before - after
    noise = 2 * standard_error(gains)
    needed = np.clip(noise, LEAST_GAIN * before.mean(), CLEAR_GAIN * before.mean())
    if before.mean() < HARMLESS_LOSS:
        needed = max(noise, CLEAR_GAIN * before.mean()) if len(gains) > 3 else np.inf
    return bool(gains.mean() > needed)
