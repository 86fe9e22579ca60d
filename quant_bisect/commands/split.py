"""`qbisect split`: one cut, with an INT8 head for an NPU and a float tail."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Unpack

from quant_bisect.analysis.cuts import CutTrials, Outcome
from quant_bisect.analysis.gate.limits import Check, Limits
from quant_bisect.analysis.probing import measure_probes
from quant_bisect.commands import WORKDIR
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.subject import (
    Subject,
    blind_spots,
    find_samples,
    open_models,
)
from quant_bisect.commands.twin import make_twin
from quant_bisect.data import Feed
from quant_bisect.data.sources import Data
from quant_bisect.data.split import draw, fingerprint
from quant_bisect.errors import InputError, listing
from quant_bisect.files import StrPath, staged
from quant_bisect.graph.halves import HEAD, TAIL, Cut, possible_cuts
from quant_bisect.graph.pair import Pair, Probe, pair_up
from quant_bisect.graph.provenance import fitted_on
from quant_bisect.graph.reading import read
from quant_bisect.graph.work import layer_work, share
from quant_bisect.progress import SILENT, Progress


@dataclass(frozen=True)
class CutResult:
    label: str
    probe_cosine: float | None
    """At the cut, as `trace` gives it."""
    npu_share: float
    """The head's share of the weighted layers' multiply-accumulates."""
    cosine: float
    """This and the figures below are of the worst final output."""
    sqnr_db: float
    top1: float | None
    passed: bool
    failures: tuple[Check, ...]


@dataclass(frozen=True)
class SplitResult:
    subject: Subject
    cut: str
    found: bool
    """False if no cut meets the rule, in which case the most accurate one is saved."""
    threshold: float | None
    cuts: tuple[CutResult, ...]
    """In graph order. The chosen one was measured again from the saved files."""
    head: Path
    tail: Path
    carried: tuple[str, ...]
    """The head's outputs, which are all of the tail's inputs."""
    samples: int
    notices: tuple[str, ...]
    next_command: str

    @property
    def chosen(self) -> CutResult:
        return next(row for row in self.cuts if row.label == self.cut)


def split(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    output: StrPath | None = None,
    at: str | None = None,
    threshold: float | None = None,
    data: Data | None = None,
    samples: int | None = None,
    outputs: Sequence[str] = (),
    limits: Mapping[str, Any] | None = None,
    seed: int = 0,
    workdir: StrPath = WORKDIR,
    progress: Progress = SILENT,
    **shared: Unpack[Shared],
) -> SplitResult:
    """Save `head.onnx` and `tail.onnx` in the folder `output`.

    The head is the longest whose final outputs pass the gate; or it ends `at` a block; or before
    the first probe whose cosine is under `threshold`. Each sample costs about half a run of the
    float model for each cut. A bounded pool of samples is drawn by `seed`.
    """
    setup = Setup(**shared)
    _check_rule(at, threshold)
    rules = Limits.parse(limits or {})
    reference, twin = open_models(model, quantized, branches=False)
    source = find_samples(reference, data, samples, setup)
    if source is None:
        blank = Subject(reference.path, (twin or reference).path, None, flags=setup.flags)
        command = blank.command("split", "--data", "samples.npz")
        raise InputError(f"A cut is chosen on real samples. Run: {command}")
    folder = reference.path.with_suffix(".split") if output is None else Path(output)
    _check_folder(folder, Subject.of(reference, twin or reference, source, outputs, setup))
    notices = blind_spots(reference, twin)
    with setup.runtime() as runtime:
        if twin is None:
            made, source, notice = make_twin(
                runtime, read(reference.path), source, Path(workdir), seed=seed, progress=progress
            )
            twin = read(made.path, branches=False)
            notices.append(notice)
        pair = pair_up(reference, twin, outputs)
        cuts = _cuts(pair)
        asked = None if at is None else _named(cuts, at)
        feeds = _unseen(pair, source, seed, notices)
        trials = CutTrials(runtime, pair, cuts, feeds)
        progress.stage("Tracing", len(feeds) * len(pair.probes))
        measured, _ = measure_probes(runtime, pair, pair.probes, feeds, progress)
        cosines = {probe: similarity.cosine for probe, similarity in measured.items()}
        progress.stage(f"Measuring {len(cuts)} cuts", len(feeds) * len(cuts))
        outcomes = trials.every_cut(rules, progress)

        saved = None
        with staged(folder / HEAD) as draft:  # A new head must never meet an old tail.
            while True:  # The saved files can fail a check that the chains just passed.
                meeting = [asked] if asked else _meeting(outcomes, cosines, threshold)
                chosen = meeting[-1] if meeting else _most_accurate(outcomes)
                if chosen is saved:
                    break
                progress.stage("Checking the saved files", len(feeds))
                outcomes[chosen], carried = trials.save(chosen, draft.parent, rules, progress)
                saved = chosen

    subject = Subject.of(reference, twin, source, outputs, setup)
    return SplitResult(
        subject=subject,
        cut=chosen.probe.label,
        found=bool(meeting),
        threshold=threshold,
        cuts=tuple(_rows(pair, outcomes, cosines, feeds[0])),
        head=folder / HEAD,
        tail=folder / TAIL,
        carried=tuple(carried),
        samples=len(feeds),
        notices=tuple(notices),
        next_command=_next(subject, pair, outcomes[cuts[-1]]),
    )


def _check_rule(at: str | None, threshold: float | None) -> None:
    if at is not None and threshold is not None:
        raise InputError("--at and --threshold each choose the cut. Give one of them.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold:g}. Give a cosine from 0 to 1, such as 0.95.")


def _check_folder(folder: Path, subject: Subject) -> None:
    if folder.is_file() or folder.suffix.lower() == ".onnx":
        raise InputError(f"-o {folder} is not a folder. Name one, for {HEAD} and {TAIL}.")
    for path in (folder / HEAD, folder / TAIL):
        subject.check_output(path)


def _cuts(pair: Pair) -> list[Cut]:
    """The tail gives every output, whether or not it is scored."""
    varying = pair.reference.graph.variables
    outputs = {ours: theirs for ours, theirs in pair.every_output.items() if ours in varying}
    if not pair.finals:
        raise InputError(
            f"{pair.reference.graph.path} has no floating-point output to judge a cut by. "
            "Export it with its logits or features as an output."
        )
    return list(possible_cuts(pair, outputs))


def _named(cuts: Sequence[Cut], at: str) -> Cut:
    """A layer stands for its last block."""
    for cut in reversed(cuts):
        if at.strip().lower() in (cut.probe.label.lower(), cut.probe.block.layer.lower()):
            return cut
    labels = listing((cut.probe.label for cut in cuts), 200)
    raise InputError(f"--at {at!r} is not a place to cut. Choose from: {labels}.")


def _unseen(pair: Pair, source: Iterable[Feed], seed: int, notices: list[str]) -> list[Feed]:
    """As in the gate, samples that the twin was fitted on are left out, if any others remain."""
    seen, others = fitted_on(pair.twin.proto), 0
    fitted: dict[str, Feed] = {}

    def unseen() -> Iterator[Feed]:
        nonlocal others
        for feed in source:
            if (mark := fingerprint(pair.for_twin(feed))) in seen:
                fitted[mark] = feed
            else:
                others += 1
                yield feed
        if not others:
            yield from fitted.values()

    feeds = list(draw(unseen(), seed).values())
    if not others:
        notices.append("The twin was fitted on all these samples, so the figures are in-sample.")
    elif fitted:
        notices.append(f"The twin was fitted on {len(fitted)} more, which are left out.")
    if len(feeds) < others:
        notices.append(f"{len(feeds)} distinct samples were drawn from {others}.")
    return feeds


def _meeting(
    outcomes: Mapping[Cut, Outcome], cosines: Mapping[Probe, float], threshold: float | None
) -> list[Cut]:
    if threshold is None:
        return [cut for cut, outcome in outcomes.items() if not outcome.failures]
    sound = set(takewhile(lambda probe: cosines[probe] >= threshold, cosines))
    return [cut for cut in outcomes if cut.probe in sound]


def _most_accurate(outcomes: Mapping[Cut, Outcome]) -> Cut:
    return max(outcomes, key=lambda cut: outcomes[cut].worst.cosine)


def _rows(
    pair: Pair, outcomes: Mapping[Cut, Outcome], cosines: Mapping[Probe, float], feed: Feed
) -> Iterator[CutResult]:
    work = layer_work(pair.reference, {name: value.shape for name, value in feed.items()})
    for cut, outcome in outcomes.items():
        yield CutResult(
            label=cut.probe.label,
            probe_cosine=cosines.get(cut.probe),
            npu_share=share(work, cut.behind),
            cosine=outcome.worst.cosine,
            sqnr_db=outcome.worst.sqnr_db,
            top1=outcome.worst.top1,
            passed=not outcome.failures,
            failures=outcome.failures,
        )


def _next(subject: Subject, pair: Pair, whole: Outcome) -> str:
    """Curing what holds the cut back is what puts more on the NPU."""
    if not whole.failures:
        return subject.command("gate", "--save-baseline", "baseline.json")
    return subject.command("diagnose" if pair.twin.quantizers else "trace")
