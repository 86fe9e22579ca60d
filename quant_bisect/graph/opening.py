"""Lay the bodies of local functions and the branches of If out among a graph's own nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from quant_bisect.graph import ops
from quant_bisect.graph.functions import Functions, inlined
from quant_bisect.graph.model import Branch, Lifting, Placed
from quant_bisect.graph.protos import copied, defined, inner_graphs, renamed

_SIDES = {"then_branch": True, "else_branch": False}


@dataclass
class Opened:
    placed: list[Placed] = field(default_factory=list)
    tensors: dict[str, TensorProto] = field(default_factory=dict)
    """The initializers of the branches."""
    branches: dict[str, Branch] = field(default_factory=dict)
    liftings: list[Lifting] = field(default_factory=list)


def open_up(model: ModelProto, *, branches: bool) -> Opened:
    """An If stays, to choose between its branches' results. One with no layer is left shut."""
    opener = _Opener(model, branches)
    opener.add(model.graph.node, None)
    return opener.opened


class _Opener:
    def __init__(self, model: ModelProto, branches: bool) -> None:
        self.opened, self._model, self._opens_branches = Opened(), model, branches
        self._functions = Functions(model)
        self._taken = set(defined(model.graph))
        self._in_file = {n for graph in inner_graphs(model.graph.node) for n in defined(graph)}

    def add(self, nodes: Iterable[NodeProto], branch: Branch | None) -> None:
        placed = self.opened.placed
        for node in nodes:
            function = self._functions.called(node)
            if function and (body := self._inlined(node, function)):
                start = len(placed)
                self.add(body.node, branch)
                plain = tuple(item.proto for item in placed[start:])
                self.opened.liftings.append(Lifting((node,), plain, branch))
            elif node.op_type == "If" and self._opens_branches and self._is_worth_opening(node):
                placed.append(Placed(self._choice(node, branch), branch))
            else:
                placed.append(Placed(node, branch))

    def _is_worth_opening(self, node: NodeProto) -> bool:
        return any(ops.is_notable(inner.op_type) for inner in self._functions.within(node))

    def _inlined(self, call: NodeProto, function: FunctionProto) -> GraphProto | None:
        """The calls that it makes stay. None if it is written for another opset than the model."""
        inputs, outputs = (
            [ValueInfoProto(name=n) for n in x if n] for x in (call.input, call.output)
        )
        alone = ModelProto(
            ir_version=self._model.ir_version,
            opset_import=self._model.opset_import,
            functions=[function],
            graph=helper.make_graph([call], "call", inputs, outputs),
        )
        body = inlined(alone).graph
        if any(self._functions.called(node) is function for node in body.node):
            return None
        own = (name for graph in (body, *inner_graphs(body.node)) for name in defined(graph))
        outer = {*call.input, *call.output}
        names = {n: self._fresh(f"{call.output[0]}/{n}") for n in own if n not in outer}
        for node in body.node:
            node.name = node.name and f"{call.name or call.output[0]}/{node.name}"
        return renamed(body, names)

    def _choice(self, node: NodeProto, parent: Branch | None) -> NodeProto:
        choice = copied(node)
        bodies = {attribute.name: attribute.g for attribute in choice.attribute}
        for side, when in _SIDES.items():
            key, word = self._fresh(f"{node.output[0]}/{side}"), side.removesuffix("_branch")
            clashes = [name for name in defined(bodies[side]) if name in self._taken]
            names = {name: self._fresh(f"{name}_{word}") for name in clashes}
            body = renamed(bodies[side], names)
            self._taken.update(defined(body))
            file_names = {new: old for old, new in names.items()}
            branch = Branch(node.input[0], when, parent, body, file_names)
            self.opened.branches[key] = branch
            self.opened.tensors.update((tensor.name, tensor) for tensor in body.initializer)
            self.add(body.node, branch)
            bodies[side].CopyFrom(self._handing_on(key, branch))
        return choice

    def _handing_on(self, key: str, branch: Branch) -> GraphProto:
        names = [self._fresh(f"{key}/{name}") for name in branch.results]
        nodes = [
            helper.make_node("Identity", [result], [name])
            for result, name in zip(branch.results, names, strict=True)
        ]
        return helper.make_graph(nodes, key, [], [ValueInfoProto(name=name) for name in names])

    def _fresh(self, stem: str) -> str:
        options: Iterator[str] = (f"{stem}_{n}" if n > 1 else stem for n in count(1))
        name = next(n for n in options if n not in self._taken and n not in self._in_file)
        self._taken.add(name)
        return name
