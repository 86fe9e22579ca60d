"""Seeded stand-in input, for a first look at a model that comes with no data."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.inputs import Input
from quant_bisect.data.sources import Samples
from quant_bisect.errors import InputError, listing
from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph
from quant_bisect.metrics import Array
from quant_bisect.runtime.sessions import RunError

DEFAULT_COUNT = 4
_TOKENS, _PIXELS, _AUDIO = 64, 224, 16000


def synthetic_samples(graph: Graph, count: int | None, seed: int) -> Samples:
    """Normal noise for float inputs, valid ids for an embedding's, and ones for masks."""
    flow, total = Flow(graph), count or DEFAULT_COUNT

    def feeds() -> Iterator[Feed]:
        rng = np.random.default_rng(seed)
        for _ in range(total):
            yield {spec.name: _values(flow, spec, rng).astype(spec.dtype) for spec in graph.inputs}

    return Samples(feeds(), count=total, synthetic=True)


@contextmanager
def blaming_noise(graph: Graph, samples: Samples) -> Iterator[None]:
    """If a model cannot run on synthetic input, the remedy is data, and the details are noise."""
    try:
        yield
    except RunError as error:
        if not samples.synthetic:
            raise
        raise InputError(
            f"No data was given, and {graph.path} does not run on noise of a guessed size. "
            f"Give --data, with samples of {listing(graph.inputs)}."
        ) from error


def _values(flow: Flow, spec: Input, rng: np.random.Generator) -> Array:
    declared = (None, None) if spec.shape is None else spec.shape
    convolved = any(layer.op in ops.CONVOLUTIONS for layer in flow.weights)
    waveform = convolved and all(size in (None, 1) for size in declared)
    length = _PIXELS if len(declared) == 4 else _AUDIO if waveform else _TOKENS
    shape = [size or (1 if axis == 0 else length) for axis, size in enumerate(declared)]
    for layer, weight in flow.weights.items():
        looks_up = layer.op == "Gather" and spec.name in flow.strand(
            flow.operands[layer][0], ops.MOVES | ops.COPIES
        )
        if looks_up and (table := flow.graph.constant(flow.graph.source(weight))) is not None:
            return rng.integers(len(table), size=shape)
    if spec.dtype.kind == "f" and spec.name not in flow.scores:
        return np.asarray(rng.standard_normal(shape))
    return np.ones(shape)
