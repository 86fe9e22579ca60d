"""How many samples and trials a repair may spend."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np

from quant_bisect.errors import InputError

QUICK_WORK = 1.2e12
"""Multiply-accumulates, for the statistics and again for the trials."""
_SHARE_OF_LIMIT = 0.25
_FEWEST, _MOST_SAMPLES, _MOST_TRIALS = 8, 64, 48


def deadline_in(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"--time-limit is {seconds}. Give a number of seconds, as in 300.")
    return seconds and time.monotonic() + seconds


@dataclass(frozen=True)
class Effort:
    """By default it is counted in work and not in time, so that a seed gives one result."""

    passes: float
    """Of the float model, for each of those two stages."""
    pace: float
    """The seconds that a pass takes."""
    deadline: float | None

    @classmethod
    def of(cls, macs: int, pace: float, deadline: float | None) -> Effort:
        if deadline is None:
            return cls(QUICK_WORK / max(macs, 1), pace, None)
        return cls(_SHARE_OF_LIMIT * (deadline - time.monotonic()) / pace, pace, deadline)

    @property
    def samples(self) -> int:
        return self._bounded(self.passes, _MOST_SAMPLES)

    def trials(self, batch: int, families: int) -> int:
        """Faults of several kinds take more trials to tell apart."""
        return families * self._bounded(self.passes / batch / families, _MOST_TRIALS)

    def search_until(self, passes_after: int) -> float:
        """When a search must end, to leave time for that many passes."""
        return self.deadline - 1.5 * self.pace * passes_after if self.deadline else 0.0

    def _bounded(self, count: float, most: int) -> int:
        return int(np.clip(count, *((2, 4 * most) if self.deadline else (_FEWEST, most))))
