"""Cut a graph into consecutive segments that can each run as a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import helper

from quant_bisect.graph import ops
from quant_bisect.graph.model import Branch, Graph, Node


@dataclass(frozen=True)
class Segment:
    nodes: tuple[Node, ...]
    """Its operators, with the quantizers and constants that they read."""
    inputs: tuple[str, ...]
    outputs: Mapping[str, str]
    """For each tensor that it hands on, the tensor of the file that holds the value."""
    shared: tuple[str, ...]
    """DQ outputs that other segments also read. onnxruntime fuses a Q differently when it has one
    reader, so these are made outputs too, and dropped."""
    expired: frozenset[str]
    """Live tensors that no later segment needs."""
    editable: tuple[str, ...]
    """The names whose edits change this segment."""
    tests: Mapping[str, Segment] = field(default_factory=dict)
    """In the first segment: for the condition of each If, what computes it from the inputs."""

    def along(self, graph: Graph, taken: Collection[Branch]) -> Segment:
        """What runs on a sample that takes these branches."""

        def runs(name: str) -> bool:
            node = graph.producer.get(name)
            return not (node and node.branch) or node.branch in taken

        nodes = [x for n in self.nodes if runs(n.output) for x in _chosen(graph, n, taken)]
        outputs = {name: held for name, held in self.outputs.items() if runs(held)}
        read = {name for node in nodes for name in node.reads}
        return replace(
            self,
            nodes=tuple(nodes),
            inputs=tuple(name for name in self.inputs if name in read),
            outputs=outputs,
            shared=tuple(filter(runs, self.shared)),
        )


def partition(graph: Graph, ends: Iterable[Iterable[str]]) -> list[list[Node]]:
    """Give each operator to the first group of `ends` that needs it. Linear in the graph."""
    free = set(graph.operators)
    parts = []
    for names in ends:
        part, pending = [], list(names)
        while pending:
            node = graph.producer.get(graph.source(pending.pop()))
            if node is not None and node in free:
                free.remove(node)
                part.append(node)
                pending += node.reads
        parts.append(sorted(part, key=lambda node: node.index))
    return parts


def cut(graph: Graph, ends: Sequence[str], wanted: Sequence[Collection[str]]) -> list[Segment]:
    """One segment up to each of `ends`, after which the tensors in `wanted` can be read.

    A tensor that is only passed on crosses the boundary already rounded, and is rounded again on
    the other side, which changes nothing. Both sides thus keep their DQ-operator-Q groups whole,
    and onnxruntime gives them the integer kernels that it gives the whole file.
    """
    first, *rest = _cut(graph, ends, wanted)
    conditions = dict.fromkeys(branch.condition for branch in graph.branches.values())
    tests = {name: _cut(graph, [name], [[name]])[0] for name in conditions}
    return [replace(first, tests=tests), *rest]


def _cut(graph: Graph, ends: Sequence[str], wanted: Sequence[Collection[str]]) -> list[Segment]:
    parts = partition(graph, ([end, *names] for end, names in zip(ends, wanted, strict=True)))
    computed = {spec.name for spec in graph.inputs}
    computed.update(name for node in graph.operators for name in node.outputs)
    closures = [
        _with_support(graph, part, names, computed)
        for part, names in zip(parts, wanted, strict=True)
    ]
    uses: dict[str, list[tuple[int, Node | None]]] = defaultdict(list)
    for index, (nodes, names) in enumerate(zip(closures, wanted, strict=True)):
        for name, reader in [
            *((n, node) for node in nodes for n in node.reads),
            *((n, None) for n in names),
        ]:
            uses[name].append((index, reader))

    segments = []
    for index, (part, nodes, names) in enumerate(zip(parts, closures, wanted, strict=True)):
        own = {name for node in part for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        outputs = {name: name for name in names if name in own or name not in computed}
        for name in sorted(own - outputs.keys()):
            if later := {reader for place, reader in uses[name] if place > index}:
                outputs[name] = _carrier(graph, name, later)
        nodes = _with_support(graph, nodes, outputs.values(), computed)
        quantizers = (graph.quantizer_of[n].name for n in nodes if n in graph.quantizer_of)
        plain = (
            n
            for n in [*read, *sorted(own.intersection(graph.outputs))]
            if n not in graph.quantizers
        )
        segments.append(
            Segment(
                nodes=tuple(nodes),
                inputs=tuple(name for name in read if name in computed and name not in own),
                outputs=outputs,
                shared=tuple(_shared(graph, nodes, outputs.values())),
                expired=frozenset(n for n in [*read, *names] if uses[n][-1][0] == index),
                editable=tuple(dict.fromkeys([*quantizers, *plain])),
            )
        )
    return segments


def _with_support(
    graph: Graph, operators: Iterable[Node], names: Iterable[str], computed: Collection[str]
) -> list[Node]:
    """Add the Q, DQ and constant nodes, which are repeated in every segment that needs them."""
    nodes = set(operators)
    pending = [*names, *(name for node in nodes for name in node.reads)]
    while pending:
        name = pending.pop()
        node = graph.producer.get(name)
        if node is not None and name not in computed and node not in nodes:
            nodes.add(node)
            pending += node.reads
    return sorted(nodes, key=lambda node: node.index)


def _carrier(graph: Graph, name: str, readers: set[Node | None]) -> str:
    """The tensor's rounded value if that is all its later readers use, else the tensor itself."""
    reader, *others = readers
    quantizer = graph.quantizer_of.get(reader) if reader and not others else None
    if not quantizer or quantizer.encoding.dynamic:
        return name
    beside = all(node.branch is graph.producer[name].branch for node in quantizer.nodes)
    return (
        quantizer.outputs[0]
        if beside and quantizer.consistent and quantizer.encoding.valid
        else name
    )


def _chosen(graph: Graph, node: Node, taken: Collection[Branch]) -> Iterator[Node]:
    """An If as copies of the results of the branch that is taken, and any other node as it is."""
    side = next((branch for branch in graph.sides(node.proto) if branch in taken), None)
    if side is None:
        yield node
        return
    for result, name in zip(side.results, node.outputs, strict=True):
        proto = helper.make_node("Identity", [result], [name])
        yield Node(node.index, proto, proto.op_type, (result,), (name,), (result,), node.branch)


def _shared(graph: Graph, nodes: Sequence[Node], outputs: Iterable[str]) -> Iterator[str]:
    inside, handed_on = set(nodes), set(outputs)
    for node in nodes:
        quantizer = graph.quantizer_of.get(node)
        if quantizer and node.op == ops.QUANTIZE:
            readers = [r for name in quantizer.outputs for r in graph.readers.get(name, ())]
            here = [name for name in quantizer.outputs if graph.producer[name] in inside]
            if not inside.issuperset(readers) and handed_on.isdisjoint(here):
                yield here[0]
