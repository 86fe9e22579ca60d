"""Recipes in which every operator runs in integers, some of them at 16 bits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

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
        design, graph = self.design, self.flow.graph
        widened = {kernel for kernel in kernels if any(site in wide for site in kernel.sites)}
        maker = {name: k for k in kernels for node in k.nodes for name in node.outputs}
        site_of = {name: site for k in kernels for site in k.sites for name in site.tensors}
        made = {
            name: self.grid(site, wide=site in wide or maker.get(name) in widened)
            for name, site in site_of.items()
        }
        seen = {
            kernel: {n: self.grid(site_of[n], wide=kernel in widened) for n in read if n in made}
            for kernel in kernels
            for read in [kernel.nodes[0].inputs]
        }
        grids = {k.layer: seen[k][k.layer.data] for k in kernels if k.layer}
        folds = Recipe(tuple(design.constants(grids, design.gauges)))
        edits: list[Edit] = [AddQuantizer(name, grid) for name, grid in made.items()]
        for kernel in kernels:
            node, own = kernel.nodes[0], seen[kernel]
            edits += [
                AddQuantizer(node.output, own[name], place)
                for place, name in enumerate(node.inputs)
                if name in own and own[name] != made[name]
            ]
            form = WIDE if kernel in widened else design.placement.form
            constants = self._constants(node, form, own.get(node.inputs[0]), folds)
            earlier = folds.by_node.get(node.output, ())
            if not kernel.layer and not graph.variables.issuperset(node.inputs):
                edits += design.once((kernel, form, *own.values(), *earlier), constants)
        return folds.then(edits)

    def quantizers(self, kernels: Sequence[Kernel], wide: Collection[Site]) -> tuple[int, int]:
        """How many activation quantizers are at 16 bits, and how many there are."""
        widened = {kernel for kernel in kernels if any(site in wide for site in kernel.sites)}
        by_wide = {name for k in widened for node in k.nodes for name in node.outputs}
        names = {name: site for k in kernels for site in k.sites for name in site.tensors}
        found = {(name, site in wide or name in by_wide) for name, site in names.items()}
        found |= {(n, k in widened) for k in kernels for n in k.nodes[0].inputs if n in names}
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
                grid = gain = (narrow if narrow.largest_code < 128 else form).grid(bounds)
            else:
                grid = form.grid(bounds)
            yield SetCodes(node.output, place, grid, grid.quantize(values))

    def _bounded(self, node: Node, values: Array) -> Array:
        """A mask's fill is brought near, where it masks as well and leaves codes for the rest."""
        lowest = FILL_IN_SCORES if node.output in self.flow.scores else -MASK_FILL
        return np.where(values > lowest, np.minimum(values, MASK_FILL), np.float32(FILL_IN_SCORES))
