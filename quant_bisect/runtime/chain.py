"""A graph run as one session per segment, so that it can be watched, edited and resumed."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import ValueInfoProto, helper

from quant_bisect.graph.lowering import fragment
from quant_bisect.graph.model import Graph
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import Segment
from quant_bisect.runtime.sessions import Runtime, Session

Live = Mapping[str, Any]
"""The tensors that cross a boundary."""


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
    _session: Session | None = None
    _building: threading.Lock = field(default_factory=threading.Lock)

    def run(self, live: Live) -> Live:
        """The live tensors, and those that this segment makes."""
        if not self.segment.outputs:
            return live
        feed = {name: live[name] for name in self.segment.inputs}
        with self._building:
            self._session = self._session or self._build(feed)
        return {**live, **dict(zip(self.segment.outputs, self._session(feed), strict=False))}

    def survivors(self, live: Live) -> Live:
        return {name: value for name, value in live.items() if name not in self.segment.expired}

    def _build(self, feed: Live) -> Session:
        inputs = [self._describe(name, value) for name, value in feed.items()]
        outputs = [*self.segment.outputs.values(), *self.segment.shared]
        model = fragment(self.graph, self.recipe, self.segment.nodes, inputs, outputs)
        return self.runtime.open(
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
            size if size == actual else None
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
            fresh = Step(step.runtime, step.graph, step.segment, own, step.literal, step.deployed)
            steps.append(step if own == step.recipe else fresh)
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


def _touching(recipe: Recipe, segment: Segment) -> Recipe:
    return recipe.only(segment.editable, [node.output for node in segment.nodes])
