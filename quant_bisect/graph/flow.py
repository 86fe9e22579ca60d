"""Follow the signal through a graph, ignoring quantizers, constants and shape arithmetic."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from quant_bisect.graph import ops
from quant_bisect.graph.model import Branch, Graph, Node
from quant_bisect.metrics.objective import Layout

_CARRIES = ops.RESHAPES | ops.COPIES | {"Expand", "Tile"}
_REACH = 8
"""The most operators to look through when following one strand."""


class Flow:
    """The operators that work on the inputs' values. Tensors are named as before any quantizer."""

    def __init__(self, graph: Graph, taken: Collection[Branch] | None = None) -> None:
        """If the branches that are `taken` are given, the others are left out."""
        self.graph = graph
        self.depth = {spec.name: 0 for spec in graph.inputs}
        """For each tensor of the signal, the most layers on a path to it."""
        self.operands: dict[Node, tuple[str, ...]] = {}
        """For each operator, in order, its inputs that belong to the signal."""
        self.weights: dict[Node, str] = {}
        """For each layer, the input that holds its weight."""
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.operators:
            sources = dict.fromkeys(map(graph.source, node.reads))
            operands = tuple(name for name in sources if name in self.depth)
            idle = node.branch and taken is not None and node.branch not in taken
            if idle or not operands or node.op in ops.SHAPE_READERS:
                continue
            self.operands[node] = operands
            if weight := self._weight(node):
                self.weights[node] = weight
            depth = max(self.depth[name] for name in operands) + (node in self.weights)
            self.depth.update((name, depth) for name in node.outputs if name)
            for name in operands:
                self.readers[name].append(node)

    def producer(self, name: str) -> Node | None:
        node = self.graph.producer.get(name)
        return node if node in self.operands else None

    def strand(self, name: str, through: Collection[str]) -> Iterator[str]:
        """The tensor, then its ancestors for as long as one operand passes through these ops."""
        yield name
        for _ in range(_REACH):
            node = self.producer(name)
            if node is None or node.op not in through or len(self.operands[node]) > 1:
                return
            name = self.operands[node][0]
            yield name

    def origin(self, name: str, through: Collection[str]) -> str:
        """The far end of the tensor's strand."""
        return list(self.strand(name, through))[-1]

    @cached_property
    def attention(self) -> dict[Node, str]:
        """Each Softmax whose result weighs other values, with the tensor of those values."""
        found = {}
        for node in self.operands:
            frontier = [node.output] if node.op == "Softmax" else []
            for _ in range(_REACH):
                steps = [(name, reader) for name in frontier for reader in self.readers[name]]
                for name, reader in steps:
                    if reader.op in ops.PRODUCTS and len(self.operands[reader]) == 2:
                        found[node] = next(n for n in self.operands[reader] if n != name)
                frontier = list({r.output for _, r in steps if r.op not in ops.LAYERS})
        return found

    @cached_property
    def scores(self) -> dict[str, Node]:
        """All that goes into attention scores, masks too, with the first Softmax it feeds."""
        found: dict[str, Node] = {}
        for softmax in self.attention:
            pending = list(self.operands[softmax])
            while pending:
                name = pending.pop()
                if name not in found:
                    found[name] = softmax
                    node = self.producer(name)
                    if node and node.op not in ops.PRODUCTS and node not in self.weights:
                        pending += self.operands[node]
        return found

    @cached_property
    def masked_scores(self) -> str | None:
        """The input of the first attention Softmax, if a model input masks it."""
        softmax = next(iter(self.attention), None)
        if softmax and any(self.scores.get(spec.name) is softmax for spec in self.graph.inputs):
            return self.operands[softmax][0]
        return None

    def layout(self, name: str, *, final: bool = False) -> Layout:
        """Only a `final` tensor can be logits."""
        name = self.graph.source(self.graph.alternatives(self.graph.source(name))[0])
        return Layout(self._channel_axes.get(name, -1), final and self._holds_logits(name))

    def is_cache(self, name: str) -> bool:
        """Whether an output only hands attention's keys or values on, for the next step."""
        sources = [self.origin(self.graph.source(n), _CARRIES) for n in self._chosen(name)]
        made = [source for source in sources if source in self.depth]
        return bool(made) and all(source in self._attended for source in made)

    def _chosen(self, name: str) -> list[str]:
        return self.graph.alternatives(self.origin(self.graph.source(name), ops.COPIES))

    @cached_property
    def _attended(self) -> set[str]:
        """The queries, keys and values, as each is before it is rearranged or scaled."""
        found: set[str] = set()
        for node, operands in self.operands.items():
            products = node.op in ops.PRODUCTS and len(operands) == 2
            weighs = not self._values.isdisjoint(operands)
            if products and (weighs or node.output in self.scores):
                names = (name for name in operands if not weighs or name in self._values)
                found.update(self.origin(name, _CARRIES | {"Mul", "Div"}) for name in names)
            elif node.op in ops.FUSED_ATTENTION:
                found.update(node.outputs[1:3])
        return found

    @cached_property
    def _values(self) -> set[str]:
        return set(self.attention.values())

    @cached_property
    def _channel_axes(self) -> dict[str, int]:
        """The tensors whose channels are not last."""
        axes = {
            spec.name: 1
            for spec in self.graph.inputs
            if any(reader.op in ops.CHANNELS_FIRST for reader in self.readers[spec.name])
        }
        for node, operands in self.operands.items():
            axis = next((axes[name] for name in operands if name in axes), -1)
            if node.op in ops.CHANNELS_FIRST:
                axis = 1
            elif node.op in ops.PRODUCTS | ops.TOKEN_NORMS or node in self.weights:
                axis = -1
            elif node.op == "Transpose" and (order := node.attribute("perm")):
                moved = axis % len(order)
                axis = order.index(moved) if moved in order[:-1] and order[0] != moved else -1
            elif node.op in ops.RESHAPES and axis != 1:
                axis = -1
            if axis != -1:
                axes.update(dict.fromkeys(node.outputs, axis))
        return axes

    def _holds_logits(self, name: str) -> bool:
        """A classifier's head: a Softmax, a linear layer, or a convolution that is pooled away."""
        through = ops.RESHAPES | ops.COPIES | ops.GLOBAL_POOLS | {"Add", "Mul", "Div", "Slice"}
        *passed, last = map(self.producer, self.strand(name, through))
        if last is None or last in self.attention:
            return False
        pooled = any(node and node.op in ops.GLOBAL_POOLS | {"Flatten"} for node in passed)
        linear = last in self.weights and last.op in ops.PRODUCTS
        return last.op in ops.SOFTMAXES or linear or (pooled and last.op in ops.CONVOLUTIONS)

    def _weight(self, node: Node) -> str | None:
        if node.op not in ops.LAYERS:
            return None
        if node.op == "Gather":
            table = self.graph.constant(self.graph.source(node.inputs[0]))
            embeds = table is not None and table.ndim == 2 and table.dtype != np.int64
            return node.inputs[0] if embeds else None
        places = (3,) if node.op.startswith(("QLinear", "QGemm")) else (1, 0)
        names = (node.input(place) for place in places)
        return next((n for n in names if n and self.graph.source(n) not in self.depth), None)
