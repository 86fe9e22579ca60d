"""Quantizers that depend on each other: shared grids, and biases that follow their layer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.model import Graph, Node, Quantizer, Role
from quant_bisect.graph.recipe import SetEncoding


@dataclass(frozen=True, eq=False)
class Group:
    """Activation quantizers that share one grid across Reshape, Transpose, MaxPool and the like."""

    members: tuple[Quantizer, ...]
    clip: Bounds
    """What the grid must stay inside, to keep standing in for a Relu or Clip."""
    readers: tuple[tuple[Node, str], ...]
    """The operators that use the values, each with the DQ output that it reads."""

    @property
    def name(self) -> str:
        return self.members[0].name

    def set_to(self, encoding: Encoding) -> list[SetEncoding]:
        return [SetEncoding(member.name, encoding) for member in self.members]


def find_groups(graph: Graph) -> list[Group]:
    """Every activation quantizer, once, in graph order."""
    leader = {quantizer: quantizer for quantizer in graph.activations}

    def find(quantizer: Quantizer) -> Quantizer:
        while leader[quantizer] is not quantizer:
            leader[quantizer] = leader[leader[quantizer]]
            quantizer = leader[quantizer]
        return quantizer

    first_on: dict[tuple[str, Encoding], Quantizer] = {}
    for quantizer in graph.activations:
        sibling = first_on.setdefault((quantizer.tensor, quantizer.encoding), quantizer)
        for other in [sibling, *_upstream(graph, quantizer)]:
            if other in leader and other.encoding == quantizer.encoding:
                leader[find(quantizer)] = find(other)
    members = defaultdict(list)
    for quantizer in graph.activations:
        members[find(quantizer)].append(quantizer)
    return [_group(graph, quantizers) for quantizers in members.values()]


def witness(graph: Graph, group: Group) -> Quantizer:
    """The member that sees all the group's values."""
    producers = ((member, graph.producer.get(member.tensor)) for member in group.members)
    return next((m for m, node in producers if node and node.op == "Concat"), group.members[0])


def bias_factors(graph: Graph, bias: Quantizer) -> tuple[Quantizer, Quantizer] | None:
    """The input and weight quantizers whose scales multiply to an int32 bias's scale."""
    readers = graph.readers.get(bias.outputs[0], [])
    if bias.role is not Role.BIAS or len(readers) != 1:
        return None
    layers = readers
    if readers[0].op == "Add":
        layers = [
            graph.producer[n] for n in map(graph.source, readers[0].inputs) if n in graph.producer
        ]
    for layer in layers:
        data, weight = graph.behind.get(layer.input(0)), graph.behind.get(layer.input(1))
        if data and weight and data.encoding.per_tensor:
            product = (data.encoding.scale * weight.encoding.scale).ravel()
            scale = bias.encoding.scale.ravel()
            if product.size in (1, scale.size) and np.allclose(product, scale, 1e-3, 0):
                return data, weight
    return None


def _upstream(graph: Graph, quantizer: Quantizer) -> Iterator[Quantizer]:
    """The quantizers whose values reach this one unchanged."""
    node = graph.producer.get(quantizer.tensor)
    if node and (node.op in ops.MOVES or node.op == "Concat"):
        moved = node.inputs if node.op == "Concat" else node.inputs[:1]
        yield from (graph.behind[name] for name in moved if name in graph.behind)


def _group(graph: Graph, members: list[Quantizer]) -> Group:
    tensors = {member.tensor for member in members}
    clip = Bounds()
    for member in members:
        clip = clip.within(graph.absorbed.get(member.name, Bounds()))
    readers = [
        (reader, name)
        for member in members
        for name in member.outputs
        for reader in graph.readers.get(name, ())
        if reader.op not in ops.SHAPE_READERS and tensors.isdisjoint(reader.outputs)
    ]
    return Group(tuple(members), clip, tuple(readers))
