"""The shapes that an engine accepts: from trtexec's three options, and from samples."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.inputs import Input, Shape
from quant_bisect.errors import InputError, listing
from quant_bisect.graph.shapes import parse_shapes, spelled

OPTIONS = ("--min-shapes", "--opt-shapes", "--max-shapes")


class ShapeRange(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape


Profile = Mapping[str, ShapeRange]
Asked = Mapping[str, Mapping[str, Shape]]
"""For each option that was given, in order, the shape of each dynamic input."""


def asked_shapes(texts: Sequence[str | None], inputs: Sequence[Input]) -> Asked:
    asked = {
        option: parse_shapes(text, inputs, option)
        for option, text in zip(OPTIONS, texts, strict=True)
        if text is not None
    }
    dynamic = [spec.name for spec in inputs if spec.dynamic]
    for option, shapes in asked.items():
        if missing := [name for name in dynamic if name not in shapes]:
            raise InputError(
                f"{option} leaves out {listing(missing)}. Name every dynamic input, "
                "or write '*:SHAPE' for the rest."
            )
    for (low, smaller), (high, larger) in pairwise(asked.items()):
        for name in dynamic:
            a, b = smaller[name], larger[name]
            if len(a) != len(b) or np.greater(a, b).any():
                raise InputError(
                    f"{name} is {spelled(a)} in {low}, but {spelled(b)} in {high}. "
                    f"Make every size in {high} at least as large."
                )
    return asked


def make_profile(dynamic: Sequence[Input], asked: Asked, feeds: Iterable[Feed] | None) -> Profile:
    """What was not asked for comes from the samples or, as in trtexec, from the other options."""
    seen = _observed(dynamic, feeds) if feeds is not None else {}
    profile = {}
    for name in (spec.name for spec in dynamic):
        given = [shapes[name] for shapes in asked.values()]
        low, usual, high = (asked.get(option, {}).get(name) for option in OPTIONS)
        default = seen.get(name) or ShapeRange(given[0], given[-1], given[-1])
        if given and len(given[0]) != len(default.usual):
            raise InputError(
                f"{name} is {spelled(default.usual)} in the data, but {spelled(given[0])} was "
                "asked for. Give as many sizes."
            )
        low = low or _shape(np.min([default.least, *given], axis=0))
        high = high or _shape(np.max([default.most, *given], axis=0))
        profile[name] = ShapeRange(low, usual or _shape(np.clip(default.usual, low, high)), high)
    return profile


def _observed(inputs: Sequence[Input], feeds: Iterable[Feed]) -> dict[str, ShapeRange]:
    """From the least to the greatest size seen, tuned for the most common sample. If it can be
    helped, that is not one with an empty past: TensorRT checks both branches of an If on it."""
    seen = Counter(tuple(feed[spec.name].shape for spec in inputs) for feed in feeds)
    usual = max(seen, key=lambda shapes: (all(map(all, shapes)), seen[shapes]))
    profile = {}
    for place, spec in enumerate(inputs):
        sizes = list(zip(*(shapes[place] for shapes in seen), strict=True))
        profile[spec.name] = ShapeRange(
            tuple(map(min, sizes)), usual[place], tuple(map(max, sizes))
        )
    return profile


def _shape(sizes: Iterable[int]) -> Shape:
    return tuple(map(int, sizes))
