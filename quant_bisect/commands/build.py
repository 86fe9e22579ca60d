"""`qbisect build`: a TensorRT engine from an ONNX file."""

import os
import shlex
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Unpack

import numpy as np

from quant_bisect.commands.conversion import Conversion, convert
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import find_data, find_samples, float_beside, path_argument
from quant_bisect.data.python import iterate
from quant_bisect.data.sources import Data, data_beside
from quant_bisect.errors import InputError, listing, one_of
from quant_bisect.files import StrPath, check_output
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.shapes import spelled
from quant_bisect.graph.work import layer_work, share
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.engines import latency, open_engine, require_gpu
from quant_bisect.targets.half import to_half
from quant_bisect.targets.tensorrt_engine import Backend, Engine, build_engine, choose_backend
from quant_bisect.targets.tensorrt_profile import (
    OPTIONS,
    Asked,
    Profile,
    asked_shapes,
    make_profile,
)
from quant_bisect.targets.tensorrt_rules import Effect, Finding, Rule, findings, violations


@dataclass(frozen=True)
class CompiledLayer:
    name: str
    op: str
    precision: str | None
    """`int8`, `fp8`, `fp16`, `fp32`, or `float` in a generated kernel. None if it is not logged."""
    macs: int | None
    share: float
    reason: str | None
    """Why it is not INT8, if a rule says so."""


@dataclass(frozen=True)
class BuildResult:
    model: Path
    engine: Engine
    profile: Profile
    """The shapes that the engine accepts for each dynamic input."""
    quantized: bool
    conversion: Conversion | None
    """If the file had to be converted, what was built in its place."""
    layers: tuple[CompiledLayer, ...]
    """The weighted ones, at the usual shapes. Empty if the build log does not list them."""
    int8_share: float | None
    fused_attentions: int | None
    latencies_ms: Mapping[str, float]
    """If timed: of `engine`, and of the same model unquantized as `fp16` and `fp32`."""
    notices: tuple[str, ...]
    files: tuple[Path, ...]
    next_command: str


@dataclass(frozen=True)
class BuildCheck:
    model: Path
    passed: bool
    """Whether nothing would be refused or changed."""
    findings: tuple[Finding, ...]
    files: tuple[Path, ...]
    next_command: str


def check_build(model: StrPath) -> BuildCheck:
    """What TensorRT would refuse, change, or leave out of INT8. Needs no TensorRT and no data."""
    graph = read(Path(model), lifted=False)
    found = findings(graph)
    passed = all(finding.effect is Effect.NOT_INT8 for finding in found)
    words = ["qbisect", "build", path_argument(graph.path)]
    if passed:
        blind = any(spec.dynamic for spec in graph.inputs) and not find_data(graph)
        command = shlex.join([*words, *["--data", "samples.npz"] * blind])
    else:
        command = _cure(graph) if violations(graph) else shlex.join([*words, "--check"])
    return BuildCheck(graph.path, passed, found, graph.storage.files, command)


def build(
    model: StrPath,
    *,
    output: StrPath | None = None,
    float_model: StrPath | None = None,
    data: Data | None = None,
    samples: int | None = None,
    min_shapes: str | None = None,
    opt_shapes: str | None = None,
    max_shapes: str | None = None,
    backend: Backend | str | None = None,
    timing_cache: StrPath | None = None,
    compute_capabilities: Sequence[str] = (),
    time: bool = False,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> BuildResult:
    """Build an engine, unless TensorRT would refuse the file or change its numbers. With the
    `float_model` and data, such a file is converted first, and saved as `MODEL.trt.onnx`.

    Dynamic inputs get the shapes that are asked for, as in `ids:1x128,mask:1x128`, or else the
    range that `data` has. To `time` the engine takes a GPU, and two more builds.
    """
    backend = None if backend is None else one_of(Backend, backend, "backend")
    graph = read(Path(model), lifted=False)
    found, conversion = violations(graph), None
    if found and float_model is None:
        raise _refusal(graph, found)
    if found and data is not None and not isinstance(data, str | os.PathLike):
        data = list(islice(iterate(data), samples))  # It is read for the shapes, and again to fit.
    if data is None and float_model is not None:
        data = data_beside(Path(float_model))
    asked = asked_shapes((min_shapes, opt_shapes, max_shapes), graph.inputs)
    profile, data_files = _profile(graph, asked, data, samples, Setup(**shared))
    files = graph.storage.files + data_files
    path = graph.path.with_suffix(".engine") if output is None else Path(output)
    check_output(path, files, ".engine")
    cache = None if timing_cache is None else Path(timing_cache)
    if cache:
        check_output(cache, [*files, path], ".cache")
    backend = _backend(backend, compute_capabilities)
    if time:
        require_gpu()
    if found and float_model is not None:
        conversion = convert(
            float_model, graph, data=data, samples=samples, progress=progress, **shared
        )
        graph, files = read(conversion.output), files + conversion.files

    progress.stage("Building the engine")
    engine = build_engine(
        graph.path,
        path,
        profile,
        backend,
        timing_cache=None if backend is Backend.RTX else cache,
        capabilities=compute_capabilities,
    )
    layers = tuple(_compiled(graph, engine, profile))
    return BuildResult(
        model=graph.path,
        engine=engine,
        profile=profile,
        quantized=graph.quantized,
        conversion=conversion,
        layers=layers,
        int8_share=sum(x.share for x in layers if x.precision == "int8") if layers else None,
        fused_attentions=engine.plan.fused_attentions if engine.plan else None,
        latencies_ms=_latencies(graph, engine, profile, progress) if time else {},
        notices=tuple(_notices(graph, engine, profile, asked, cache)),
        files=files,
        next_command=_run_command(engine, profile),
    )


def _backend(backend: Backend | None, capabilities: Sequence[str]) -> Backend:
    if capabilities and backend is Backend.TENSORRT:
        raise InputError(
            "TensorRT builds for the GPU that it runs on. Leave out --compute-capabilities, "
            "or use --backend rtx."
        )
    return choose_backend(Backend.RTX if capabilities else backend)


def _profile(
    graph: Graph, asked: Asked, data: Data | None, samples: int | None, setup: Setup
) -> tuple[Profile, tuple[Path, ...]]:
    """And the files that were read for it."""
    dynamic = [spec for spec in graph.inputs if spec.dynamic]
    needed = dynamic and len(asked) < len(OPTIONS)
    source = find_samples(graph, data, samples, setup) if needed else None
    if dynamic and not asked and source is None:
        words = ["qbisect", "build", path_argument(graph.path), "--data", "samples.npz"]
        raise InputError(
            f"An engine needs to know the shapes of {listing(dynamic)}. Give {listing(OPTIONS)}, "
            f"or samples of the smallest and the largest: {shlex.join(words)}"
        )
    return make_profile(dynamic, asked, source), source.files if source else ()


def _compiled(graph: Graph, engine: Engine, profile: Profile) -> Iterator[CompiledLayer]:
    if engine.plan is None:
        return
    work = layer_work(Flow(graph), {name: shapes.usual for name, shapes in profile.items()})
    reasons = {name: finding.cause for finding in findings(graph) for name in finding.nodes}
    for node, cost in work.items():
        precision = engine.plan.precision(node)
        reason = None if precision == "int8" else reasons.get(node.name)
        yield CompiledLayer(node.name, node.op, precision, cost.macs, share(work, [node]), reason)


def _latencies(
    graph: Graph, engine: Engine, profile: Profile, progress: Progress
) -> dict[str, float]:
    """The input is all ones, which are valid as ids and as masks too."""
    progress.stage("Timing it against FP16 and FP32")
    shapes = {name: shapes.usual for name, shapes in profile.items()}
    feed = {
        spec.name: np.ones(shapes.get(spec.name) or [n or 1 for n in spec.shape or ()], spec.dtype)
        for spec in graph.inputs
    }
    with tempfile.TemporaryDirectory() as folder:
        twins = {name: Path(folder, f"{name}.onnx") for name in ("fp16", "fp32")}
        write(graph, UNCHANGED.switching_off(graph.quantizers.values()), twins["fp32"])
        to_half(twins["fp32"], twins["fp16"])
        engines, times = {"engine": engine}, {}
        for name, twin in twins.items():
            engines[name] = build_engine(
                twin,
                twin.with_suffix(".engine"),
                profile,
                engine.backend,
                capabilities=engine.compute_capabilities,
            )
        for name, built in engines.items():
            with open_engine(built.path, graph.outputs) as session:
                times[name] = latency(session, feed)
    return times


def _notices(
    graph: Graph, engine: Engine, profile: Profile, asked: Asked, cache: Path | None
) -> Iterator[str]:
    if not graph.quantized:
        yield f"{graph.path} is not quantized, so nor is the engine."
    elif engine.plan is None:
        yield "The build log does not list the compiled layers. --check says what to expect."
    if profile and not asked and all(shapes.least == shapes.most for shapes in profile.values()):
        yield "The samples all have one shape. For others, give --min-shapes and --max-shapes."
    if cache and engine.backend is Backend.RTX:
        yield f"TensorRT-RTX times nothing as it builds, so {cache} was neither read nor written."


def _run_command(engine: Engine, profile: Profile) -> str:
    runner = "tensorrt_rtx" if engine.backend is Backend.RTX else "trtexec"
    shapes = ",".join(f"{name}:{spelled(shapes.usual)}" for name, shapes in profile.items())
    options = [f"--shapes={shapes}"] if shapes else []
    return shlex.join([runner, f"--loadEngine={engine.path}", *options])


def _refusal(graph: Graph, found: Mapping[Rule, Sequence[Node]]) -> InputError:
    lines = [f"TensorRT would refuse {graph.path}, or change its numbers."]
    for rule, nodes in found.items():
        lines += ["", f"{rule.value}:", *wrapped([node.name for node in nodes])]
    lines += ["", *(f"{len(nodes):6} nodes: {rule.value}." for rule, nodes in found.items())]
    return InputError("\n".join([*lines, f"To convert it and build: {_cure(graph)}"]))


def wrapped(names: Sequence[str]) -> list[str]:
    """Indented lines, in which no name is broken."""
    lines = textwrap.wrap(", ".join(names), 78, break_long_words=False, break_on_hyphens=False)
    return [f"  {line}" for line in lines]


def _cure(graph: Graph) -> str:
    guess = float_beside(graph.path)
    source = guess if guess != graph.path and guess.exists() else "float.onnx"
    data = [] if find_data(graph) else ["--data", "samples.npz"]
    words = ["qbisect", "build", path_argument(graph.path), "--float", path_argument(source)]
    return shlex.join([*words, *data])
