"""A model's local functions: what a node calls, and the calls written out."""

from collections.abc import Iterable, Iterator

from onnx import FunctionProto, ModelProto, NodeProto, inliner

from quant_bisect.graph.protos import copied, inner_nodes


class Functions:
    def __init__(self, model: ModelProto) -> None:
        self._known = {(f.domain, f.name, f.overload): f for f in model.functions}

    def called(self, node: NodeProto) -> FunctionProto | None:
        return self._known.get((node.domain, node.op_type, node.overload))

    def within(self, node: NodeProto) -> Iterator[NodeProto]:
        """The nodes of its subgraphs and of the functions that it calls, at any depth."""
        nodes, seen = [node, *inner_nodes(node)], set()
        for caller in nodes:
            if (function := self.called(caller)) and id(function) not in seen:
                seen.add(id(function))
                nodes += _at_any_depth(function.node)
        return iter(nodes[1:])


def inlined(model: ModelProto) -> ModelProto:
    """A copy, in which only functions of another opset are still called. onnx would drop the
    attributes that a call leaves at their defaults, so those are spelled out first."""
    model = copied(model)
    functions = Functions(model)
    for call in _at_any_depth([*model.graph.node, *(n for f in model.functions for n in f.node)]):
        if function := functions.called(call):
            given = {attribute.name for attribute in call.attribute}
            call.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    return inliner.inline_local_functions(model) if model.functions else model


def _at_any_depth(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    return [inner for node in nodes for inner in (node, *inner_nodes(node))]
