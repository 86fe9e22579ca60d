"""Remedies that keep a user's quantized graph: a better grid for a quantizer, or none."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.calib.observer import Observer
from quant_bisect.calib.remedies import FEWEST_INTEGER_WEIGHTS, Cost, Remedies, by_family
from quant_bisect.calib.smoothing import Member
from quant_bisect.calib.statistics import Channels
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.groups import Group, find_groups
from quant_bisect.graph.layers import weight_axis
from quant_bisect.graph.model import Quantizer, Role
from quant_bisect.graph.ops import PER_CHANNEL_OPSET
from quant_bisect.graph.recipe import Recipe, SetEncoding, SwitchOff
from quant_bisect.metrics import Array
from quant_bisect.targets.placement import WEIGHTED, Form

BETTER = 0.25
"""A new grid is tried before none at all if it leaves at most this share of the local error."""


@dataclass(frozen=True, eq=False)
class Change:
    """A new `encoding` for quantizers that go together or, with None, their removal."""

    quantizers: tuple[Quantizer, ...]
    encoding: Encoding | None
    error: float
    """The local error that it removes."""
    weights: int = 0
    """How many weights of layers it leaves unquantized."""

    @property
    def remedy(self) -> str:
        if self.encoding is None:
            return "off"
        return "new range" if self.encoding.per_tensor else "per-channel"


class FewestEdits(Remedies[Change]):
    def __init__(self, observer: Observer, base: Recipe) -> None:
        """`base` holds the edits that the target requires."""
        self._flow, self._base, graph = observer.flow, base, observer.flow.graph
        groups = [group for group in find_groups(graph) if base.encoding(group.members[0])]
        seen = observer.observe_groups(groups)
        stored = [q for q in graph.quantizers.values() if q.role is not Role.ACTIVATION]
        changes = [
            self._for_group(group, seen[group.name]) for group in groups if group.name in seen
        ]
        changes += observer.runtime.map(self._for_constant, filter(base.encoding, stored))
        self._changes = sorted(
            filter(None, changes), key=lambda c: c[0].quantizers[0].nodes[-1].index
        )
        self._weights = sum(options[-1].weights for options in self._changes)
        self._all_off = base.switching_off(q for c in self._changes for q in c[0].quantizers)

    @property
    def local_errors(self) -> Mapping[Change, float]:
        """The removals stand for their quantizers."""
        return {options[-1]: sum(c.error for c in options) for options in self._changes}

    def families(self) -> list[list[Change]]:
        return by_family(self._flow, self.local_errors, lambda c: (q.tensor for q in c.quantizers))

    def only(self, items: Collection[Change]) -> Recipe:
        on = {quantizer.name for change in items for quantizer in change.quantizers}
        edits = self._all_off.edits[len(self._base.edits) :]
        return self._base.then(edit for edit in edits if edit.name not in on)

    def sparing(self, items: Collection[Change]) -> Recipe:
        return self._base.then(
            SetEncoding(q.name, change.encoding) if change.encoding else SwitchOff(q.name)
            for change in in_order(items)
            for q in change.quantizers
        )

    def cost(self, spared: Collection[Change]) -> Cost:
        left = 1 - sum(change.weights for change in spared) / (self._weights or 1)
        edits = sum(len(change.quantizers) for change in spared)
        return Cost(1 + edits, True, left >= FEWEST_INTEGER_WEIGHTS)

    def ranked(self, damage: Mapping[Change, float], *, thrifty: bool) -> list[Change]:
        """A quantizer's damage is divided between its changes as its local error is."""
        whole = self.local_errors
        divided = {
            change: damage[options[-1]] * (change.error + 1e-12) / (whole[options[-1]] + 1e-12)
            for options in self._changes
            for change in options
        }
        return super().ranked(divided, thrifty=thrifty)

    def _for_group(self, group: Group, seen: Channels) -> list[Change]:
        old, new = self._encoding(group.members[0]).on(*seen.extremes), None
        if old.per_tensor and not (seen.filled or group.members[0].encoding.dynamic):
            bounds = Member(seen).alone(Form(old.dtype, symmetric=old.symmetric)).bounds
            new = old.covering(*bounds.within(group.clip), symmetric=old.symmetric)
        sound = old.valid and old.per_tensor and all(q.consistent for q in group.members)
        errors = seen.error_of(old) if sound else 1.0, seen.error_of(new) if new else 1.0
        return list(_changes(group.members, new, errors, 0))

    def _for_constant(self, quantizer: Quantizer) -> list[Change]:
        old, values = self._encoding(quantizer), self._flow.graph.unrounded(quantizer)
        readers = self._flow.graph.readers.get(quantizer.outputs[0], [])
        layers = [node for node in readers if node in self._flow.weights and node.op in WEIGHTED]
        new = None
        plain = len(layers) == 1 and (values.ndim == 2 or layers[0].op == "Conv")
        if plain and layers[0].input(1) in quantizer.outputs:
            new = self._per_channel(old, values, weight_axis(layers[0]))
        errors = _error(old, values), _error(new, values) if new else 1.0
        if quantizer.role is Role.BIAS and errors[0] < 1e-3:
            return []
        return list(_changes((quantizer,), new, errors, values.size * bool(layers)))

    def _per_channel(self, old: Encoding, values: Array, axis: int) -> Encoding | None:
        if not old.per_tensor or self._flow.graph.opset < PER_CHANNEL_OPSET:
            return None
        sizes = np.abs(values).max(axis=tuple(a for a in range(values.ndim) if a != axis))
        return replace(old, axis=axis).covering(0.0, sizes, symmetric=True)

    def _encoding(self, quantizer: Quantizer) -> Encoding:
        return self._base.encoding(quantizer) or quantizer.encoding


def in_order(changes: Collection[Change]) -> list[Change]:
    """A quantizer's removal comes last, and so holds over its new grid."""
    return sorted(changes, key=lambda change: change.encoding is None)


def _changes(
    quantizers: tuple[Quantizer, ...], new: Encoding | None, errors: Sequence[float], weights: int
) -> Iterator[Change]:
    before, after = errors
    if new and after < BETTER * before:
        yield Change(quantizers, new, before - after)
        before = after
    yield Change(quantizers, None, before, weights)


def _error(encoding: Encoding, values: Array) -> float:
    if not encoding.valid:
        return 1.0
    noise = np.square(encoding.fake_quantize(values) - values).sum()
    return float(np.fmin(noise / (np.square(values).sum() or 1), 1))
