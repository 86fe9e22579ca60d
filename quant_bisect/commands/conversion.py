"""Make a file that TensorRT would refuse or change into one that it takes as it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quant_bisect.commands.bench import Score
from quant_bisect.commands.fix import FixResult, fix
from quant_bisect.commands.recalibrate import RecalibrateResult, recalibrate
from quant_bisect.files import StrPath
from quant_bisect.graph.model import Graph
from quant_bisect.targets import Target


@dataclass(frozen=True)
class Conversion:
    output: Path
    before: Score | None
    after: Score
    held_out: int
    in_sample: bool
    shortfalls: tuple[str, ...]
    """The figures that keep the converted model from being healthy."""
    files: tuple[Path, ...] = field(repr=False)
    cure: str
    """The command that makes a better one."""


def convert(float_model: StrPath, graph: Graph, **options: Any) -> Conversion:
    """Q/DQ pairs keep their places, and get new scales. Integer operators cannot be kept, so such
    a file is made afresh from the float model."""
    path, target = graph.path.with_suffix(".trt.onnx"), Target.TENSORRT
    result: FixResult | RecalibrateResult
    if graph.integer_operators:
        result = fix(float_model, graph.path, output=path, target=target, **options)
        scores, wanting = (result.before, result.after), result.missed
    else:
        result = recalibrate(
            float_model, graph.path, output=path, target=target, evaluations=0, **options
        )
        scores, wanting = (result.stages[0], result.saved), result.shortfalls
    subject = result.subject
    cure = subject.command("fix", "--target", target.value)
    return Conversion(
        path, *scores, result.held_out, result.in_sample, wanting, subject.files, cure
    )
