"""`qbisect trace`: where does the quantized model break?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack

from quant_bisect.analysis.device import DeviceTensor, compare_dumps, dumpable
from quant_bisect.analysis.probing import measure_probes, zoomed_probes
from quant_bisect.analysis.verdict import Drop, Verdict, drops, first_large, judge, shortfalls
from quant_bisect.calib.overflow import OVERFLOW_SAMPLES, overflow_warning, overflowing_tensors
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.curves import ProbeResult
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import (
    Subject,
    blind_spots,
    find_samples,
    open_models,
)
from quant_bisect.commands.synthetic import blaming_noise, synthetic_samples
from quant_bisect.commands.twin import make_twin
from quant_bisect.data.dumps import Dumps, open_dumps
from quant_bisect.data.sources import Data, Samples
from quant_bisect.errors import InputError, listing, one_of
from quant_bisect.files import StrPath
from quant_bisect.graph.blocks import Block
from quant_bisect.graph.pair import Pair, Probe, pair_up
from quant_bisect.graph.selectors import select
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets import Target


@dataclass(frozen=True)
class DeviceResult:
    folder: Path
    samples: int
    tensors: tuple[DeviceTensor, ...]
    """In graph order."""
    first_fault: str | None


@dataclass(frozen=True)
class TraceResult:
    subject: Subject
    samples: int
    synthetic: bool
    per: str
    probes: tuple[ProbeResult, ...]
    """In graph order."""
    verdict: Verdict
    shortfalls: tuple[str, ...]
    """The figures that keep the outputs from being healthy."""
    cliff: Drop | None
    onset: Drop | None
    """When zoomed in, the first tensor at which the cosine falls sharply."""
    provider: str
    """On which the quantized model ran."""
    device: DeviceResult | None
    notices: tuple[str, ...]
    next_command: str


def trace(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    data: Data | None = None,
    samples: int | None = None,
    layers: str | None = None,
    per: Literal["token", "channel"] = "token",
    outputs: Sequence[str] = (),
    target: Target | str = Target.ORT,
    provider: str | None = None,
    dump: StrPath | None = None,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> TraceResult:
    """Compare the two models at the end of every block, or at every tensor in `layers`.

    Costs one run of each model for each sample. If the model has no twin, one is made for
    `target` and saved in `workdir`; nothing else is written. The twin runs on `provider`. The
    tensors that a device wrote into the folder `dump` are compared with both models.
    """
    setup = Setup(**shared)
    per_channel = one_of(["token", "channel"], per, "per") == "channel"
    target = one_of(Target, target, "target")
    reference, twin = open_models(model, quantized)
    source = find_samples(reference, data, samples, setup) or synthetic_samples(
        reference, samples, seed
    )
    notices = blind_spots(reference, twin)
    if source.synthetic:
        notices.append(
            "No data was given, so the input is seeded noise. Real samples can break a model "
            "elsewhere: give some with --data."
        )
    if dump is not None and (twin is None or source.synthetic):
        raise InputError(
            "--dump needs what the device ran. Give the quantized file as a second argument, "
            "and the device's samples with --data."
        )
    with setup.runtime(provider) as runtime, blaming_noise(reference, source):
        if twin is None:
            twin, source, notice = make_twin(
                runtime,
                reference,
                source,
                Path(workdir),
                target=target,
                seed=seed,
                progress=progress,
            )
            notices.append(notice)
        pair = pair_up(reference, twin, outputs)
        selection = select(pair, layers) if layers is not None else None
        probes = zoomed_probes(pair, selection) if selection else pair.probes
        device = None
        if dump is not None:
            dumps = open_dumps(Path(dump), dumpable(pair))
            device, source = _device(runtime, pair, dumps, source, progress)
            notices += _unused(dumps)
        first, source = source.peeked(OVERFLOW_SAMPLES * twin.has_half)
        if overflowing := overflowing_tensors(runtime, pair, first):
            notices.append(overflow_warning(overflowing))
        progress.stage("Tracing", source.count and source.count * len(pair.probes))
        measured, count = measure_probes(
            runtime, pair, probes, source, progress, per_channel=per_channel
        )

    ends = {probe: measured[probe] for probe in pair.probes if probe in measured}
    notices += _missing(pair, ends)
    if any(probe.counterpart.gain is not None for probe in measured):
        notices.append(
            "The twin rescales channels between layers. That is undone before comparing."
        )
    verdict, cliff = judge(pair.reference, ends)
    shown, onset = list(measured), None
    if selection:
        chosen = [p for p in measured if p.block in selection.blocks or p.twin in selection.tensors]
        falls = drops(pair.reference, measured)
        onset = first_large([falls[probe] for probe in chosen])
        shown = _in_context(list(measured), set(chosen))
    subject = Subject.of(reference, twin, source, outputs, setup)
    layer = next((p.block.layer for p in ends if cliff and p.label == cliff.label), None)
    command = _next(subject, pair, verdict, layer, target, synthetic=source.synthetic)
    if fault := device and next((tensor for tensor in device.tensors if tensor.fault), None):
        command = subject.command("trace", "--layers", fault.block)
    return TraceResult(
        subject=subject,
        samples=count,
        synthetic=source.synthetic,
        per=per,
        probes=tuple(ProbeResult.of(probe, measured[probe]) for probe in shown),
        verdict=verdict,
        shortfalls=tuple(shortfalls(s for probe, s in ends.items() if probe.block.final)),
        cliff=cliff,
        onset=onset,
        provider=runtime.provider.name,
        device=device,
        notices=tuple(notices),
        next_command=command,
    )


def _device(
    runtime: Runtime, pair: Pair, dumps: Dumps, source: Samples, progress: Progress
) -> tuple[DeviceResult, Samples]:
    """And the samples, whole again, though the first have been read."""
    feeds, source = source.peeked(needed := max(dumps.samples) + 1)
    if len(feeds) < needed:
        raise InputError(
            f"{dumps.folder} holds sample {needed - 1}, counting from 0, but the data has only "
            f"{len(feeds)}. Give all the samples that the device ran, in the same order."
        )
    progress.stage("Comparing the dumps", len(dumps.samples))
    tensors = compare_dumps(runtime, pair, dumps, feeds, progress)
    fault = next((tensor.tensor for tensor in tensors if tensor.fault), None)
    whole = replace(source, files=source.files + dumps.files)
    return DeviceResult(dumps.folder, len(dumps.samples), tensors, fault), whole


def _unused(dumps: Dumps) -> list[str]:
    if not dumps.unmatched:
        return []
    return [
        f"Not compared, as both models have no such float tensor: {listing(dumps.unmatched, 6)}."
    ]


def _missing(pair: Pair, measured: Mapping[Probe, Similarity]) -> list[str]:
    """A notice of the blocks that have no row. An output that cannot be compared is an error."""
    found = {probe.block for probe in measured}
    missing = [block for block in pair.blocks if block not in found]
    outputs = [block.tensor for block in missing if block.final]
    if not found or (outputs and len(outputs) == len(pair.outputs)):
        raise InputError(
            f"{pair.reference.graph.path} and {pair.twin.path} have no output to compare: "
            "they are empty, not floating-point, or differ in shape. Give the float model, then a "
            "file that was quantized from it, and data on which they have outputs."
        )
    probed = {probe.block for probe in pair.probes}
    idle = [block for block in missing if block in probed and _is_in_branch(pair, block)]
    causes = {
        "no sample takes their branch": idle,
        "the twin has no such float tensor": [block for block in missing if block not in idle],
    }
    return [
        f"Not compared, as {cause}: {listing(block.label for block in blocks)}."
        for cause, blocks in causes.items()
        if blocks
    ]


def _is_in_branch(pair: Pair, block: Block) -> bool:
    node = pair.reference.graph.producer.get(block.tensor)
    return bool(node and node.branch)


def _in_context(probes: Sequence[Probe], chosen: set[Probe]) -> list[Probe]:
    """The chosen probes, the one before each run of them, and the outputs."""
    following = [*probes[1:], None]
    return [
        probe
        for probe, after in zip(probes, following, strict=True)
        if probe in chosen or after in chosen or probe.block.final
    ]


def _next(
    subject: Subject,
    pair: Pair,
    verdict: Verdict,
    layer: str | None,
    target: Target,
    *,
    synthetic: bool,
) -> str:
    if synthetic:
        return subject.command("trace", "--data", "samples.npz")
    if verdict is Verdict.HEALTHY:
        return subject.towards_engine(pair.twin)
    if not pair.twin.quantizers:
        return subject.command("trace", "--layers", layer or pair.probes[0].block.layer)
    targeted = [] if target is Target.ORT else ["--target", target.value]
    return subject.command("diagnose", *targeted)
