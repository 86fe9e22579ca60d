"""A float model and its quantized twin, lined up block by block."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.errors import InputError, listing
from quant_bisect.graph.blocks import Block, find_blocks
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.equalization import channel_gains
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.matching import Matching, match
from quant_bisect.graph.model import Graph, Node, Quantizer
from quant_bisect.graph.originals import informed, missing_clamps
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.segments import partition
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Layout, Objective

STRANGERS = 0.6
"""Weights less alike than this were not quantized from each other."""


@dataclass(frozen=True)
class Counterpart:
    """A tensor of the twin, and what turns it into the float model's."""

    name: str
    clip: Bounds | None = None
    """A Relu or Clip that is left to the tensor's quantizer."""
    gain: Array | None = field(default=None, compare=False)
    """A factor on each channel that a later layer undoes."""

    def comparable(self, value: Array, axis: int) -> Array:
        value = np.clip(value, *self.clip) if self.clip else value
        if self.gain is not None and axis < value.ndim and value.shape[axis] == self.gain.size:
            return np.moveaxis(np.moveaxis(value, axis, -1) / self.gain, -1, axis)
        return value


@dataclass(frozen=True)
class Probe:
    """A tensor in both graphs, before its own quantizer. Outputs are as the user gets them."""

    label: str
    block: Block
    tensor: str
    counterpart: Counterpart
    op: str
    layout: Layout

    @property
    def twin(self) -> str:
        return self.counterpart.name


@dataclass(frozen=True)
class Pair:
    reference: Flow
    reference_recipe: Recipe
    """Makes the reference float, if it is the twin itself."""
    twin: Graph
    inputs: Mapping[str, str]
    matching: Matching
    counterparts: Mapping[str, Counterpart]
    outputs: Mapping[str, str]
    """The scored outputs, each with its name in the twin."""
    discrete_outputs: Mapping[str, str]
    """Likewise those that hold integers or flags, unless some outputs were chosen."""
    every_output: Mapping[str, str]

    @cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.reference, list(self.outputs))

    @cached_property
    def probes(self) -> list[Probe]:
        """The end of each block that the twin also has."""
        return [p for block in self.blocks if (p := self.probe(block, block.tensor, block.label))]

    @cached_property
    def finals(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.block.final]

    @cached_property
    def objective(self) -> Objective:
        return Objective([probe.layout for probe in self.finals])

    @cached_property
    def operators(self) -> dict[Block, list[Node]]:
        """The float model's operators in each block that has a probe."""
        parts = partition(self.reference.graph, ([probe.tensor] for probe in self.probes))
        return {probe.block: part for probe, part in zip(self.probes, parts, strict=True)}

    @cached_property
    def twin_operators(self) -> dict[Block, list[Node]]:
        parts = partition(self.twin, ([probe.twin] for probe in self.probes))
        return {probe.block: part for probe, part in zip(self.probes, parts, strict=True)}

    @cached_property
    def float_names(self) -> dict[str, str]:
        """The float model's name for each matched tensor of the twin; after an absorbed Relu."""
        return {theirs.name: ours for ours, theirs in self.counterparts.items()}

    @cached_property
    def twin_flow(self) -> Flow:
        return Flow(self.twin)

    @cached_property
    def block_of(self) -> dict[str, Block]:
        """The block that makes each tensor of the twin, or else the first that reads it."""
        parts = self.twin_operators.items()
        read = {
            self.twin.source(n): b for b, nodes in reversed(parts) for x in nodes for n in x.reads
        }
        return read | {name: block for block, nodes in parts for x in nodes for name in x.outputs}

    def float_name(self, quantizer: Quantizer) -> str:
        """The float model's name for what a quantizer rounds, where it has one."""
        original = self.twin.originals.get(quantizer.name)
        return (
            original.name if original else self.float_names.get(quantizer.tensor, quantizer.tensor)
        )

    def probe(self, block: Block, tensor: str, label: str) -> Probe | None:
        final = block.final and label == block.label
        twin = Counterpart(self.outputs[tensor]) if final else self.counterparts.get(tensor)
        graph = self.reference.graph
        if not (twin and graph.is_float(tensor) and self.twin.is_float(twin.name)):
            return None
        node = graph.producer.get(graph.source(tensor))
        layout = self.reference.layout(tensor, final=final)
        return Probe(label, block, tensor, twin, node.op if node else "Input", layout)

    def for_twin(self, feed: Feed) -> Feed:
        types = {spec.name: spec.dtype for spec in self.twin.inputs}
        return {
            theirs: feed[ours].astype(types[theirs], copy=False)
            for ours, theirs in self.inputs.items()
        }

    def for_reference(self, feed: Feed) -> Feed:
        """From a feed of the twin."""
        return {
            spec.name: feed[self.inputs[spec.name]].astype(spec.dtype, copy=False)
            for spec in self.reference.graph.inputs
        }


def pair_up(
    reference: Graph, twin: Graph, outputs: Sequence[str] = (), *, any_weights: bool = False
) -> Pair:
    """Match two graphs, or one quantized graph with itself. Unrelated graphs are refused, and
    unless `any_weights`, so is the same graph with unrelated weights."""
    inputs = _line_up(
        reference, twin, "inputs", *([s.name for s in g.inputs] for g in (reference, twin))
    )
    results = _line_up(reference, twin, "outputs", reference.outputs, twin.outputs)
    theirs = {spec.name: spec for spec in twin.inputs}
    for spec in reference.inputs:
        other = theirs[inputs[spec.name]]
        if spec.dtype.kind != other.dtype.kind or not (
            other.shape is None or spec.accepts(other.shape)
        ):
            raise _unrelated(reference, twin, f"one takes {spec} and the other {other}")
    flow = Flow(reference)
    scored = {name: results[name] for name in _scored(flow, outputs)}
    tensors = (name for name in results if reference.types[name].HasField("tensor_type"))
    discrete = {n: results[n] for n in tensors if not (outputs or reference.is_float(n))}

    if twin is reference:
        same = {name: name for name in flow.depth}
        matching = Matching(same, {node: node for node in flow.weights}, {})
        recipe = UNCHANGED.switching_off(twin.activations)
        return Pair(
            flow,
            recipe,
            twin,
            inputs,
            matching,
            {n: Counterpart(n) for n in same},
            scored,
            discrete,
            results,
        )

    twin_flow = Flow(twin)
    matching = match(flow, twin_flow, inputs)
    layers = max(len(flow.weights), len(twin_flow.weights))
    if 2 * len(matching.layers) < layers:
        raise _unrelated(reference, twin, f"only {len(matching.layers)} of {layers} layers match")
    if np.median([*matching.likeness.values()] or [1]) < STRANGERS and not any_weights:
        raise _unrelated(reference, twin, "their layers have the same sizes but other weights")
    clamps = missing_clamps(flow, twin_flow, matching)
    twin = informed(flow, twin_flow, matching, clamps)
    gains = channel_gains(flow, twin_flow, matching)
    counterparts = {
        ours: Counterpart(name, None, gains.get(ours)) for ours, name in matching.tensors.items()
    }
    absorbing = {twin.quantizers[name].tensor for name in twin.absorbed}
    for node, clip in clamps.items():
        name = matching.tensors[flow.operands[node][0]]
        counterparts[node.output] = Counterpart(
            name, clip if name in absorbing else None, gains.get(node.output)
        )
    return Pair(flow, UNCHANGED, twin, inputs, matching, counterparts, scored, discrete, results)


def _line_up(
    reference: Graph, twin: Graph, what: str, ours: Sequence[str], theirs: Sequence[str]
) -> dict[str, str]:
    """By name if the twin has them all, and else by position."""
    if set(ours) == set(theirs) or (what == "outputs" and set(ours) <= set(theirs)):
        return {name: name for name in ours}
    if len(ours) != len(theirs):
        cause = f"one has the {what} {listing(ours)} and the other {listing(theirs)}"
        raise _unrelated(reference, twin, cause)
    return dict(zip(ours, theirs, strict=True))


def _scored(flow: Flow, chosen: Iterable[str]) -> list[str]:
    """Those that are chosen, or else all the float ones but a decoder's cache."""
    graph = flow.graph
    floats = [name for name in graph.outputs if graph.is_float(name) and name in graph.variables]
    if unknown := [name for name in chosen if name not in floats]:
        raise InputError(
            f"{graph.path} has no floating-point output {listing(unknown)}. "
            f"Choose --outputs from: {listing(floats)}."
        )
    results = (name for name in floats if name in chosen or not (chosen or flow.is_cache(name)))
    return list(results) or floats


def _unrelated(reference: Graph, twin: Graph, cause: str) -> InputError:
    return InputError(
        f"{reference.path} and {twin.path} are not the same model: {cause}. "
        "Give the float model, then a file that was quantized from it."
    )
