"""Walk and rename ONNX nodes, through the subgraphs that they hold."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, NodeProto, TensorProto

M = TypeVar("M", bound=Message)


def copied(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def refill(body: Message, **fields: Iterable[Message]) -> None:
    """Replace what these repeated fields hold."""
    for field, content in fields.items():
        body.ClearField(field)
        getattr(body, field).extend(content)


def copy_notes(source: NodeProto | TensorProto, target: NodeProto | TensorProto) -> None:
    if source.doc_string:
        target.doc_string = source.doc_string
    refill(target, metadata_props=source.metadata_props)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def inner_graphs(nodes: Iterable[NodeProto]) -> list[GraphProto]:
    """The subgraphs of these nodes, at any depth."""
    graphs = [graph for node in nodes for graph in subgraphs(node)]
    for graph in graphs:
        graphs += [inner for node in graph.node for inner in subgraphs(node)]
    return graphs


def inner_nodes(node: NodeProto) -> Iterator[NodeProto]:
    return (inner for graph in inner_graphs([node]) for inner in graph.node)


def defined(graph: GraphProto) -> list[str]:
    """The names that a graph gives to tensors, but not those that its subgraphs do."""
    given = [value.name for value in graph.input] + [t.name for t in graph.initializer]
    return given + [name for node in graph.node for name in node.output if name]


def reads(node: NodeProto) -> tuple[str, ...]:
    """A node's inputs, and the outer tensors that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = set(defined(graph))
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in [*used, *(v.name for v in graph.output)] if name not in local]
    return tuple(name for name in dict.fromkeys(names) if name)


def renamed(graph: GraphProto, names: Mapping[str, str]) -> GraphProto:
    """A copy in which these tensors have their new names, at any depth."""
    graph = copied(graph)
    for body in (graph, *inner_graphs(graph.node)):
        for value in (*body.input, *body.output, *body.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in body.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for field in (field for node in body.node for field in (node.input, node.output)):
            field[:] = [names.get(name, name) for name in field]
    return graph
