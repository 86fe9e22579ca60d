"""The graph that a repair starts from."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quant_bisect.commands.blueprint import Blueprint
from quant_bisect.commands.subject import open_models, open_pair
from quant_bisect.errors import InputError, listing
from quant_bisect.files import StrPath
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import layers_of
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph
from quant_bisect.graph.ops import OTHER_WIDTHS_OPSET, PER_CHANNEL_OPSET
from quant_bisect.graph.pair import Pair, pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.shapes import parse_shapes, spelled
from quant_bisect.graph.single import has_half_weights, to_single
from quant_bisect.targets import Target


@dataclass(frozen=True)
class Start:
    given: Graph
    """The first argument."""
    twin: Graph | None
    unquantized: Graph
    """The same as `given`, unless that is quantized or FP16."""
    minimal: bool

    @classmethod
    @contextmanager
    def open(cls, model: StrPath, quantized: StrPath | None, *, minimal: bool) -> Iterator[Start]:
        given, twin = (open_pair if minimal else open_models)(model, quantized)
        edited = twin if twin and minimal else given
        if minimal and not edited.quantizers:
            raise InputError(f"{edited.path} has no quantizer to edit. Leave out --minimal.")
        if minimal or not (given.quantized or has_half_weights(given)):
            yield cls(given, twin, given, minimal)
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, given.path.name)
            write(given, UNCHANGED.switching_off(given.quantizers.values()), path)
            if has_half_weights(graph := read(path)):
                to_single(graph, path := Path(folder, "single", path.name))
            layers_of(Flow(graph := read(path)), given.path)
            yield cls(given, twin, graph, minimal)

    @property
    def source(self) -> Graph:
        """The user's file that the result is made from."""
        return self.twin if self.twin and self.minimal else self.given

    def blueprint(self, target: Target, shapes: str | None) -> Blueprint:
        """With no edits yet."""
        if self.minimal:
            if shapes:
                raise InputError("--minimal keeps the file's shapes. Leave out it or --shapes.")
            return Blueprint(target, minimal=True)
        inputs = self.unquantized.inputs
        fixed = parse_shapes(shapes, inputs) if shapes else {}
        loose = [spec for spec in inputs if spec.dynamic and spec.name not in fixed]
        if target is Target.NPU and loose:
            example = ",".join(
                f"{s.name}:{spelled([n or 1 for n in s.shape or [1]])}" for s in loose
            )
            raise InputError(
                f"An NPU needs fixed shapes, which {listing(loose)} lack. Pad the samples to one "
                f"size, and give it in this form: --shapes {example}"
            )
        opset = OTHER_WIDTHS_OPSET if target is Target.NPU else PER_CHANNEL_OPSET
        return Blueprint(target, opset=opset, shapes=fixed)

    def pair(self, blueprint: Blueprint, outputs: Sequence[str] = ()) -> Pair:
        """Its twin is the graph that the blueprint's recipe edits."""
        if self.minimal:
            return pair_up(self.given, self.source, outputs)
        graph = blueprint.prepared(self.unquantized)
        return pair_up(graph, graph, outputs)

    def earlier(self, outputs: Sequence[str]) -> Pair | None:
        """The user's quantized file, to compare the result with."""
        return pair_up(self.given, self.twin, outputs, any_weights=True) if self.twin else None
