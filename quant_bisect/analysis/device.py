"""Tell a device's faults from quantization error, by the tensors that it dumped.

Two correct runs of a quantized model drift apart, as one flipped rounding flips others. So each
tensor is judged on its own step: the simulation is restarted from the device's earlier tensors.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.dumps import MANIFEST, Dump, Dumps
from quant_bisect.errors import InputError
from quant_bisect.graph.model import Quantizer
from quant_bisect.graph.pair import Counterpart, Pair
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.tokens import attended_keys, compare
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.sessions import Runtime

ROUNDING_ALLOWANCE = 3
"""A device that rounds independently of the simulation differs by twice the rounding error."""
LEAST_FAULT = 1e-4
"""Above what FP16 arithmetic does to a step."""


@dataclass(frozen=True)
class DeviceTensor:
    tensor: str
    """The float model's name for it."""
    op: str
    block: str
    simulation_to_float: float
    device_to_float: float
    device_to_simulation: float
    step_error: float
    """The distance from what the simulation makes of the device's earlier tensors."""
    allowed_error: float
    fault: bool


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor of both models. A device may dump it before or after its quantizer."""

    name: str
    twin: Counterpart
    quantizer: Quantizer | None

    @property
    def forms(self) -> list[str]:
        return [self.twin.name, *(self.quantizer.outputs[:1] if self.quantizer else ())]


def dumpable(pair: Pair) -> dict[str, Site]:
    """By every name that a dump may have: the float model's, and the twin's around a Q/DQ."""
    twin, graph = pair.twin, pair.reference.graph
    quantizers = {q.tensor: q for q in reversed(twin.activations)}
    outputs = {ours: Counterpart(twin.source(theirs)) for ours, theirs in pair.outputs.items()}
    sites = {
        ours: Site(ours, theirs, quantizers.get(theirs.name))
        for ours, theirs in (outputs | dict(pair.counterparts)).items()
        if graph.is_float(ours) and twin.is_float(theirs.name)
    }
    in_twin = {site.twin.name: site for site in sites.values()}
    named = {
        node.output: in_twin[q.tensor]
        for q in twin.activations
        if q.tensor in in_twin
        for node in q.nodes
    }
    return in_twin | named | {name: in_twin[site.twin.name] for name, site in sites.items()}


def compare_dumps(
    runtime: Runtime, pair: Pair, dumps: Dumps, feeds: Sequence[Feed], progress: Progress
) -> tuple[DeviceTensor, ...]:
    """Costs a run of the float model and three of the twin for each sample that was dumped."""
    known = dumpable(pair)
    samples = {
        number: {known[name]: dump for name, dump in files.items()}
        for number, files in dumps.samples.items()
    }
    replay = _Replay(runtime, pair, {site for files in samples.values() for site in files})
    found = defaultdict(list)
    for figures in runtime.map(lambda n: replay.run(feeds[n], samples[n]), samples):
        for site, seen in figures.items():
            found[site].append(seen)
        progress.advance()
    return tuple(_row(pair, site, found[site]) for site in replay.sites)


@dataclass(frozen=True)
class _Figures:
    similarities: tuple[Similarity, ...]
    step_error: float
    rounding_error: float


def _row(pair: Pair, site: Site, samples: Sequence[_Figures]) -> DeviceTensor:
    columns = zip(*(figures.similarities for figures in samples), strict=True)
    simulated, device, between = (sum(column, Similarity()).cosine for column in columns)
    error = fmean(figures.step_error for figures in samples)
    allowed = max(LEAST_FAULT, ROUNDING_ALLOWANCE * fmean(f.rounding_error for f in samples))
    node = pair.reference.graph.producer.get(site.name)
    block = pair.block_of.get(site.twin.name, pair.probes[-1].block).label
    op = node.op if node else "Input"
    return DeviceTensor(
        site.name, op, block, simulated, device, between, error, allowed, error > allowed
    )


class _Replay:
    """The twin, cut at every dumped tensor."""

    def __init__(self, runtime: Runtime, pair: Pair, sites: Iterable[Site]) -> None:
        self._pair, twin, graph = pair, pair.twin, pair.reference.graph
        order = {name: node.index for name, node in twin.producer.items()}
        self.sites = sorted(sites, key=lambda site: (order.get(site.twin.name, -1), site.name))
        wanted = [site.name for site in self.sites] + [
            *filter(None, [pair.reference.masked_scores])
        ]
        segments = cut(graph, wanted[:1], [wanted])
        self._float = Chain.of(runtime, graph, segments, pair.reference_recipe, literal=True)
        segments = cut(twin, [s.twin.name for s in self.sites], [s.forms for s in self.sites])
        self._rounded = Chain.of(runtime, twin, segments, UNCHANGED, literal=True)
        self._exact = self._rounded.edited(UNCHANGED.switching_off(twin.activations))

    def run(self, feed: Feed, files: Mapping[Site, Dump]) -> dict[Site, _Figures]:
        flow, found = self._pair.reference, {}
        floats = {**feed, **self._float.run(feed)}
        keys = attended_keys(floats[flow.masked_scores]) if flow.masked_scores else None
        rounded = exact = given = self._pair.for_twin(feed)
        steps = zip(self._rounded.steps, self._exact.steps, self._rounded.watch(given), strict=True)
        for site, (step, exact_step, free) in zip(self.sites, steps, strict=True):
            rounded, exact = step.run(rounded), exact_step.run(exact)
            if site in files:
                axis = flow.layout(site.name).axis
                device = _values(files[site], site, rounded[site.forms[-1]], axis)
                errors = {n: compare(rounded[n], device, axis, keys).distance() for n in site.forms}
                form = min(errors, key=errors.__getitem__)
                ours = floats[site.name]
                simulated, real = (site.twin.comparable(x, axis) for x in (free[form], device))
                _check_shapes(site, ours, real)
                pairs = (ours, simulated), (ours, real), (simulated, real)
                found[site] = _Figures(
                    tuple(Similarity.of(compare(a, b, axis, keys), 0) for a, b in pairs),
                    errors[form],
                    compare(exact[site.forms[-1]], rounded[site.forms[-1]], axis, keys).distance(),
                )
                rounded, exact = ({**live, site.twin.name: device} for live in (rounded, exact))
            rounded, exact = step.survivors(rounded), step.survivors(exact)
        return found


def _values(dump: Dump, site: Site, expected: Array, axis: int) -> Array:
    """In the simulation's type and layout. Codes take the twin's encoding, if none is given."""
    values, form = dump.read(), dump.form
    codes = values.dtype.kind in "iu"
    encoding = site.quantizer.encoding if site.quantizer else None
    options = dump.arrangements(values, expected.shape, axis if axis < expected.ndim else -1)
    if codes and form.scale is not None:
        options = [(option.astype(np.float32) - form.zero_point) * form.scale for option in options]
    elif codes and encoding and encoding.type_name == values.dtype.name:
        options = [encoding.dequantize(option) for option in options]
    elif codes:
        raise InputError(
            f"{dump.path} holds {values.dtype} codes, and the twin has no such encoding for "
            f"{site.name}. Give its scale and zero_point in {MANIFEST}."
        )
    errors = [compare(expected, option, axis).distance() for option in options]
    if errors[-1] < errors[0] / 2:
        raise InputError(
            f"{dump.path} seems to have its channels last, but its shape does not say so. "
            f'Give its "layout" in {MANIFEST}, such as "NHWC".'
        )
    return np.ascontiguousarray(options[0], expected.dtype)


def _check_shapes(site: Site, ours: Array, theirs: Array) -> None:
    if ours.shape != theirs.shape:
        raise InputError(
            f"{site.name} is {list(ours.shape)} in the float model and {list(theirs.shape)} in the "
            "twin, so they cannot be compared there. Leave its file out."
        )
