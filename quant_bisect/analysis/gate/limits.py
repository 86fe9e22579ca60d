"""The gate's limits, and the checks that come of applying them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from quant_bisect.analysis.verdict import HEALTHY_CENTRED_COSINE, HEALTHY_COSINE
from quant_bisect.errors import InputError, suggestion
from quant_bisect.metrics.task import TOLERATED_DROP


@dataclass(frozen=True)
class Check:
    name: str
    subject: str
    """An output, a block, or the model."""
    value: float
    limit: float
    at_most: bool
    passed: bool
    detail: str = ""

    @classmethod
    def at_least(
        cls, name: str, subject: str, value: float, limit: float, detail: str = ""
    ) -> Check:
        return cls(name, subject, value, limit, False, bool(value >= limit), detail)

    @classmethod
    def up_to(cls, name: str, subject: str, value: float, limit: float, detail: str = "") -> Check:
        return cls(name, subject, value, limit, True, bool(value <= limit), detail)


@dataclass(frozen=True)
class OutputLimits:
    min_cosine: float = HEALTHY_COSINE
    max_norm_error: float = 0.07
    min_slice_cosine: float = 0.9
    max_sample_loss: float = 0.2
    min_top1: float = 0.85
    min_centred_cosine: float = HEALTHY_CENTRED_COSINE
    min_neighbours: float = 0.7
    max_drop: float = TOLERATED_DROP


@dataclass(frozen=True)
class Limits:
    default: OutputLimits = OutputLimits()
    outputs: Mapping[str, OutputLimits] = field(default_factory=dict)
    blocks: Mapping[str, float] = field(default_factory=dict)
    """The least cosine at each block that a selector names."""

    def of(self, output: str) -> OutputLimits:
        return self.outputs.get(output, self.default)

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> Limits:
        """From the settings' `[gate]` table. What it leaves out keeps its default."""
        own = {key: value for key, value in table.items() if key not in ("outputs", "blocks")}
        known = [f.name for f in fields(OutputLimits)]
        default = replace(OutputLimits(), **_numbers(own, known, "gate"))
        outputs = {
            name: replace(default, **_of_output(values, known, f"gate.outputs.{name}"))
            for name, values in _table(table.get("outputs", {}), "gate.outputs").items()
        }
        blocks = {
            selector: limit
            for selector, values in _table(table.get("blocks", {}), "gate.blocks").items()
            for limit in _numbers(values, ["min_cosine"], f"gate.blocks.{selector}").values()
        }
        return cls(default, outputs, blocks)


def _of_output(table: Any, known: list[str], where: str) -> dict[str, float]:
    numbers = _numbers(table, known, where)
    if "max_drop" in numbers:
        raise InputError(
            f"[{where}] cannot have max-drop, since the task metric is of the whole model. "
            "Put it under [gate]."
        )
    return numbers


def _table(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(
            f"{where} must be a table. Write [{where}], then lines such as min-cosine = 0.99."
        )
    return value


def _numbers(table: Any, known: list[str], where: str) -> dict[str, float]:
    numbers = {}
    for key, value in _table(table, where).items():
        name = key.replace("-", "_")
        if name not in known:
            hint = suggestion(key, [word.replace("_", "-") for word in known])
            raise InputError(f"[{where}] has no limit {key}. {hint}")
        low, high = (-1, 1) if name.startswith("min") else (0, math.inf)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not low <= value <= high
        ):
            span = "from -1 to 1, not a percentage" if high == 1 else "of 0 or more"
            raise InputError(f"[{where}] {key} is {value!r}. Give it a number {span}.")
        numbers[name] = float(value)
    return numbers
