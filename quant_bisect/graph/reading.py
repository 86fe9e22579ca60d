"""Read a file into the representation. Quantizers are found by following edges."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from quant_bisect.errors import InputError, listing
from quant_bisect.graph import ops, storage
from quant_bisect.graph.encoding import CODE_LIMITS, DYNAMIC, Bounds, Encoding
from quant_bisect.graph.lifting import lift
from quant_bisect.graph.model import Graph, Node, Placed, Quantizer, Role
from quant_bisect.graph.opening import open_up
from quant_bisect.graph.protos import reads


def read(path: Path, *, branches: bool = True, lifted: bool = True) -> Graph:
    """Without `branches` every If stays shut, and unless `lifted` so do integer operators."""
    return interpret(*storage.load(path), branches=branches, lifted=lifted)


def interpret(
    proto: ModelProto, files: storage.Storage, *, branches: bool = True, lifted: bool = True
) -> Graph:
    opened = open_up(proto, branches=branches)
    bare = Graph(proto, files, (), opened.branches, tuple(opened.liftings), opened.tensors)
    bare = replace(bare, nodes=tuple(_sorted_nodes(bare, opened.placed)))
    bare = _lifted(bare) if lifted else bare
    quantizers = {quantizer.name: quantizer for quantizer in _quantizers(bare)}
    graph = replace(bare, quantizers=quantizers)
    absorbed = {q.name: clip for q in graph.activations if (clip := _presumed_clip(q.encoding))}
    return replace(graph, absorbed=absorbed)


def _lifted(graph: Graph) -> Graph:
    liftings, tensors = lift(graph)
    if not liftings:
        return graph
    plain = {
        id(proto): lifting.plain if proto is lifting.stored[-1] else ()
        for lifting in liftings
        for proto in lifting.stored
    }
    placed = [Placed(p, n.branch) for n in graph.nodes for p in plain.get(id(n.proto), [n.proto])]
    graph = replace(graph, liftings=(*liftings, *graph.liftings), added={**graph.added, **tensors})
    return replace(graph, nodes=tuple(_sorted_nodes(graph, placed)))


def _sorted_nodes(graph: Graph, placed: Sequence[Placed]) -> Iterator[Node]:
    """Topological order, which is the file's own if that is valid."""
    protos, body = [item.proto for item in placed], graph.proto.graph
    given = {value.name for value in body.input} | set(graph.initializers)
    given.update(tensor.values.name for tensor in body.sparse_initializer)
    needs = [reads(proto) for proto in protos]
    missing = [set(names) - given for names in needs]
    waiting = defaultdict(list)
    for place, names in enumerate(missing):
        for name in names:
            waiting[name].append(place)
    ready = [place for place, names in enumerate(missing) if not names]
    for index in range(len(protos)):
        if not ready:
            raise InputError(
                f"{graph.path} is not a valid graph: nothing computes {listing(waiting, 3)}. "
                "Export it again."
            )
        place = heapq.heappop(ready)
        proto, branch = placed[place]
        yield Node(
            index,
            proto,
            proto.op_type,
            tuple(proto.input),
            tuple(proto.output),
            needs[place],
            branch,
        )
        for name in proto.output:
            for reader in waiting.pop(name, ()):
                missing[reader].remove(name)
                if not missing[reader]:
                    heapq.heappush(ready, reader)


def _quantizers(graph: Graph) -> Iterator[Quantizer]:
    """Q and DQ nodes that do not form one, such as those of a computed scale, stay operators."""
    rounded: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for head in graph.nodes:
        nodes = _members(graph, head)
        encodings = [_encoding(graph, node, head) for node in nodes]
        if not nodes or encodings[0] is None or None in encodings:
            continue
        tensor = rounded.get(head.inputs[0], head.inputs[0])
        rounded.update((node.output, tensor) for node in nodes)
        if graph.constant(head.inputs[0]) is None:
            role = Role.ACTIVATION
        else:
            role = Role.BIAS if encodings[0].dtype == TensorProto.INT32 else Role.WEIGHT
        seen[tensor] += 1
        name = tensor if seen[tensor] == 1 else f"{tensor}#{seen[tensor]}"
        yield Quantizer(name, tensor, role, encodings[0], nodes, len(set(encodings)) == 1)


def _members(graph: Graph, head: Node) -> tuple[Node, ...]:
    if head.op == ops.DEQUANTIZE and graph.constant(head.input(0)) is not None:
        return (head,)
    if head.op in (ops.QUANTIZE, ops.DYNAMIC_QUANTIZE) and not {*head.outputs} & {*graph.outputs}:
        readers = {reader: None for name in head.outputs for reader in graph.readers.get(name, ())}
        count = len(head.outputs)
        if readers and all(
            r.op == ops.DEQUANTIZE and r.inputs[:count] == head.outputs for r in readers
        ):
            return (head, *readers)
    return ()


def _encoding(graph: Graph, node: Node, head: Node) -> Encoding | None:
    if head.op == ops.DYNAMIC_QUANTIZE:
        return DYNAMIC
    scale, zero = graph.constant(node.input(1)), graph.constant(node.input(2))
    if scale is None or (node.input(2) and (zero is None or zero.size != scale.size)):
        return None
    typed = graph.constant(head.input(0 if head.op == ops.DEQUANTIZE else 2))
    if typed is None:
        dtype = head.attribute("output_dtype") or TensorProto.UINT8
    else:
        dtype = helper.np_dtype_to_tensor_dtype(typed.dtype)
    if dtype not in CODE_LIMITS:
        return None
    zero_point = (np.zeros(scale.shape) if zero is None else zero).astype(np.int64)
    axis, block_size = node.attribute("axis", 1), node.attribute("block_size", 0)
    return Encoding(dtype, np.array(scale), zero_point.reshape(scale.shape), axis, block_size)


def _presumed_clip(encoding: Encoding) -> Bounds | None:
    """Until a float model says otherwise, a grid that starts at zero may hold a Relu or Relu6."""
    low, high = encoding.bounds
    if low != 0:
        return None
    return Bounds(0.0, 6.0) if abs(high - 6) < 1e-3 else Bounds(0.0)
