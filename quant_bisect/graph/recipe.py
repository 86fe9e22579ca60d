"""Edits to a graph's quantizers, and recipes made of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.model import Quantizer


@dataclass(frozen=True)
class AddQuantizer:
    """Quantize a tensor or a weight, for all its readers."""

    name: str
    encoding: Encoding


@dataclass(frozen=True)
class SetEncoding:
    """Give a quantizer another grid. Stored codes, and biases that depend on it, follow."""

    name: str
    encoding: Encoding


@dataclass(frozen=True)
class SwitchOff:
    """No rounding and no range. An absorbed Relu or Clip stays; a weight becomes float."""

    name: str


Edit = AddQuantizer | SetEncoding | SwitchOff


@dataclass(frozen=True)
class Recipe:
    """Edits in order. The last one for a name holds."""

    edits: tuple[Edit, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Edit]:
        return {edit.name: edit for edit in self.edits}

    def then(self, edits: Iterable[Edit]) -> Recipe:
        return Recipe((*self.edits, *edits))

    def switching_off(self, quantizers: Iterable[Quantizer]) -> Recipe:
        return self.then(SwitchOff(quantizer.name) for quantizer in quantizers)

    def encoding(self, quantizer: Quantizer) -> Encoding | None:
        """The quantizer's encoding under this recipe, or None if it is off."""
        edit = self.by_name.get(quantizer.name)
        if edit is None:
            return quantizer.encoding
        return None if isinstance(edit, SwitchOff) else edit.encoding


UNCHANGED = Recipe()
