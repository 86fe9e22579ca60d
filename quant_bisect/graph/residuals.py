"""Find the residual sums of a graph from its structure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Branch, Node, exclusive

_SHORTCUT = (
    ops.COPIES
    | ops.RESHAPES
    | {"Conv", "BatchNormalization", "AveragePool", "MaxPool", "Pad", "Slice", "Mul", "Div", "Add"}
)


@dataclass(frozen=True)
class Residual:
    """`tensor` = shortcut(x) + branch(x)."""

    tensor: str
    kind: str
    """What the branch does: attn, cross, conv or mlp."""
    body: frozenset[Node]


def find_residuals(flow: Flow) -> Iterator[Residual]:
    """Sums of a tensor, or of its projection by one Conv, and deeper layers applied to it.

    A bias or a stored position is not part of the signal. A mask is summed into attention scores.
    A computed position or condition is added again in every layer, which the stream never is.
    """
    sums: defaultdict[str, list[Branch | None]] = defaultdict(list)
    forks: dict[str, str] = {}
    for node, operands in flow.operands.items():
        if node.op not in ops.SUMS or len(operands) != 2 or node.output in flow.scores:
            continue
        skip, branch = sorted(operands, key=flow.depth.__getitem__)
        summed = {n for n in operands if not all(exclusive(b, node.branch) for b in sums[n])}
        if branch in forks and skip not in summed and skip not in forks:
            skip, branch = branch, skip
        fresh = skip not in summed
        for name in operands:
            sums[name].append(node.branch)
        shortcut = [node]
        for fork in _forks(flow, skip, forks) if fresh else ():
            if flow.depth[fork] < flow.depth[branch] and (body := _between(flow, fork, branch)):
                if kind := _kind(flow, body):
                    body += _memory_projections(flow, body) if kind == "cross" else []
                    forks[node.output] = fork
                    yield Residual(node.output, kind, frozenset(body + shortcut))
                break
            shortcut += filter(None, [flow.producer(fork)])


def _forks(flow: Flow, skip: str, earlier: Mapping[str, str]) -> Iterator[str]:
    """Where a branch may leave the stream. That of the previous sum, if the two are parallel."""
    strand = flow.strand(skip, _SHORTCUT)
    yield from takewhile(lambda name: flow.depth[name] >= flow.depth[skip] - 1, strand)
    yield from filter(None, [earlier.get(skip)])


def _between(flow: Flow, start: str, end: str) -> list[Node]:
    """The operators on paths from `start` to `end`. Only tensors as deep as `start` are visited."""
    ancestors, pending = set(), [end]
    while pending:
        name = pending.pop()
        node = flow.producer(name)
        if (
            name != start
            and flow.depth[name] >= flow.depth[start]
            and node
            and node not in ancestors
        ):
            ancestors.add(node)
            pending += flow.operands[node]
    reached, body = {start}, []
    for node in sorted(ancestors, key=lambda node: node.index):
        if not reached.isdisjoint(flow.operands[node]):
            reached.update(node.outputs)
            body.append(node)
    return body


def _memory_projections(flow: Flow, body: list[Node]) -> list[Node]:
    """The layers that make a cross-attention's keys and values, from outside the stream."""
    products = (node for node in body if node.op in ops.PRODUCTS and node not in flow.weights)
    through = ops.RESHAPES | ops.COPIES | {"Add", "Mul"}
    ends = (flow.origin(name, through) for node in products for name in flow.operands[node])
    return [node for node in map(flow.producer, ends) if node in flow.weights]


def _kind(flow: Flow, body: list[Node]) -> str | None:
    """None for a feature pyramid's merge, and for a transformer's convolutional position code."""
    layers = [node.op for node in body if node in flow.weights]
    if not layers or any(node.op in ops.RESIZES for node in body):
        return None
    if values := [flow.attention[node] for node in body if node in flow.attention]:
        own = {name for node in body for name in node.outputs} | set(flow.operands[body[0]])
        return "attn" if values[0] in own else "cross"
    if any(node.op in ops.FUSED_ATTENTION for node in body):
        return "attn"
    if len(layers) == 1 and layers[0] in ops.CONVOLUTIONS and flow.attention:
        return None
    return "conv" if ops.CONVOLUTIONS.intersection(layers) else "mlp"
