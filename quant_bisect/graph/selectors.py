"""What `--layers` selects: `L7`, `L7_attn`, `L6-L8`, `all`, globs on tensor names, or a list."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from quant_bisect.errors import InputError, listing
from quant_bisect.graph.blocks import ELSE, Block
from quant_bisect.graph.groups import Group
from quant_bisect.graph.pair import Pair

ALL = "all"


@dataclass(frozen=True)
class Selection:
    blocks: frozenset[Block]
    tensors: frozenset[str]
    """The twin's names for the tensors that globs matched."""

    def groups(self, pair: Pair, groups: Sequence[Group]) -> list[Group]:
        """Those on tensors that the blocks make or read. The quantizer between two blocks is in
        both: one owns its tensor, and the other shows its damage."""
        twin, tensors = pair.twin, set(self.tensors)
        for block in self.blocks:
            for node in pair.twin_operators[block]:
                tensors.update(map(twin.source, (*node.reads, *node.outputs)))
        tensors.update(twin.source(p.twin) for p in pair.probes if p.block in self.blocks)
        return [g for g in groups if any(member.tensor in tensors for member in g.members)]


def select(pair: Pair, selector: str) -> Selection:
    """Every item of the list must match something."""
    known = list(pair.operators)
    blocks: set[Block] = set()
    tensors: set[str] = set()
    for item in (part.strip() for part in selector.strip(", ").split(",")):
        if found := _blocks(known, item):
            blocks.update(found)
        elif names := _tensors(pair, item):
            tensors.update(names)
        else:
            raise InputError(
                f"--layers {item!r} matches no block and no tensor. The blocks are "
                f"{listing((block.label for block in known), 200)}. Use a block, a layer "
                f"({known[0].layer}), a range ({known[0].layer}-{known[len(known) // 2].layer}), "
                f"{ALL}, or a glob on tensor names such as {listing(b.tensor for b in known[:2])}."
            )
    return Selection(frozenset(blocks), frozenset(tensors))


def _blocks(known: Sequence[Block], item: str) -> Sequence[Block]:
    def places(name: str) -> list[int]:
        name = name.strip().lower()
        names = ((b.label, b.label.partition(ELSE)[0], b.layer) for b in known)
        return [place for place, own in enumerate(names) if name in map(str.lower, own)]

    if item.lower() == ALL:
        return known
    if span := re.fullmatch(r"(([A-Za-z]+)\w*) *- *(\w+)", item):
        ends = places(span[1]), places(span[2] + span[3] if span[3].isdigit() else span[3])
        if all(ends):
            return known[min(map(min, ends)) : max(map(max, ends)) + 1]
    return [known[place] for place in places(item)]


def _tensors(pair: Pair, pattern: str) -> set[str]:
    """The pattern may use either model's names."""
    names = [(ours, theirs.name) for ours, theirs in pair.counterparts.items()]
    if not any(fnmatchcase(ours, pattern) or ours == pattern for ours, _ in names):
        names = [(name, q.tensor) for q in pair.twin.activations for name in (q.tensor, *q.outputs)]
    return {theirs for name, theirs in names if fnmatchcase(name, pattern) or name == pattern}
