"""What a model's inputs accept, and safe conversion of arrays to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quant_bisect.data import LABELS
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics import Array

Shape = tuple[int, ...]
_LABEL_KEYS = (LABELS, "labels", "label")
UNNAMED = "arr_0"
"""The key of an array that was saved without a name."""


@dataclass(frozen=True)
class Input:
    """One model input. A size of None is dynamic; a shape of None is not declared."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    state: bool = False
    """If so, an output is fed back into it, and a sample need not give it."""

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(str(n or "?") for n in self.shape)
        return f"{self.name} ({self.dtype} [{sizes}])"

    @property
    def dynamic(self) -> bool:
        return self.shape is None or None in self.shape

    def accepts(self, shape: Sequence[int | None]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(None in (a, b) or a == b for a, b in zip(self.shape, shape, strict=True))
        )

    def sample_shape(self, shape: Shape, where: str, *, stacked: bool) -> Shape:
        """The shape of one sample in an array that holds one or more.

        In a `stacked` file every row is a sample, even if the model would take them all at once.
        """
        rows = self.shape[0] or 1 if self.shape else 1
        batch = (rows, *shape[1:])
        options = [shape, (1, *shape)] if not stacked or not self.shape else [(1, *shape)]
        if shape and shape[0] % rows == 0:
            options += [batch]
        for option in [*options, shape[1:]]:
            if self.accepts(option):
                return option
        raise InputError(
            f"{where}: an array of shape {list(shape)} does not fit the input {self}. "
            "Give it that shape, or stack such samples along a first axis."
        )

    def cast(self, array: Array, where: str) -> Array:
        """The array in this input's type. A conversion that changes the meaning is refused."""
        if self.name == LABELS:
            return array
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{where}: {self.name} holds NaN. Repair or remove that sample.")
        if array.dtype == self.dtype:
            return array
        kinds = array.dtype.kind + self.dtype.kind
        if set(kinds) <= set("biuf"):
            with np.errstate(all="ignore"):
                converted = array.astype(self.dtype)
            if kinds == "ff" and np.array_equal(np.isinf(array), np.isinf(converted)):
                return converted
            flags = array.dtype.kind != "f" and np.isin(array, (0, 1)).all()
            if flags or ("f" not in kinds and np.array_equal(array, converted)):
                return converted
        raise InputError(
            f"{where}: {array.dtype} values cannot safely be given to the input {self}. "
            f"Apply the model's own preprocessing and save them as {self.dtype}."
        )


LABEL = Input(LABELS, np.dtype(object), None)
"""Among the inputs, this asks for labels of any type and shape, if the data has them."""
CLASS_LABEL = Input(LABELS, np.dtype(int), None)
"""This asks for labels only if they are whole numbers, as many for each sample."""


def without_labels(inputs: Sequence[Input]) -> list[Input]:
    return [spec for spec in inputs if spec.name != LABELS]


def required(inputs: Sequence[Input]) -> list[Input]:
    """Those that every sample must give."""
    return [spec for spec in without_labels(inputs) if not spec.state]


def assign(names: Collection[str], inputs: Sequence[Input], where: str) -> dict[str, Input]:
    """Which of the named arrays goes to which input. Other arrays are ignored."""
    asked = [spec for spec in inputs if spec.name == LABELS]
    inputs, needed = without_labels(inputs), required(inputs)
    spare = [
        key for key in _LABEL_KEYS if key in names and all(key != spec.name for spec in inputs)
    ]
    label = dict(zip(spare, asked, strict=False))
    if all(spec.name in names for spec in needed):
        return {spec.name: spec for spec in inputs if spec.name in names} | label
    if len(needed) == 1 and [name for name in names if name not in spare] == [UNNAMED]:
        return {UNNAMED: needed[0]} | label
    held = "one unnamed array" if list(names) == [UNNAMED] else listing(names)
    raise InputError(
        f"{where} holds {held}, but the model takes {listing(needed)}. "
        "Name each array after its input, in an .npz file or a dictionary. "
        "An input that is fed from an output goes in --state."
    )
