"""Quantize a model that has no twin, so that there is something to look at."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quant_bisect.calib.minmax import max_calibration
from quant_bisect.commands.subject import own_twins
from quant_bisect.data import Feed
from quant_bisect.data.sources import Samples
from quant_bisect.data.split import fingerprint, split
from quant_bisect.errors import InputError
from quant_bisect.files import digest, trim
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph
from quant_bisect.graph.preparing import with_opset
from quant_bisect.graph.reading import read
from quant_bisect.progress import Progress
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets import Target

CALIBRATION_SAMPLES = 16
MOST_BYTES = 2 * 2**30
_FILES_OF_TWO_TWINS = 4
_FIRST_QDQ_OPSET = 10


def make_twin(
    runtime: Runtime,
    reference: Graph,
    samples: Samples,
    workdir: Path,
    *,
    target: Target = Target.ORT,
    seed: int,
    progress: Progress,
) -> tuple[Graph, Samples, str]:
    """The saved twin, the samples that it has not seen, and a notice that says what was done.

    It is named by all that it is made from, so that another run in this folder cannot change it.
    """
    parts = split(samples, seed)
    seen = parts.fit[:CALIBRATION_SAMPLES]
    unseen: Sequence[Feed] = parts.report
    if parts.choose is not parts.fit:
        unseen = [*parts.report, *parts.choose, *parts.fit[CALIBRATION_SAMPLES:]]
    progress.stage("Quantizing", len(seen))
    graph = reference
    if graph.opset < _FIRST_QDQ_OPSET:
        runtime.open_file(graph.path)  # The converter takes only models that are sound.
        graph = with_opset(graph, _FIRST_QDQ_OPSET + 1)
    recipe = max_calibration(runtime, graph, seen, progress, symmetric=target is Target.TENSORRT)
    if not recipe.edits:
        raise InputError(
            f"{reference.path} has no twin beside it, and no float32 layer that qbisect can "
            "quantize. Give the quantized file as a second argument."
        )
    prints = [fingerprint(feed) for feed in seen]
    path = workdir / f"{own_twins(reference)}{digest(prints, target.value)[:8]}.int8.onnx"
    write(graph, recipe, path, fitted_on=prints)
    trim(workdir, "twin-*", MOST_BYTES, spare=_FILES_OF_TWO_TWINS)
    traced = (
        "The same sample is used again, so the figures are in-sample"
        if parts.in_sample
        else ("The figures are from the others")
    )
    notice = (
        f"{reference.path} has no quantized twin, so qbisect made one: int8 on every tensor, "
        f"Max calibration on {len(seen)} of the samples. {traced}."
    )
    return read(path), replace(samples, feeds=unseen, count=len(unseen)), notice
