"""A graph run as one session per segment, so that it can be watched, edited and resumed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from quant_bisect.graph.lowering import fragment
from quant_bisect.graph.model import Branch, Graph, Node
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.segments import Segment, cut
from quant_bisect.runtime.sessions import Runtime, Session

Live = Mapping[str, Any]
"""The tensors that cross a boundary."""
Taken = frozenset[Branch]

_TAKEN = "\0"
"""Under this name, which no tensor has, the branches that a sample takes cross with them."""
_ABSENT = np.zeros(0, np.float32)


@dataclass(eq=False)
class Step:
    """A segment with the edits that touch it. Its session is built when it first runs."""

    runtime: Runtime
    graph: Graph
    segment: Segment
    recipe: Recipe
    literal: bool
    deployed: bool = False
    """Whether it runs on the runtime's provider."""
    _sessions: dict[Taken, tuple[Segment, Session]] = field(default_factory=dict)
    _building: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._tests = {name: self.of(x, self.recipe) for name, x in self.segment.tests.items()}

    def of(self, segment: Segment, recipe: Recipe) -> Step:
        return Step(self.runtime, self.graph, segment, recipe, self.literal, self.deployed)

    def run(self, live: Live) -> Live:
        """The live tensors, and those that this segment makes. Those of a branch that the sample
        does not take are empty."""
        live = self.routed(live)
        taken = live.get(_TAKEN, frozenset())
        with self._building:
            if taken not in self._sessions:
                self._sessions[taken] = self._build(live, taken)
        segment, session = self._sessions[taken]
        results = session({name: live[name] for name in segment.inputs})
        made = dict(zip(segment.outputs, results, strict=False))
        return {**live, **dict.fromkeys(self.segment.outputs, _ABSENT), **made}

    def routed(self, live: Live) -> Live:
        """With the branches that the sample takes, if this is the first step."""
        taken: Taken = frozenset()
        for branch in self.graph.branches.values() if self._tests else ():
            if branch.parent is None or branch.parent in taken:
                found = self._tests[branch.condition].run({**live, _TAKEN: taken})
                taken |= {branch} if found[branch.condition].all() == branch.when else set()
        return {**live, _TAKEN: taken} if self._tests else live

    def survivors(self, live: Live) -> Live:
        return {name: value for name, value in live.items() if name not in self.segment.expired}

    def _build(self, live: Live, taken: Taken) -> tuple[Segment, Session]:
        segment = self.segment.along(self.graph, taken) if taken else self.segment
        if not segment.outputs:
            return segment, _nothing
        inputs = [self._describe(name, live[name]) for name in segment.inputs]
        outputs = [*segment.outputs.values(), *segment.shared]
        model = fragment(
            self.graph, self.recipe, segment.nodes, inputs, outputs, literal=self.literal
        )
        return segment, self.runtime.open(
            model, self.graph.storage, literal=self.literal, deployed=self.deployed
        )

    def _describe(self, name: str, value: Any) -> ValueInfoProto:
        """Shapes matter, because onnxruntime chooses its fusions by them."""
        known = self.graph.types.get(name)
        if isinstance(value, list) and known:
            return helper.make_value_info(name, known)
        dims = [dim.dim_value for dim in known.tensor_type.shape.dim] if known else []
        fixed = dims if len(dims) == value.ndim else [0] * value.ndim
        shape = [
            size if 0 < size == actual else None
            for size, actual in zip(fixed, value.shape, strict=True)
        ]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), shape
        )


@dataclass(frozen=True)
class Chain:
    steps: Sequence[Step]

    @classmethod
    def of(
        cls,
        runtime: Runtime,
        graph: Graph,
        segments: Sequence[Segment],
        recipe: Recipe,
        *,
        literal: bool = False,
        deployed: bool = False,
    ) -> Chain:
        literal = literal and graph.quantized
        return cls(
            [Step(runtime, graph, s, _touching(recipe, s), literal, deployed) for s in segments]
        )

    def edited(self, recipe: Recipe) -> Chain:
        """The chain for another recipe. Steps that it does not change are shared, not rebuilt."""
        steps = []
        for step in self.steps:
            own = _touching(recipe, step.segment)
            steps.append(step if own == step.recipe else step.of(step.segment, own))
        return Chain(steps)

    def shared_with(self, other: Chain) -> int:
        """How many steps both chains begin with."""
        pairs = enumerate(zip(self.steps, other.steps, strict=True))
        return next((index for index, (a, b) in pairs if a is not b), len(self.steps))

    def watch(self, live: Live) -> Iterator[Live]:
        """What can be read after each step. Nothing is kept longer than a later step needs it."""
        for step in self.steps:
            live = step.run(live)
            yield live
            live = step.survivors(live)

    def run(self, live: Live, start: int = 0, stop: int | None = None) -> Live:
        """From the boundary before step `start` to the one before `stop`, or to the outputs."""
        for step in self.steps[start:stop]:
            live = step.run(live)
            live = live if step is self.steps[-1] else step.survivors(live)
        return live


def router(runtime: Runtime, graph: Graph) -> Callable[[Live], Taken]:
    """What tells the branches that a sample takes."""
    if not graph.branches:
        return lambda _: frozenset()
    step = Step(runtime, graph, cut(graph, [""], [()])[0], UNCHANGED, graph.quantized)
    return lambda feed: frozenset(step.routed(feed)[_TAKEN])


def has_run(node: Node, live: Live) -> bool:
    return node.branch is None or node.branch in live[_TAKEN]


def _touching(recipe: Recipe, segment: Segment) -> Recipe:
    parts = (segment, *segment.tests.values())
    tensors = dict.fromkeys(name for part in parts for name in part.editable)
    return recipe.only(tensors, dict.fromkeys(node.output for part in parts for node in part.nodes))


def _nothing(_: Live) -> list[Any]:
    return []
