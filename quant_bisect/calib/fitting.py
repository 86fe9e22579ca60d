"""Fit a design to a model's statistics: smoothings, then ranges, then the weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from quant_bisect.calib.calibrators import Calibrator
from quant_bisect.calib.design import Design, Gauge, Weight
from quant_bisect.calib.observer import Observer, Watch, with_fill
from quant_bisect.calib.smoothing import NONE, Fit, Linked, Member, Reader, Smoothing
from quant_bisect.calib.statistics import Channels
from quant_bisect.calib.weights import fit_weight
from quant_bisect.data.split import size_of
from quant_bisect.errors import InputError, listing
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.shapes import tensor_shapes
from quant_bisect.graph.spans import Affine, Span, Spans
from quant_bisect.targets.placement import Placement, Site

FREE, WORTH_A_NODE = 0.95, 0.7
"""The share of the error that a folded smoothing may leave, and one that adds an operator."""
LEFT_BY_ROUNDING = 0.6
"""The share of the weights' error that compensated rounding usually leaves."""
WORTH_ROUNDING = 0.15
"""Weights with less than this share of their layers' error are rounded to the nearest."""
_WIDENED = 257
"""An input that is widened to 16 bits has a step this much finer."""


class Step(StrEnum):
    PLAIN = "plain"
    PER_CHANNEL = "per-channel"
    RANGES = "ranges"
    SMOOTHING = "smoothing"
    CORRECTION = "bias-correction"
    ROUNDING = "rounding"


@dataclass(frozen=True)
class Moves:
    smoothing: bool = True
    correction: bool = True
    rounding: bool = True
    noise: bool = False
    calibrator: Calibrator | None = None
    """Without one, a range is chosen by the error that it leaves in its layers."""
    new_operators: bool = True
    """Whether a Mul or an Add may be inserted where a constant cannot take it."""
    integer_constants: bool = False
    """Whether the constants of norms will be quantized too."""


@dataclass(frozen=True)
class Fitted:
    design: Design
    reaches: Mapping[Site, Bounds]
    """What each site's values were seen to reach, or its range if that is wider."""
    errors: Mapping[Site, float]
    """Of each site and the weights that read it: local, and relative to the signal."""
    steps: Mapping[Layer, Mapping[Step, float]]
    """The error in each layer's output after each step."""


def fit_design(observer: Observer, placement: Placement, moves: Moves) -> Fitted:
    with threadpool_limits(1):  # Layers are fitted side by side.
        return _Fitting(observer, placement, moves).run()


class _Fitting:
    def __init__(self, observer: Observer, placement: Placement, moves: Moves) -> None:
        self._observer, self._placement, self._moves = observer, placement, moves
        self._form, layers = placement.form, list(placement.inputs)
        again = (moves.smoothing or moves.noise) and not moves.calibrator
        axes = {s.name: s.axis for s in placement.sites if s.axis is not None or not again}
        axes |= {layer.data: layer.axis for layer in layers}
        self._seen = observer.observe(
            Watch(axes, layers if moves.rounding or moves.correction else ())
        )
        if unseen := [name for name in axes if name not in self._seen.channels]:
            raise InputError(
                f"No range can be fitted to what is empty on every sample: {listing(unseen, 3)}. "
                "Add samples on which it has values."
            )
        self._readers: dict[Layer, Reader] = {}
        self._fits: dict[Site, tuple[Fit, Fit]] = {}
        """Without smoothing and with it."""

    def run(self) -> Fitted:
        placement, run, progress = (
            self._placement,
            self._observer.runtime.map,
            self._observer.progress,
        )
        progress.stage("Smoothing the channels")
        design = Design(placement, [gauge for gauge in run(self._smooth, self._linked()) if gauge])
        seen = self._as_smoothed(design)
        progress.stage("Fitting ranges and weights", len(placement.inputs))
        ranges = list(run(lambda site: self._range(site, design, seen), placement.sites))
        encodings = {s: self._form.grid(r[0]) for s, r in zip(placement.sites, ranges, strict=True)}
        design = replace(design, encodings=encodings)
        layers = sorted(placement.inputs, key=lambda layer: -layer.weight.size)
        found = dict(zip(layers, run(partial(self._weight, design), layers), strict=True))
        steps = {layer: errors for layer, (_, errors) in found.items()}
        errors = {
            site: sum(steps[layer][Step.ROUNDING] for layer in placement.readers[site])
            or (self._fits[site][1].error if site.axis else seen[site.name].error_of(grid))
            for site, grid in encodings.items()
        }
        return Fitted(
            replace(design, weights={layer: weight for layer, (weight, _) in found.items()}),
            {site: reach for site, (_, reach) in zip(placement.sites, ranges, strict=True)},
            errors,
            steps,
        )

    def _linked(self) -> Iterator[tuple[list[Site], Span | None]]:
        """The sites that have channels: together if they lie in one span, and else alone."""
        inputs, channels = self._placement.inputs, self._seen.channels
        flow, feed = self._observer.flow, max(self._observer.feeds, key=size_of)
        shapes = tensor_shapes(flow.graph, {name: value.shape for name, value in feed.items()})
        spans = Spans(flow, list(inputs), shapes)
        span_of = {n: span for x in inputs if (span := spans.around(x)) for n in span.tensors}
        sharing: dict[Span | None, list[Site]] = defaultdict(list)
        for site in (site for site in self._placement.sites if site.axis):
            sharing[span_of.get(site.name)].append(site)
        for span, sites in sharing.items():
            widths = {channels[site.name].total.size for site in sites}
            if span and len(widths) == 1 and all(inputs[layer] in sites for layer in span.sinks):
                yield sites, span
            else:
                yield from (([site], None) for site in sites)

    def _reader(self, layer: Layer) -> Reader:
        if layer not in self._readers:
            self._readers[layer] = Reader(layer, self._seen.channels[layer.data])
        return self._readers[layer]

    def _smooth(self, job: tuple[list[Site], Span | None]) -> Gauge | None:
        (sites, span), moves, readers = job, self._moves, self._placement.readers
        members = [
            Member(self._seen.channels[site.name], [*map(self._reader, readers[site])])
            for site in sites
        ]
        linked, best = Linked(members, self._form), NONE
        layers = span.sinks if span else readers[sites[0]]
        inserted = moves.new_operators and 0 < len(layers) == len(sites[0].operands)
        shift = span.shiftable if span else inserted and not any(layer.pads for layer in layers)
        shift &= moves.new_operators or all(layer.bias for layer in layers)
        if moves.smoothing and (span or inserted):
            left = LEFT_BY_ROUNDING if moves.rounding else 1.0
            best = linked.best(left, FREE if span else WORTH_A_NODE, shift=shift)
        plain, chosen = linked.smoothings(NONE), linked.smoothings(best)
        for site, member in zip(sites, members, strict=True):
            fit = member.fit(plain, self._form)
            self._fits[site] = fit, fit if best == NONE else member.fit(chosen, self._form)
        if moves.noise and shift:
            rng = np.random.default_rng([self._observer.seed, layers[0].node.index])
            return Gauge(linked.with_noise(chosen.first, rng), tuple(sites), span)
        if moves.integer_constants and span and isinstance(source := span.sources[0], Affine):
            return Gauge(self._snapped(chosen.first, source), tuple(sites), span)
        return None if best == NONE else Gauge(chosen.first, tuple(sites), span)

    def _snapped(self, smoothing: Smoothing, source: Affine) -> Smoothing:
        """With gains that put a norm's own on its grid, so that rounding them loses nothing."""
        graph = self._observer.flow.graph
        stored = graph.constant(graph.producer[source.gain.name].inputs[source.gain.place])
        assert stored is not None
        values = stored.ravel() / smoothing.gain
        grid = self._form.grid(Bounds(float(values.min()), float(values.max())))
        rounded = grid.fake_quantize(values)
        rounded = np.where(rounded == 0, np.copysign(grid.step, values), rounded)
        return replace(smoothing, gain=smoothing.gain * np.where(values == 0, 1, values / rounded))

    def _as_smoothed(self, design: Design) -> Mapping[str, Channels]:
        """The tensors whose ranges do not follow from their channels' first statistics."""
        sites = [s for s in self._placement.sites if self._moves.calibrator or not s.axis]
        axes, first = {site.name: site.axis for site in sites}, self._seen.channels
        if not axes or (not design.gauges and axes.keys() <= first.keys()):
            return first
        folds = Recipe(tuple(design.constants({}, design.gauges)))
        unfolded = {g.sites[0].name: g.smoothing for g in design.gauges if not g.span}
        return self._observer.observe(Watch(axes, (), folds, unfolded)).channels

    def _range(
        self, site: Site, design: Design, channels: Mapping[str, Channels]
    ) -> tuple[Bounds, Bounds]:
        """The site's range, and its reach."""
        calibrator, seen = self._moves.calibrator, channels.get(site.name)
        limits = Bounds() if site in design.gauge_of else site.limits
        if seen and calibrator:
            bounds, reach = calibrator.bounds(seen, self._form.grid), seen.extremes
        else:
            fit = (
                self._fits[site][1] if site.axis else Member(channels[site.name]).alone(self._form)
            )
            bounds, reach = fit.bounds, fit.extremes
        bounds = with_fill(bounds, seen, self._observer.flow, site.name) if seen else bounds
        return bounds.within(limits), reach.union(bounds).within(limits)

    def _weight(self, design: Design, layer: Layer) -> tuple[Weight, dict[Step, float]]:
        form, site, reader = self._form, self._placement.inputs[layer], self._reader(layer)
        unchanged, gauge = Smoothing.identity(layer.fan_in), design.gauge_of.get(site)
        smoothing = gauge.smoothing if gauge else unchanged
        plain, fit = self._fits.get(site) or [Member(reader.seen, [reader]).alone(form)] * 2
        share = 1 / len(self._placement.readers[site]) if site.axis else 1.0
        nearest = reader.weight_error(smoothing, form)
        compensate = self._moves.rounding and nearest > WORTH_ROUNDING * share * fit.error
        weight, left = fit_weight(
            reader,
            (smoothing, design.written_as.get(layer)),
            form,
            design.encodings[site].step / (_WIDENED if self._moves.integer_constants else 1),
            self._seen.rows.get(layer.source, []),
            compensate=compensate,
        )
        if not (self._moves.correction and (layer.bias or self._moves.new_operators)):
            weight = replace(weight, correction=np.zeros_like(weight.correction))
        raw = partial(reader.weight_error, corrected=False)
        coarse = replace(form, per_channel=frozenset())
        self._observer.progress.advance()
        return weight, {
            Step.PLAIN: share * plain.error_at_extremes + raw(unchanged, coarse),
            Step.PER_CHANNEL: share * plain.error_at_extremes + raw(unchanged, form),
            Step.RANGES: share * plain.error + raw(unchanged, form),
            Step.SMOOTHING: share * fit.error + raw(smoothing, form),
            Step.CORRECTION: share * fit.error + nearest,
            Step.ROUNDING: share * fit.error + left * nearest,
        }
