"""Follow outliers upstream to where they are born."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from quant_bisect.graph.flow import Flow
from quant_bisect.metrics.spread import Spread

SPIKY = 0.15
"""The bulk of a tensor with outliers takes less than this share of its range."""
SAME_OUTLIER = 8
"""An ancestor whose peak is this many times lower does not hold the outlier yet."""


def is_spiky(spread: Spread) -> bool:
    (low, high), (least, most) = spread.ordinary, spread.extremes
    return max(high, 0) - min(low, 0) < SPIKY * (max(most, 0) - min(least, 0))


@dataclass(frozen=True)
class Lineage:
    flow: Flow
    spreads: Mapping[str, Spread]

    def ancestors(self, name: str) -> list[str]:
        """The tensor, and those that carried its outliers, back to the first."""
        line, peak = [name], self.spreads[name].peak
        while True:
            parents = [p for p in self._parents(line[-1]) if is_spiky(self.spreads[p])]
            parent = max(parents, key=lambda p: self.spreads[p].peak, default=None)
            if parent is None or self.spreads[parent].peak < peak / SAME_OUTLIER:
                return line
            line.append(parent)
            peak = max(peak, self.spreads[parent].peak)

    def families(self, names: Sequence[str]) -> dict[str, str]:
        """For each tensor, the birth of the largest outlier whose line its own line meets."""
        birth: dict[str, str] = {}
        for name in sorted(names, key=lambda name: -self.spreads[name].peak):
            line = self.ancestors(name)
            first = next((birth[tensor] for tensor in line if tensor in birth), line[-1])
            birth = dict.fromkeys(line, first) | birth
        return birth

    def _parents(self, name: str) -> Iterator[str]:
        """The nearest tensors upstream that were screened."""
        pending, seen = [name], {name}
        while pending:
            node = self.flow.producer(pending.pop())
            for operand in self.flow.operands[node] if node else ():
                if operand in self.spreads:
                    yield operand
                elif operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
