"""Divide a graph into labelled blocks, each ending at a probe."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Branch, Node, exclusive
from quant_bisect.graph.residuals import Residual, find_residuals

FINAL, ELSE = "FINAL", ":else"
SHORT_STRETCH = 2
"""A stem or head of at most this many layers gets no probe, and joins the next block."""


@dataclass(frozen=True)
class Block:
    """All that `tensor` needs and no earlier block computes."""

    label: str
    layer: str
    tensor: str

    @property
    def final(self) -> bool:
        return self.layer == FINAL


def find_blocks(flow: Flow, outputs: Sequence[str]) -> list[Block]:
    """Residual blocks (`L7_attn`), cut points elsewhere (`C2_conv`), then the scored outputs.

    In a graph with no residual sum the cut points are the layers, and are numbered `L`.
    """
    residuals = list(find_residuals(flow))
    layers = _layers(residuals)
    numbers = _numbers(flow, [layer[0].tensor for layer in layers])
    blocks = [b for n, x in zip(numbers, layers, strict=True) for b in _label(f"L{n}", x)]
    prefix, points = "C" if residuals else "L", dict(_cut_points(flow, residuals))
    for number, (tensor, kind) in zip(_numbers(flow, points), points.items(), strict=True):
        blocks.append(Block(f"{prefix}{number}_{kind}", f"{prefix}{number}", tensor))
    blocks = _told_apart(sorted(blocks, key=lambda block: flow.graph.producer[block.tensor].index))
    single = len(outputs) == 1
    return blocks + [Block(FINAL if single else f"{FINAL}:{name}", FINAL, name) for name in outputs]


def _numbers(flow: Flow, tensors: Iterable[str]) -> list[int]:
    """Each branch of an If counts on from what came before the If."""
    counts: dict[Branch | None, int] = {}
    numbers = []
    for branch in (flow.graph.producer[name].branch for name in tensors):
        numbers.append(max((n for b, n in counts.items() if not exclusive(b, branch)), default=0))
        counts[branch] = numbers[-1] + 1
    return numbers


def _told_apart(blocks: Sequence[Block]) -> list[Block]:
    """A label that an earlier branch has too becomes `L2_mlp:else`, and then `L2_mlp:else2`."""
    seen: Counter[str] = Counter()
    found = []
    for block in blocks:
        count = seen[block.label]
        seen[block.label] += 1
        suffix = f"{ELSE}{count if count > 1 else ''}"
        found.append(replace(block, label=block.label + suffix) if count else block)
    return found


def _layers(residuals: Sequence[Residual]) -> list[list[Residual]]:
    """Attention gathers the blocks around it into a layer. Any other block is a layer alone.

    An MLP that follows an MLP and leads to attention is the first half step of a Conformer layer.
    """
    kinds = [residual.kind for residual in residuals]
    layers: list[list[Residual]] = []
    room: Counter[str] = Counter()
    for index, residual in enumerate(residuals):
        if room[residual.kind] <= 0:
            layers.append([])
            ahead = (kind for kind in kinds[index + 1 : index + 3] if kind != "conv")
            half_step = residual.kind == "mlp" and next(ahead, None) == "attn"
            room = Counter()
            if half_step or residual.kind in ("attn", "cross"):
                room.update(attn=residual.kind != "cross", cross=1, conv=1, mlp=1 + half_step)
        layers[-1].append(residual)
        room[residual.kind] -= 1
        if residual.kind == "mlp" and room["mlp"] <= 0:
            room.clear()
    return layers


def _label(layer: str, residuals: Sequence[Residual]) -> Iterator[Block]:
    total = Counter(residual.kind for residual in residuals)
    seen: Counter[str] = Counter()
    for residual in residuals:
        seen[residual.kind] += 1
        number = seen[residual.kind] if total[residual.kind] > 1 else ""
        yield Block(f"{layer}_{residual.kind}{number}", layer, residual.tensor)


def _cut_points(flow: Flow, residuals: Sequence[Residual]) -> Iterator[tuple[str, str]]:
    """After each layer that is outside the residual blocks, with its norm and its activation."""
    inside = {node for residual in residuals for node in residual.body}
    place = {residual.tensor: number for number, residual in enumerate(residuals, 1)}
    stretch: defaultdict[str, int] = defaultdict(int)
    layers = []
    for node, operands in flow.operands.items():
        number = place.get(node.output) or max(stretch[name] for name in operands)
        stretch.update(dict.fromkeys(node.outputs, number))
        if node in flow.weights and node not in inside and node.op != "Gather":
            layers.append(node)
    length = Counter(stretch[layer.output] for layer in layers)
    for layer in layers:
        wanted = not residuals or length[stretch[layer.output]] > SHORT_STRETCH
        if wanted and (tensor := _settled(flow, layer)):
            yield tensor, "conv" if layer.op in ops.CONVOLUTIONS else "linear"


def _settled(flow: Flow, layer: Node) -> str | None:
    """Where a layer's result first goes into another layer or a merge; None if it is an output."""
    own = [name for name in layer.outputs if name]
    for name in own:
        for reader in flow.readers[name]:
            if reader not in flow.weights and set(flow.operands[reader]) <= set(own):
                own += [output for output in reader.outputs if output and output not in own]
    leaving = (name for name in own if any(r.output not in own for r in flow.readers[name]))
    end = next(leaving, None)
    return end and flow.origin(end, ops.MOVES | ops.POOLS | ops.COPIES)
