"""What each command's HTML page holds."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from quant_bisect.analysis.verdict import Verdict
from quant_bisect.commands.bench import Score
from quant_bisect.commands.curves import Curve
from quant_bisect.commands.diagnose import DiagnoseResult
from quant_bisect.commands.fix import FixResult
from quant_bisect.commands.gate import GateResult
from quant_bisect.commands.recalibrate import RecalibrateResult
from quant_bisect.commands.trace import TraceResult
from quant_bisect.errors import listing
from quant_bisect.files import StrPath, check_output, write_text
from quant_bisect.report import charts, device, diagnose, fix, gate, recalibrate, trace
from quant_bisect.report.page import Page
from quant_bisect.report.terminal import count, decibels, percent, task_rows

Drawable = TraceResult | DiagnoseResult | RecalibrateResult | FixResult | GateResult
_RANGES_SHOWN = 12


def write_html(result: Drawable, path: StrPath) -> None:
    """Save a result as one offline page. Ask the command for `curves` to have them drawn."""
    check_output(Path(path), result.subject.files, ".html")
    judged = result.output if isinstance(result, FixResult) else result.subject.quantized
    page = Page(f"{judged.name} against {result.subject.model.name}")
    match result:
        case TraceResult():
            _trace(page, result)
        case DiagnoseResult():
            _diagnosis(page, result)
        case RecalibrateResult():
            _recalibration(page, result)
        case FixResult():
            _fix(page, result)
        case GateResult():
            _gate(page, result)
    page.heading("Next")
    for notice in () if isinstance(result, GateResult) else result.notices:
        page.text(notice, "aside")
    page.code(result.next_command)
    write_text(Path(path), page.render())


def _trace(page: Page, result: TraceResult) -> None:
    page.text(trace.verdict(result).plain, "good" if result.verdict is Verdict.HEALTHY else "bad")
    page.text(count(result.samples, "synthetic sample" if result.synthetic else "sample"), "aside")
    cliff = result.cliff.label if result.cliff else None
    _curves(page, {"trace": result.probes}, cliff)
    page.heading("Probes")
    rows = (
        (
            p.label,
            p.tensor,
            f"{p.cosine:.4f}",
            f"{p.worst[0].cosine:.2f}",
            decibels(p.sqnr_db),
            f"{p.norm_ratio:.2f}",
        )
        for p in result.probes
    )
    columns = ("probe", "tensor", "cosine", f"worst {result.per}", "SQNR", "norm")
    page.table(columns, ((row, "bad" if row[0] == cliff else "") for row in rows))
    if dumped := result.device:
        page.heading("The device")
        page.text(device.verdict(dumped), "bad" if dumped.first_fault else "good")
        page.table(device.COLUMNS, ((device.cells(t), "bad" * t.fault) for t in dumped.tensors))


def _diagnosis(page: Page, result: DiagnoseResult) -> None:
    causes = listing(finding.cause for finding in result.findings)
    page.text(f"Found: {causes}.", "bad" if result.findings else "good")
    _scores(page, result.held_out, diagnose.proof_rows(result).items())
    _curves(page, result.curves)
    for number, finding in enumerate(result.findings, 1):
        page.heading(f"{number}. {finding.cause}")
        page.text(finding.explanation)
        if finding.picture:
            page.figure(charts.values_and_grid(finding.picture))
            page.text(f"The values of {finding.picture.tensor}, with its grid in amber.", "aside")
        if finding.tensors:
            page.text(f"Tensors: {', '.join(finding.tensors)}")
        if proof := diagnose.proof(finding, result.after):
            page.text(f"Proof: {proof}")
        page.text(f"Cure: {finding.cure}")
        page.code(finding.command)
    if result.ranges:
        page.heading("How each activation fills its range")
        page.figure(
            charts.distributions(result.ranges, {t for f in result.findings for t in f.tensors})
        )
    if result.bisection:
        page.heading("The search")
        page.figure(charts.bisection(result.bisection))
    if result.excluded_nodes:
        page.heading("Nodes to leave out of your own quantizer")
        page.code(diagnose.exclusions(result))


def _recalibration(page: Page, result: RecalibrateResult) -> None:
    page.text(recalibrate.outcome(result).plain, "good" if result.healthy else "bad")
    titles = (recalibrate.TITLES[s.step] + ("" if s.kept else " (not kept)") for s in result.stages)
    _scores(page, result.held_out, zip(titles, result.stages, strict=True))
    _curves(page, result.curves)
    if result.changes:
        page.heading("The ranges that moved most")
        page.figure(charts.moved_ranges(result.changes[:_RANGES_SHOWN]))
    if result.generations:
        page.heading("The search")
        page.figure(charts.evolution(result.generations))
        page.text("Each generation is scored on other samples.", "aside")


def _fix(page: Page, result: FixResult) -> None:
    page.text(fix.outcome(result).plain, "good" if result.met else "bad")
    _scores(page, result.held_out, fix.scores(result))
    page.table((result.output.name, ""), ((fact, "") for fact in fix.facts(result)))
    if result.gains:
        page.heading("What each step gained")
        page.table(fix.GAIN_COLUMNS, ((row, "") for row in fix.gain_rows(result)))
    if result.spared:
        page.heading(fix.spared_title(result))
        page.table(
            ("tensor", *fix.SPARED_COLUMNS), ((fix.spared_row(x), "") for x in result.spared)
        )
    page.heading("The default gate")
    page.table(gate.COLUMNS, ((gate.cells(c), "" if c.passed else "bad") for c in result.checks))


def _gate(page: Page, result: GateResult) -> None:
    page.text(gate.headline(result), "good" if result.passed else "bad")
    for remark in gate.remarks(result):
        page.text(remark)
    page.table(gate.COLUMNS, ((gate.cells(c), "" if c.passed else "bad") for c in result.checks))
    _curves(page, result.curves, result.damage_starts, result.baseline_cosines)


def _scores(page: Page, samples: int, scores: Iterable[tuple[str, Score]]) -> None:
    scores = list(scores)
    rows = [
        (
            (title, f"{s.cosine:.4f}", decibels(s.sqnr_db), f"{s.norm_ratio:.2f}", percent(s.top1)),
            "",
        )
        for title, s in scores
    ]
    if rows:
        page.table(
            (count(samples, "sample"), "cosine", "SQNR", "norm", "top-1" * bool(rows[0][0][-1])),
            rows,
        )
    if tasks := task_rows(scores):
        page.table(tasks[0], ((row, "") for row in tasks[1:]))


def _curves(
    page: Page,
    curves: Mapping[str, Curve],
    marked: str | None = None,
    baseline: Mapping[str, float] | None = None,
) -> None:
    if not curves:
        return
    cosines = {
        name: {probe.label: probe.cosine for probe in curve} for name, curve in curves.items()
    }
    page.heading("The cosine along the model")
    page.figure(charts.cliff({**cosines, "baseline": baseline} if baseline else cosines, marked))
    if maps := charts.token_maps(next(iter(curves.values()))):
        page.heading("Token by token, on one sample")
        page.figure(maps)
        page.text("A bright streak on the right is an outlier token.", "aside")
