"""Recipes in which every operator runs in integers, some of them at 16 bits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from quant_bisect.calib.design import INT32, Design
from quant_bisect.calib.fitting import Fitted
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.lowering import folded
from quant_bisect.graph.model import Node
from quant_bisect.graph.recipe import AddQuantizer, Edit, Recipe, SetCodes
from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import FILL_IN_SCORES, MASK_FILL
from quant_bisect.targets.npu import FIXED_WIDE_GRIDS, NORMS, WIDE, value_places
from quant_bisect.targets.placement import Form, Kernel, Site

HEADROOM = 2
"""16 bits have codes to spare, so their range is this much wider than what was seen."""


@dataclass(frozen=True)
class Whole:
    """An operator has one width for all its tensors. It is wide if one of its sites is, and the
    narrow tensors around it are converted by a second Q and DQ."""

    flow: Flow
    fitted: Fitted

    @property
    def design(self) -> Design:
        return self.fitted.design

    def with_design(self, design: Design) -> "Whole":
        return replace(self, fitted=replace(self.fitted, design=design))

    def recipe(self, kernels: Sequence[Kernel], wide: Collection[Site] = ()) -> Recipe:
        """Operators that are not among the `kernels` stay float."""
        design, widths = self.design, _Widths(kernels, wide)
        grid = cache(lambda name, is_wide: self.grid(widths.site_of[name], wide=is_wide))
        inputs = {k.layer: grid(k.layer.data, k in widths.widened) for k in kernels if k.layer}
        folds = Recipe(tuple(design.constants(inputs, design.gauges)))
        edits: list[Edit] = [AddQuantizer(name, grid(name, w)) for name, w in widths.made.items()]
        edits += [
            AddQuantizer(node.output, grid(node.inputs[place], is_wide), place)
            for node, place, is_wide in widths.conversions()
        ]
        for kernel in (kernel for kernel in kernels if not kernel.layer):
            node, is_wide = kernel.nodes[0], kernel in widths.widened
            data = grid(node.inputs[0], is_wide) if node.inputs[0] in widths.made else None
            constants = self._constants(
                node, WIDE if is_wide else design.placement.form, data, folds
            )
            edits += design.once(
                (kernel, is_wide, data, *folds.by_node.get(node.output, ())), constants
            )
        return folds.then(edits)

    def quantizers(self, kernels: Sequence[Kernel], wide: Collection[Site]) -> tuple[int, int]:
        """How many activation quantizers are at 16 bits, and how many there are."""
        widths = _Widths(kernels, wide)
        converted = {(node.inputs[place], is_wide) for node, place, is_wide in widths.conversions()}
        found = [*widths.made.items(), *converted]
        return sum(is_wide for _, is_wide in found), len(found)

    def grid(self, site: Site, *, wide: bool) -> Encoding:
        if not wide:
            return self.design.encodings[site]
        makers = (node.op for node in map(self.flow.producer, site.tensors) if node)
        fixed = next((FIXED_WIDE_GRIDS[op] for op in makers if op in FIXED_WIDE_GRIDS), None)
        reach = Bounds(*(HEADROOM * end for end in self.fitted.reaches[site]))
        return fixed or WIDE.grid(reach.within(site.limits))

    def _constants(
        self, node: Node, form: Form, data: Encoding | None, folds: Recipe
    ) -> Iterator[Edit]:
        graph, narrow, gain = self.flow.graph, self.design.placement.form, None
        for place in value_places(graph, node):
            if (stored := graph.constant(node.inputs[place])) is None:
                continue
            edits = [edit for edit in folds.by_node.get(node.output, ()) if edit.place == place]
            values = self._bounded(node, folded(stored, edits))
            bounds = Bounds(float(values.min(initial=0)), float(values.max(initial=0)))
            if node.op in NORMS and place == 2 and gain and data:
                least = max(-bounds.low, bounds.high) / 2**30
                grid = INT32.with_scale(max(data.step * gain.step, least))
            elif node.op in ops.LAYERS | NORMS and not (node.op in ops.MOVES and form is WIDE):
                grid = gain = narrow.grid(bounds)
            else:
                grid = form.grid(bounds)
            yield SetCodes(node.output, place, grid, grid.quantize(values))

    def _bounded(self, node: Node, values: Array) -> Array:
        """A mask's fill is brought near, where it masks as well and leaves codes for the rest."""
        lowest = FILL_IN_SCORES if node.output in self.flow.scores else -MASK_FILL
        return np.where(values > lowest, np.minimum(values, MASK_FILL), np.float32(FILL_IN_SCORES))


class _Widths:
    """Which kernels and tensors are wide, if these sites are."""

    def __init__(self, kernels: Sequence[Kernel], wide: Collection[Site]) -> None:
        self._kernels = kernels
        self.widened = {kernel for kernel in kernels if any(site in wide for site in kernel.sites)}
        self.site_of = {name: site for k in kernels for site in k.sites for name in site.tensors}
        by_wide = {name for k in self.widened for node in k.nodes for name in node.outputs}
        self.made = {name: site in wide or name in by_wide for name, site in self.site_of.items()}

    def conversions(self) -> Iterator[tuple[Node, int, bool]]:
        """The operands that are made at another width than their operator's, with that width."""
        for kernel in self._kernels:
            node, is_wide = kernel.nodes[0], kernel in self.widened
            for place, name in enumerate(node.inputs):
                if self.made.get(name, is_wide) != is_wide:
                    yield node, place, is_wide
