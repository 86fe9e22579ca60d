"""What `fix` is asked for, and the recipe that it arrives at, with its account."""

from collections.abc import Sequence
from dataclasses import dataclass

from quant_bisect.calib.goal import Goal
from quant_bisect.errors import InputError
from quant_bisect.graph.model import Node
from quant_bisect.graph.recipe import Recipe
from quant_bisect.targets import Target


@dataclass(frozen=True)
class Wish:
    """What `fix` was asked for."""

    target: Target
    goal: Goal
    minimal: bool
    portable: bool
    fp16: bool
    deadline: float | None
    memory: int
    seed: int

    def __post_init__(self) -> None:
        if self.fp16 and self.target is not Target.TENSORRT:
            raise InputError("--fp16 is for an engine. Add --target tensorrt.")
        if self.portable and (self.minimal or self.target is not Target.ORT):
            raise InputError(
                "--portable quantizes afresh for a CPU. Leave out --minimal and --target."
            )
        if self.minimal and self.target is Target.NPU:
            raise InputError("An NPU needs every operator quantized its own way. Drop --minimal.")


@dataclass(frozen=True)
class Gain:
    """The error after a step. A `local` one is the layers' mean, relative to their outputs, and
    follows from the statistics. The others are the objective's distance at the final output."""

    step: str
    error: float
    local: bool
    kept: bool = True


@dataclass(frozen=True)
class Spared:
    tensor: str
    block: str
    remedy: str
    """`float`, `16-bit`, `off`, `per-channel` or `new range`."""
    damage: float
    """The loss that it was estimated to cause."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    gains: Sequence[Gain] = ()
    spared: Sequence[Spared] = ()
    integer: Sequence[Node] = ()
    """The operators that are meant to run in integers."""
    wide: tuple[int, int] | None = None
    """For an NPU, the activation quantizers at 16 bits, and all of them."""
    float_tail: Sequence[Node] = ()
    unsupported: Sequence[Node] = ()
    skipped: Sequence[Node] = ()
    """The layers of a kind that is not quantized."""
    needs_vnni: bool = False
    evaluations: int = 0
