"""Every grid, smoothing and weight of a quantized model, from which recipes are put together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from quant_bisect.calib.smoothing import Smoothing
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.recipe import AddQuantizer, Edit, Operand, Recipe, Rescale, SetCodes
from quant_bisect.graph.spans import Affine, Span
from quant_bisect.metrics import Array
from quant_bisect.targets.placement import Kernel, Placement, Site

INT32 = replace(Encoding.unit(TensorProto.INT32), axis=0)


@dataclass(frozen=True, eq=False)
class Gauge:
    """A smoothing of some sites. With a `span` it is folded into constants, and else it takes a
    Mul, and for a shift an Add, before the quantizer."""

    smoothing: Smoothing
    sites: tuple[Site, ...]
    span: Span | None


@dataclass(frozen=True, eq=False)
class Weight:
    """A layer's weight, for its smoothed input and its output as the float model has it."""

    codes: Array
    steps: Array
    """For each output channel."""
    correction: Array
    """What to add to the bias, to undo the mean error of these codes."""


@dataclass(frozen=True)
class Design:
    placement: Placement
    gauges: Sequence[Gauge]
    encodings: Mapping[Site, Encoding] = field(default_factory=dict)
    weights: Mapping[Layer, Weight] = field(default_factory=dict)
    _made: dict[object, list[Edit]] = field(default_factory=dict, repr=False)

    @cached_property
    def gauge_of(self) -> dict[Site, Gauge]:
        return {site: gauge for gauge in self.gauges for site in gauge.sites}

    @cached_property
    def written_as(self) -> dict[Layer | Affine, Smoothing]:
        """The smoothing that is folded into each source."""
        return {x: g.smoothing for g in self.gauges if g.span for x in g.span.sources}

    def rescaled(self, sites: Iterable[Site], factors: Iterable[float]) -> Design:
        """A grid that stands in for a Clip is never widened past it."""
        encodings = dict(self.encodings)
        for site, factor in zip(sites, factors, strict=True):
            encodings[site] = encodings[site].stretched(factor, site.limits)
        return replace(self, encodings=encodings)

    def running(self, kernels: Iterable[Kernel]) -> Recipe:
        """The model in which these kernels run in integers, and all else is float."""
        chosen = set(kernels)
        idle = {n.output for k in self.placement.kernels if k not in chosen for n in k.nodes}
        sites = {site for kernel in chosen for site in kernel.sites}
        return self._recipe(sites, {k.layer for k in chosen if k.layer}, idle)

    def with_only(self, sites: Collection[Site]) -> Recipe:
        """These sites quantized, and the weights that read them."""
        readers = self.placement.readers
        return self._recipe(sites, {layer for site in sites for layer in readers[site]}, ())

    def constants(self, grids: Mapping[Layer, Encoding], gauges: Iterable[Gauge]) -> list[Edit]:
        """The gauges folded in, and integer weights for the layers whose inputs have `grids`."""
        edits: list[Edit] = []
        before: dict[Layer, Smoothing] = {}
        after: dict[Layer, Smoothing] = {}
        for gauge in gauges:
            smoothing, span = gauge.smoothing, gauge.span
            readers = [x for x in self.placement.readers[gauge.sites[0]] if x in grids]
            before.update(dict.fromkeys(span.sinks if span else readers, smoothing))
            for source in span.sources if span else ():
                if isinstance(source, Layer):
                    after[source] = smoothing
                else:
                    edits += self.once((source, gauge), _fold(source, smoothing))
        for layer in self.placement.inputs:
            if any(state := (before.get(layer), after.get(layer), grids.get(layer))):
                edits += self.once((layer, *state), self._layer(layer, *state))
        return edits

    def once(self, key: object, edits: Iterable[Edit]) -> list[Edit]:
        """The same objects for the same key: the evaluator rebuilds only blocks with new ones."""
        if key not in self._made:
            self._made[key] = list(edits)
        return self._made[key]

    def _recipe(
        self, sites: Collection[Site], integer: Collection[Layer], idle: Collection[str]
    ) -> Recipe:
        """A gauge that no quantizer needs is left out, unless a grid was fitted with it there."""
        placement = self.placement
        rigid = any(site.axis is None for site in placement.sites) or any(
            layer.node.op not in placement.form.per_channel for layer in placement.inputs
        )
        gauges = [g for g in self.gauges if rigid or any(site in sites for site in g.sites)]
        unfolded = {gauge.sites[0]: gauge.smoothing for gauge in gauges if not gauge.span}
        grids = {layer: self.encodings[placement.inputs[layer]] for layer in integer}
        edits = self.constants(grids, gauges)
        for site in (site for site in placement.sites if site in sites):
            operands = tuple(operand for operand in site.operands if operand.name not in idle)
            made = self._site(site, operands, unfolded.get(site))
            edits += self.once((site, operands, self.encodings[site]), made)
        return Recipe(tuple(edits))

    def _site(
        self, site: Site, operands: Sequence[Operand], smoothing: Smoothing | None
    ) -> Iterator[Edit]:
        encoding = self.encodings[site]
        if not site.operands:
            yield from (AddQuantizer(name, encoding) for name in site.tensors)
        if smoothing:
            factors = smoothing.factors(self.placement.readers[site][0].channel_shape)
            yield from (Rescale(name, place, *factors) for name, place in operands)
        yield from (AddQuantizer(name, encoding, place) for name, place in operands)

    def _layer(
        self, layer: Layer, before: Smoothing | None, after: Smoothing | None, data: Encoding | None
    ) -> Iterator[Edit]:
        """The weight and the bias. `data` is the input's grid, if the layer runs in integers."""
        form = self.placement.form
        gain = 1 / after.gain if after else np.ones(layer.fan_out)
        offset = np.zeros(layer.fan_out) - (after.shift if after else 0)
        if before and before.shift.any():
            shift = layer.per_row(before.shift.astype(np.float32))
            offset += (shift[:, None] @ layer.matrices()).ravel()
        products = None
        if data:
            weight = self.weights[layer]
            steps, grid = weight.steps * gain, Encoding.unit(form.weight)
            grid = grid.with_scale(steps if layer.node.op in form.per_channel else steps.mean())
            yield SetCodes(layer.name, 1, replace(grid, axis=layer.weight_axis), weight.codes)
            offset += weight.correction
            products = data.scale * grid.scale if layer.node.op in form.integer_bias else None
        else:
            if before:
                yield Rescale(layer.name, 1, layer.along_inputs(before.gain))
            if after:
                yield Rescale(layer.name, 1, layer.along_outputs(gain))
        if offset.any() or (layer.biased and (data or after)):
            yield _bias(layer, gain, offset * gain, products, integer=bool(data))


def _bias(
    layer: Layer, gain: Array, offset: Array, products: Array | None, *, integer: bool
) -> Edit:
    """Integer kernels take a bias on the grid of their products. A float one after an `integer`
    MatMul gets the rank of the result, or onnxruntime would make the two a float Gemm."""
    name, place = layer.bias or (layer.name, None)
    if products is not None:
        grid = INT32.with_scale(products)
        return SetCodes(name, place, grid, grid.quantize(layer.bias_values * gain + offset))
    factor = gain.astype(np.float32) if (gain != 1).any() and layer.bias else None
    leading = (
        [1] * (layer.rank - 1) if integer and layer.node.op == "MatMul" and layer.rank > 2 else []
    )
    return Rescale(name, place, factor, offset.astype(np.float32).reshape(*leading, -1))


def _fold(source: Affine, smoothing: Smoothing) -> Iterator[Edit]:
    gain, offset = smoothing.factors(source.shape)
    yield Rescale(*source.gain, gain)
    if source.bias:
        yield Rescale(*source.bias, gain, offset)
