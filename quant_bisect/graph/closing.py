"""Put nodes back as the file had them: in their operators, their functions and their branches."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, helper

from quant_bisect.graph.model import Branch, Graph, Placed
from quant_bisect.graph.protos import copied, defined, reads, refill, renamed


def restored(graph: Graph, placed: Sequence[Placed], wanted: Iterable[str]) -> list[Placed]:
    """With the file's own nodes wherever all that stand in for them are there, unedited."""
    found = (graph.liftings_at.get(name, ()) for item in placed for name in item.proto.output)
    if not (numbers := sorted({number for some in found for number in some})):
        return list(placed)
    slots = [[item] for item in placed]
    slot_of = {id(item.proto): slot for slot in slots for item in slot}
    uses = Counter([*wanted, *(name for item in placed for name in reads(item.proto))])
    for lifting in (graph.liftings[number] for number in numbers):
        if not all(id(proto) in slot_of for proto in lifting.plain):
            continue
        own = Counter(name for proto in lifting.plain for name in reads(proto))
        if any(uses[name] > own[name] for name in lifting.inner):
            continue
        for proto in lifting.plain:
            (slot := slot_of.pop(id(proto))).clear()
        slot += [Placed(proto, lifting.branch) for proto in lifting.stored]
        slot_of.update((id(proto), slot) for proto in lifting.stored)
        uses.subtract(own)
        uses.update(name for proto in lifting.stored for name in reads(proto))
    return [item for slot in slots for item in slot]


def pruned(
    graph: Graph, placed: Sequence[Placed], wanted: Iterable[str]
) -> tuple[list[Placed], set[str]]:
    """Without the nodes of constants that have lost their readers; and the tensors still read."""
    used, kept = set(wanted), []
    for item in reversed(placed):
        outputs = item.proto.output
        if not (graph.constants_read.issuperset(outputs) and used.isdisjoint(outputs)):
            used.update(reads(item.proto))
            kept.append(item)
    return kept[::-1], used


def closed(
    graph: Graph,
    placed: Sequence[Placed],
    tensors: Mapping[str, TensorProto],
    retyped: Collection[str] = (),
) -> ModelProto:
    """The graph's model with these nodes, and these initializers added or replaced. All that they
    do not touch is kept, metadata included."""
    placed, used = pruned(graph, restored(graph, placed, graph.outputs), graph.outputs)
    unused = graph.constants_read - used
    home = {name: branch for branch in graph.branches.values() for name in defined(branch.body)}
    stored: defaultdict[Branch | None, list[TensorProto]] = defaultdict(list)
    for name, tensor in (graph.initializers | dict(tensors)).items():
        if name not in unused:
            stored[home.get(name)].append(tensor)
    nodes: defaultdict[Branch | None, list[NodeProto]] = defaultdict(list)
    for proto, branch in placed:
        nodes[branch].append(proto)

    def fill(body: GraphProto, branch: Branch | None) -> GraphProto:
        before = set(defined(body))
        refill(body, node=map(nested, nodes[branch]), initializer=stored[branch])
        gone = (before - set(defined(body))) | unused
        described = [v for v in body.value_info if v.name not in gone and v.name not in retyped]
        refill(body, value_info=described)
        return body

    def nested(proto: NodeProto) -> NodeProto:
        if not graph.sides(proto):
            return proto
        proto = copied(proto)
        for attribute in proto.attribute:
            branch = graph.branches[attribute.g.name]
            attribute.g.CopyFrom(renamed(fill(copied(branch.body), branch), branch.file_names))
        return proto

    model = copied(graph.proto)
    body = fill(model.graph, None)
    inputs = [value for value in body.input if value.name not in unused]
    if model.ir_version < 4:
        added = (t for t in stored[None] if t.name not in {value.name for value in inputs})
        inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in added]
    refill(body, input=inputs)
    refill(model, opset_import=imports(graph, (item.proto for item in placed)))
    return model


def imports(graph: Graph, nodes: Iterable[NodeProto]) -> list[OperatorSetIdProto]:
    """The model's, and any more that nodes from its functions or its integer operators need."""
    own = list(graph.proto.opset_import)
    missing = {node.domain for node in nodes} - {entry.domain for entry in own} - {""}
    known = {e.domain: e.version for f in graph.proto.functions for e in f.opset_import}
    return own + [helper.make_opsetid(domain, known.get(domain, 1)) for domain in sorted(missing)]
