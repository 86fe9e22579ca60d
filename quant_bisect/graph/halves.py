"""One cut through a pair: the twin up to a probe, and the float model from there on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from quant_bisect.graph import ops, provenance, storage
from quant_bisect.graph.lowering import fragment
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.pair import Counterpart, Pair, Probe
from quant_bisect.graph.protos import refill
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.shapes import tensor_shapes
from quant_bisect.metrics import Array

HEAD, TAIL = "head.onnx", "tail.onnx"


@dataclass(frozen=True, eq=False)
class Cut:
    probe: Probe
    carried: Mapping[str, Counterpart]
    """Each tensor of the float model that the tail takes, and where the twin has it."""
    behind: tuple[Node, ...]
    """The float model's operators that the head stands in for."""


def possible_cuts(pair: Pair, outputs: Mapping[str, str]) -> Iterator[Cut]:
    """After each block whose live tensors the twin has too, and after the whole model.

    `outputs` gives the twin's name for every output. What no layer has touched, such as an
    attention mask, is computed again by the tail, from inputs that the head passes on.
    """
    behind: list[Node] = []
    for probe in pair.probes:
        behind += pair.operators[probe.block]
        if not probe.block.final and (carried := _crossing(pair, set(behind))):
            yield Cut(probe, carried, tuple(behind))
    whole = {ours: Counterpart(theirs) for ours, theirs in outputs.items()}
    yield Cut(pair.probes[-1], whole, pair.reference.graph.operators)


def _crossing(pair: Pair, behind: set[Node]) -> dict[str, Counterpart] | None:
    flow, graph = pair.reference, pair.reference.graph

    def is_carried(name: str) -> bool:
        node = graph.producer.get(name)
        made = node in behind and (flow.depth.get(name, 0) > 0 or _has_shape(pair, name))
        return made or name in pair.inputs

    nodes = _ancestors(graph, graph.outputs, is_carried)
    names = dict.fromkeys([*(name for node in nodes for name in node.reads), *graph.outputs])
    found = {name: _handed_on(pair, name) for name in names if is_carried(name)}
    carried = {name: theirs for name, theirs in found.items() if theirs}
    return carried if len(carried) == len(found) else None


def _has_shape(pair: Pair, name: str) -> bool:
    """Whether both graphs measure a tensor under this name. Then it need not cross itself."""
    nodes = (graph.producer.get(name) for graph in (pair.reference.graph, pair.twin))
    return all(node and node.op in ops.SHAPE_READERS for node in nodes)


def _handed_on(pair: Pair, name: str) -> Counterpart | None:
    """A tensor that the twin only uses rounded leaves rounded, as it would leave an NPU."""
    twin = pair.twin
    if name in pair.inputs or _has_shape(pair, name):
        return Counterpart(pair.inputs.get(name, name))
    theirs, graph = pair.counterparts.get(name), pair.reference.graph
    sequence = name in graph.types and graph.types[name].HasField("sequence_type")
    if theirs is None or sequence or twin.is_float(theirs.name) != graph.is_float(name):
        return None
    readers = [r for r in twin.readers.get(theirs.name, ()) if r.op not in ops.SHAPE_READERS]
    quantizers = [twin.quantizer_of[r] for r in readers if r in twin.quantizer_of]
    if quantizers and (theirs.clip or len(quantizers) == len(readers)):
        return Counterpart(quantizers[0].outputs[0], gain=theirs.gain)
    return theirs


def write_halves(pair: Pair, cut: Cut, examples: Mapping[str, Array], folder: Path) -> list[str]:
    """Save both files, and return the names of the head's outputs, which are the tail's inputs.

    `examples` holds a value of each carried tensor, for its type and rank.
    """
    graph, twin = pair.reference.graph, pair.twin
    fixed = tensor_shapes(graph, {})
    wires = {name: _wire(pair, name, examples[name], fixed.get(name)) for name in cut.carried}
    fed = {spec.name for spec in twin.inputs}
    sources = [theirs.name for theirs in cut.carried.values()]
    inputs = [value for value in twin.proto.graph.input if value.name in fed]
    head = fragment(twin, UNCHANGED, _ancestors(twin, sources, fed.__contains__), inputs, sources)
    for name, theirs in cut.carried.items():
        _adapt(head, twin, theirs, wires[name], pair.reference.layout(name).axis)
    _save(head, twin, wires.values(), folder / HEAD)

    nodes = _ancestors(graph, graph.outputs, cut.carried.__contains__)
    tail = fragment(graph, pair.reference_recipe, nodes, list(wires.values()), graph.outputs)
    for name, wire in wires.items():
        tail.graph.node.insert(0, helper.make_node("Identity", [wire.name], [name], wire.name))
    _save(tail, graph, graph.proto.graph.output, folder / TAIL)
    return [wire.name for wire in wires.values()]


def _ancestors(graph: Graph, names: Iterable[str], given: Callable[[str], bool]) -> list[Node]:
    nodes, pending = set(), list(names)
    while pending:
        name = pending.pop()
        node = graph.producer.get(name)
        if node is not None and node not in nodes and not given(name):
            nodes.add(node)
            pending += node.reads
    return sorted(nodes, key=lambda node: node.index)


def _wire(pair: Pair, name: str, example: Array, fixed: tuple[int, ...] | None) -> ValueInfoProto:
    """Under a name that neither graph has. A size that is not proven to be fixed stays dynamic."""
    graph, wire = pair.reference.graph, f"{name}_cut"
    while any(wire in g.producer or wire in g.readers for g in (graph, pair.twin)):
        wire += "_"
    dims = graph.types[name].tensor_type.shape.dim if name in graph.types else ()
    sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in dims]
    shape = fixed or (sizes if len(sizes) == example.ndim else [None] * example.ndim)
    return helper.make_tensor_value_info(
        wire, helper.np_dtype_to_tensor_dtype(example.dtype), shape
    )


def _adapt(
    head: ModelProto, twin: Graph, theirs: Counterpart, wire: ValueInfoProto, axis: int
) -> None:
    """Turn the twin's tensor into the float model's: its type, and the size of its channels."""
    kind, known = wire.type.tensor_type, twin.types.get(theirs.name)
    typed = wire.name if theirs.gain is None else f"{wire.name}_scaled"
    if known and known.tensor_type.elem_type == kind.elem_type:
        head.graph.node.append(helper.make_node("Identity", [theirs.name], [typed], typed))
    else:
        cast = helper.make_node("Cast", [theirs.name], [typed], typed, to=kind.elem_type)
        head.graph.node.append(cast)
    if theirs.gain is not None:
        rank, dtype = len(kind.shape.dim), helper.tensor_dtype_to_np_dtype(kind.elem_type)
        gain = np.asarray(theirs.gain, dtype).reshape(-1, *[1] * (rank - 1 - axis % rank))
        head.graph.initializer.append(numpy_helper.from_array(gain, f"{typed}_by"))
        head.graph.node.append(helper.make_node("Div", [typed, f"{typed}_by"], [wire.name]))


def _save(model: ModelProto, source: Graph, outputs: Iterable[ValueInfoProto], path: Path) -> None:
    refill(model.graph, output=outputs)
    model.graph.name = path.stem
    provenance.record(model, provenance.fitted_on(source.proto))
    storage.save(model, source.storage, path)
