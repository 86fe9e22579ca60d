"""`qbisect demo`: the whole story on a small transformer with planted faults."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from quant_bisect.calib.minmax import max_calibration
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.build import BuildResult, build
from quant_bisect.commands.diagnose import DiagnoseResult, diagnose
from quant_bisect.commands.fix import FixResult, fix
from quant_bisect.commands.gate import GateResult, gate
from quant_bisect.commands.recalibrate import RecalibrateResult, recalibrate
from quant_bisect.commands.trace import TraceResult, trace
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath, atomic, check_output
from quant_bisect.graph.builder import Builder
from quant_bisect.graph.lowering import write
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import AddQuantizer
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets import Target, tensorrt_engine

LAYERS, WIDTH, TOKENS, FEATURES, SAMPLES = 10, 32, 48, 16, 48
FAULTY_LAYER = "L7"
TOO_WIDE, TOO_NARROW = 120.0, 0.12
_MARK = "qbisect demo"


@dataclass(frozen=True)
class DemoResult:
    folder: Path | None
    """Where the files were left, if anywhere."""
    broken: TraceResult
    diagnosis: DiagnoseResult
    repair: RecalibrateResult
    fixed: FixResult
    gate: GateResult
    engine: BuildResult | None
    """None unless TensorRT-RTX, which needs no GPU, is installed."""


def demo(
    output: StrPath | None = None, *, threads: int | None = None, progress: Progress = SILENT
) -> DemoResult:
    """Trace, diagnose, recalibrate, fix, gate and build. The files stay in `output`."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qbisect-demo-")))
        folder = scratch if output is None else Path(output)
        progress.stage("Building the demo model")
        model = plant(folder)
        broken = trace(model, threads=threads, progress=progress)
        diagnosis = diagnose(model, threads=threads, progress=progress)
        repair = recalibrate(
            model,
            layers=FAULTY_LAYER,
            output=scratch / "model.recal.onnx",
            threads=threads,
            workdir=scratch / WORKDIR,
            progress=progress,
        )
        best = scratch / "model.fixed.onnx"
        fixed = fix(model, output=best, target=Target.TENSORRT, threads=threads, progress=progress)
        checked = gate(model, best, threads=threads, progress=progress)
        rtx, engine = tensorrt_engine.Backend.RTX, None
        if rtx in tensorrt_engine.installed_backends():
            engine = build(best, backend=rtx, progress=progress)
    return DemoResult(
        None if output is None else folder, broken, diagnosis, repair, fixed, checked, engine
    )


def plant(folder: Path) -> Path:
    """Write `model.onnx`, its data, and a twin with two bad ranges in one layer.

    The stream enters it through a range far too wide, as after one wild calibration sample, and the
    MLP's input has one that clips.
    """
    model, twin, data = (folder / f"model{end}" for end in (".onnx", ".int8.onnx", ".data.npz"))
    _check_free(model, twin, data)
    proto, factors = _transformer()
    features = np.random.default_rng(1).standard_normal(
        (SAMPLES + 16, 1, TOKENS, FEATURES), np.float32
    )
    with atomic(model) as stream:
        stream.write(proto.SerializeToString())
    with atomic(data) as stream:
        np.savez(stream, features=features[:SAMPLES, 0])
    graph = read(model)
    with Runtime() as runtime:
        feeds = ({"features": sample} for sample in features[SAMPLES:])
        recipe = max_calibration(runtime, graph, feeds, SILENT, symmetric=True)

    def faults() -> Iterator[AddQuantizer]:
        for edit in recipe.edits:
            if isinstance(edit, AddQuantizer) and edit.name in factors:
                scale = edit.encoding.scale * factors[edit.name]
                yield AddQuantizer(edit.name, edit.encoding.with_scale(scale))

    write(graph, recipe.then(faults()), twin)
    return model


def _transformer() -> tuple[onnx.ModelProto, dict[str, float]]:
    """A pre-norm encoder, and by how much to spoil the range of two of its tensors."""
    net, factors = Builder(seed=0), {}
    x = net.linear(net.input("features", [1, TOKENS, FEATURES]), FEATURES, WIDTH)
    x = net.op("Add", x, net.random(TOKENS, WIDTH, scale=0.3))
    for layer in range(LAYERS):
        entry = x
        x = net.op("Add", x, net.attention(net.norm(x, WIDTH), WIDTH))
        normed = net.norm(x, WIDTH)
        x = net.op("Add", x, net.mlp(normed, WIDTH))
        if f"L{layer}" == FAULTY_LAYER:
            factors = {entry.name: TOO_WIDE, normed.name: TOO_NARROW}
    proto = net.finish(hidden=net.norm(x, WIDTH))
    proto.producer_name = _MARK
    return proto, factors


def _check_free(model: Path, *others: Path) -> None:
    """Only an earlier demo's files may be replaced."""
    for path in (model, *others):
        check_output(path, (), path.suffix)
    existing = [path for path in (model, *others) if path.exists()]
    if existing and not (model.exists() and _MARK.encode() in _head(model)):
        raise InputError(f"{existing[0]} exists and is not the demo's. Give -o a new folder.")


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(64)
