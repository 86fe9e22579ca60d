"""Make a file that TensorRT would refuse or change into one that it takes as it is."""

from dataclasses import dataclass, field
from pathlib import Path

from quant_bisect.commands.bench import Score
from quant_bisect.commands.fix import fix
from quant_bisect.commands.recalibrate import recalibrate
from quant_bisect.data.sources import Data
from quant_bisect.files import StrPath
from quant_bisect.graph.model import Graph
from quant_bisect.progress import Progress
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


def convert(
    float_model: StrPath, graph: Graph, data: Data | None, samples: int | None, progress: Progress
) -> Conversion:
    """Q/DQ pairs keep their places, and get new scales. Integer operators cannot be kept, so such
    a file is made afresh from the float model."""
    path, target = graph.path.with_suffix(".trt.onnx"), Target.TENSORRT
    if graph.integer_operators:
        made = fix(
            float_model,
            graph.path,
            data=data,
            samples=samples,
            output=path,
            target=target,
            progress=progress,
        )
        scores, wanting, subject = (made.before, made.after), made.missed, made.subject
        counts = made.held_out, made.in_sample
    else:
        kept = recalibrate(
            float_model,
            graph.path,
            data=data,
            samples=samples,
            output=path,
            target=target,
            evaluations=0,
            progress=progress,
        )
        scores, wanting, subject = (kept.stages[0], kept.saved), kept.shortfalls, kept.subject
        counts = kept.held_out, kept.in_sample
    cure = subject.command("fix", "--target", target.value)
    return Conversion(path, *scores, *counts, wanting, subject.files, cure)
