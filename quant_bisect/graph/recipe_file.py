"""Edits as JSON values. Arrays of more than a few values are kept apart, under a name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.recipe import (
    AddQuantizer,
    Edit,
    Recipe,
    Rescale,
    SetCodes,
    SetEncoding,
    SwitchOff,
)
from quant_bisect.metrics import Array

_KINDS: dict[str, type[Edit]] = {
    "add-quantizer": AddQuantizer,
    "set-encoding": SetEncoding,
    "switch-off": SwitchOff,
    "rescale": Rescale,
    "set-codes": SetCodes,
}
_INLINE = 4


def to_json(recipe: Recipe) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    arrays: dict[str, Array] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Encoding):
            return fields(value) | {"dtype": value.type_name}
        if not isinstance(value, np.ndarray | np.generic):
            return value
        array = np.asarray(value if value.dtype.kind in "fiu" else value.astype(np.int8))
        if array.size <= _INLINE:
            return {"type": array.dtype.name, "values": array.tolist()}
        arrays[name := str(len(arrays))] = array
        return {"array": name}

    def fields(item: Any) -> dict[str, Any]:
        return {f.name: plain(getattr(item, f.name)) for f in dataclasses.fields(item)}

    names = {kind: name for name, kind in _KINDS.items()}
    return [{"edit": names[type(edit)], **fields(edit)} for edit in recipe.edits], arrays


def from_json(edits: list[dict[str, Any]], arrays: Mapping[str, Array]) -> Recipe:
    """Raises KeyError, TypeError or ValueError for what `to_json` cannot have given."""

    def built(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return arrays[value["array"]]
        if "values" in value:
            return np.array(value["values"], value["type"])
        parts = {name: built(part) for name, part in value.items()}
        if "edit" in parts:
            return _KINDS[parts.pop("edit")](**parts)
        return Encoding(TensorProto.DataType.Value(parts.pop("dtype").upper()), **parts)

    return Recipe(tuple(map(built, edits)))
