"""`qbisect build`: a TensorRT engine from an ONNX file."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quant_bisect.commands.subject import find_data, find_samples, float_beside, path_argument
from quant_bisect.data import Feed
from quant_bisect.data.inputs import Input
from quant_bisect.data.sources import Data
from quant_bisect.errors import InputError, listing, one_of
from quant_bisect.files import StrPath, check_output
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.reading import read
from quant_bisect.progress import SILENT, Progress
from quant_bisect.targets.tensorrt_engine import Backend, Engine, ShapeRange, build_engine
from quant_bisect.targets.tensorrt_rules import Rule, violations


@dataclass(frozen=True)
class BuildResult:
    model: Path
    engine: Engine
    profile: Mapping[str, ShapeRange]
    """The shapes that the engine accepts for each dynamic input."""
    quantized: bool
    files: tuple[Path, ...]
    next_command: str


def build(
    model: StrPath,
    *,
    output: StrPath | None = None,
    data: Data | None = None,
    samples: int | None = None,
    backend: Backend | str | None = None,
    progress: Progress = SILENT,
) -> BuildResult:
    """Build an engine, unless TensorRT would refuse the file or change its numbers.

    Dynamic inputs get the range of shapes that `data` has.
    """
    backend = None if backend is None else one_of(Backend, backend, "backend")
    graph = read(Path(model))
    if found := violations(graph):
        raise _refusal(graph, found)
    path = graph.path.with_suffix(".engine") if output is None else Path(output)
    files, profile = graph.storage.files, {}
    if dynamic := [spec for spec in graph.inputs if spec.dynamic]:
        source = find_samples(graph, data, samples)
        if source is None:
            command = shlex.join(
                ["qbisect", "build", path_argument(graph.path), "--data", "samples.npz"]
            )
            raise InputError(
                f"An engine needs to know the shapes of {listing(dynamic)}. "
                f"Give samples of the smallest and the largest: {command}"
            )
        files, profile = files + source.files, _profile(dynamic, source)
    check_output(path, files, ".engine")
    progress.stage("Building the engine")
    engine = build_engine(graph.path, path, profile, backend)
    runner = "tensorrt_rtx" if engine.backend is Backend.RTX else "trtexec"
    return BuildResult(
        graph.path,
        engine,
        profile,
        graph.quantized,
        files,
        shlex.join([runner, f"--loadEngine={path}"]),
    )


def _profile(inputs: Sequence[Input], feeds: Iterable[Feed]) -> dict[str, ShapeRange]:
    """From the least to the greatest size seen, tuned for the most common sample."""
    seen = Counter(tuple(feed[spec.name].shape for spec in inputs) for feed in feeds)
    usual = seen.most_common(1)[0][0]
    profile = {}
    for place, spec in enumerate(inputs):
        sizes = list(zip(*(shapes[place] for shapes in seen), strict=True))
        profile[spec.name] = ShapeRange(
            tuple(map(min, sizes)), usual[place], tuple(map(max, sizes))
        )
    return profile


def _refusal(graph: Graph, found: Mapping[Rule, Sequence[Node]]) -> InputError:
    lines = [f"TensorRT would refuse {graph.path}, or change its numbers."]
    for rule, nodes in found.items():
        names = ", ".join(node.name for node in nodes)
        wrapped = textwrap.wrap(names, 78, break_long_words=False, break_on_hyphens=False)
        lines += ["", f"{rule.value}:", *(f"  {line}" for line in wrapped)]
    lines += ["", *(f"{len(nodes):6} nodes: {rule.value}." for rule, nodes in found.items())]
    if Rule.INTEGER_OPERATOR in found:
        return InputError("\n".join([*lines, "Quantize the float model again, in the QDQ format."]))
    guess = float_beside(graph.path)
    models = dict.fromkeys([guess, graph.path] if guess.exists() else [graph.path])
    data = [] if find_data(graph) else ["--data", "samples.npz"]
    words = ["qbisect", "recalibrate", *map(path_argument, models), *data, "--target", "tensorrt"]
    return InputError("\n".join([*lines, f"To write a file that builds: {shlex.join(words)}"]))
