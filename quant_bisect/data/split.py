"""Divide samples into those that fit, those that choose and those that only report."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from quant_bisect.data import LABELS, Feed
from quant_bisect.errors import InputError

POOL_LIMITS = {192: 256 * 2**20, 48: 2**30, 8: math.inf}
"""A pool of at most that many samples may hold that many bytes."""


@dataclass(frozen=True)
class Split:
    fit: Sequence[Feed]
    choose: Sequence[Feed]
    report: Sequence[Feed]
    in_sample: bool = False
    """True if there was one sample, which then has all three roles."""

    @property
    def pool(self) -> Sequence[Feed]:
        """All but those that report, for a job that has nothing to choose."""
        return self.fit if self.choose is self.fit else [*self.fit, *self.choose]

    def alternating(self, kind: Callable[[Feed], Hashable]) -> "Split":
        """With each kind of sample taking its turn, so that a few from the front show them all."""

        def mixed(feeds: Sequence[Feed]) -> list[Feed]:
            turns: defaultdict[Hashable, Iterator[int]] = defaultdict(count)
            ranks = [next(turns[kind(feed)]) for feed in feeds]
            return [feeds[place] for place in np.argsort(ranks, kind="stable")]

        fit = mixed(self.fit)
        choose = fit if self.choose is self.fit else mixed(self.choose)
        return Split(fit, choose, mixed(self.report), self.in_sample)


def split(samples: Iterable[Feed], seed: int, *, report: bool = True) -> Split:
    """Half fit, a quarter choose, a quarter report. Under 8, those that fit also choose."""
    pool = [feed for _, feed in sorted(draw(samples, seed).items())]
    if len(pool) == 1:
        return Split(pool, pool, pool if report else [], in_sample=report)
    quarter = len(pool) // 4
    held = max(quarter, 1 if len(pool) < 5 else 2) if report else 0
    rest = pool[held:]
    if len(pool) < 8:
        return Split(rest, rest, pool[:held])
    return Split(rest[quarter:], rest[:quarter], pool[:held])


def fingerprint(feed: Feed) -> str:
    """It does not depend on the names of the inputs, nor on the label."""
    digest = hashlib.sha256()
    for array in (array for name, array in feed.items() if name != LABELS):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def draw(samples: Iterable[Feed], seed: int) -> dict[bytes, Feed]:
    """A bounded random subset, each under a random rank. A repeated sample is taken once, so that
    it cannot be on both sides of a split."""
    pool: dict[bytes, Feed] = {}
    size = 0
    for feed in filter(_has_values, samples):
        rank = hashlib.sha256(f"{seed}:{fingerprint(feed)}".encode()).digest()
        if rank not in pool:
            pool[rank] = feed
            size += size_of(feed)
        while not any(len(pool) <= n and size <= most for n, most in POOL_LIMITS.items()):
            size -= size_of(pool.pop(max(pool)))
    if not pool:
        raise InputError("Every sample is empty. Give samples that hold values.")
    return pool


def _has_values(feed: Feed) -> bool:
    return any(array.size for name, array in feed.items() if name != LABELS)


def size_of(feed: Feed) -> int:
    return sum(array.nbytes for array in feed.values())
