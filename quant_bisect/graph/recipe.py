"""Edits to a graph, and recipes made of them.

An edit with a `place` is to one operand of the node that computes `name`, so that it changes
nothing for the other readers of that tensor or constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.model import Quantizer
from quant_bisect.metrics import Array


class Operand(NamedTuple):
    name: str
    place: int


@dataclass(frozen=True)
class AddQuantizer:
    """Quantize an operand or, with no `place`, a tensor for all its readers."""

    name: str
    encoding: Encoding
    place: int | None = None


@dataclass(frozen=True)
class SetEncoding:
    """Give a quantizer another grid. Stored codes, and biases that depend on it, follow."""

    name: str
    encoding: Encoding


@dataclass(frozen=True)
class SwitchOff:
    """No rounding and no range. An absorbed Relu or Clip stays; a weight becomes float."""

    name: str


@dataclass(frozen=True, eq=False)
class Rescale:
    """`x * gain + offset` for an operand or, with no `place`, for the node's result.

    It is folded into a constant. An operand that is left out, as a bias may be, counts as zero.
    """

    name: str
    place: int | None
    gain: Array | None = None
    offset: Array | None = None


@dataclass(frozen=True, eq=False)
class SetCodes:
    """Replace a weight or a bias with these codes, which need not be the nearest ones. With no
    `place`, they are a new bias on the node's result."""

    name: str
    place: int | None
    encoding: Encoding
    codes: Array


QuantizerEdit = AddQuantizer | SetEncoding | SwitchOff
NodeEdit = AddQuantizer | Rescale | SetCodes
Edit = QuantizerEdit | NodeEdit


@dataclass(frozen=True)
class Recipe:
    """Edits in order. Those of a node apply one after another; of a quantizer's, the last holds."""

    edits: tuple[Edit, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, QuantizerEdit]:
        return {
            edit.name: edit
            for edit in self.edits
            if isinstance(edit, SetEncoding | SwitchOff)
            or (isinstance(edit, AddQuantizer) and edit.place is None)
        }

    @cached_property
    def by_node(self) -> Mapping[str, list[NodeEdit]]:
        found = defaultdict(list)
        for edit in self.edits:
            if isinstance(edit, Rescale | SetCodes) or (
                isinstance(edit, AddQuantizer) and edit.place is not None
            ):
                found[edit.name].append(edit)
        return dict(found)

    def then(self, edits: Iterable[Edit]) -> Recipe:
        return Recipe((*self.edits, *edits))

    def only(self, tensors: Collection[str], nodes: Collection[str]) -> Recipe:
        """The edits that hold for these quantizers or tensors, and for these nodes."""
        on_tensors = (self.by_name[name] for name in tensors if name in self.by_name)
        return Recipe((*on_tensors, *(e for name in nodes for e in self.by_node.get(name, ()))))

    def switching_off(self, quantizers: Iterable[Quantizer]) -> Recipe:
        return self.then(SwitchOff(quantizer.name) for quantizer in quantizers)

    def encoding(self, quantizer: Quantizer) -> Encoding | None:
        """The quantizer's encoding under this recipe, or None if it is off."""
        edit = self.by_name.get(quantizer.name)
        if edit is None:
            return quantizer.encoding
        return None if isinstance(edit, SwitchOff) else edit.encoding


UNCHANGED = Recipe()
