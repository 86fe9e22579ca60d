"""The findings, each with its values drawn against the quantizer's grid."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from quant_bisect.analysis.diagnosis.findings import Picture
from quant_bisect.analysis.diagnosis.investigation import HEALTHY_LOSS
from quant_bisect.commands.bench import Score
from quant_bisect.commands.diagnose import DiagnoseResult, Finding
from quant_bisect.errors import listing
from quant_bisect.metrics.spread import Histogram
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, glyph, plain

_INDENT = 3


def show_diagnosis(console: Console, result: DiagnoseResult, *, advice: bool = True) -> None:
    """`advice` adds the commands that cure, and the exclusion list."""
    subject = result.subject
    found = count(len(result.findings), "finding")
    title = f"{subject.quantized.name} against {subject.model.name}: {found}"
    console.print(plain(title, "bold"))
    for number, finding in enumerate(result.findings, 1):
        console.print()
        _show_finding(console, number, finding, result.after)
        if advice:
            console.print(plain(" " * _INDENT + finding.command, "cyan"), soft_wrap=True)
    if rows := [(title, score, Text()) for title, score in proof_rows(result).items()]:
        samples = terminal.scored_on(result.held_out, result.in_sample)
        console.print()
        console.print(terminal.score_table(console, samples, rows))
        terminal.show_task(console, list(proof_rows(result).items()))
    if advice and result.excluded_nodes:
        console.print("\nTo keep your own quantizer, leave these nodes out:")
        console.print(plain(exclusions(result), "dim"), soft_wrap=True)
    console.print()
    if result.before and not result.findings:
        task = result.before.task
        if result.before.loss < HEALTHY_LOSS and not (task and task.harmed):
            console.print(Text("The model is healthy on these samples.", "bold green"))
        else:
            console.print(
                Text("No cause was proven for this loss. More samples may show one.", "yellow")
            )
    for notice in result.notices:
        terminal.show_notice(console, notice)
    if result.output:
        console.print(plain(f"Saved {result.output}, with the guilty off."), soft_wrap=True)


def _show_finding(console: Console, number: int, finding: Finding, after: Score | None) -> None:
    def show(text: Text) -> None:
        for line in text.wrap(console, console.width - _INDENT):
            line.rstrip()
            console.print(Text.assemble(" " * _INDENT, line))

    where = (
        f"  {count(len(finding.tensors), 'tensor')} in {_span(finding.blocks)}"
        if finding.blocks
        else ""
    )
    if born := finding.evidence.get("born_in"):
        where = f"  {count(len(finding.tensors), 'tensor')}, born in {born}"
    console.print(Text.assemble((f"{number}. {finding.cause}", "bold red"), plain(where)))
    show(plain(finding.explanation))
    if finding.picture:
        for line in _drawing(console, finding.picture):
            console.print(Text.assemble(" " * _INDENT, line), no_wrap=True, crop=True)
    if finding.tensors:
        show(Text.assemble(("Tensors: ", "bold"), plain(listing(finding.tensors, 6))))
    if text := proof(finding, after):
        show(Text.assemble(("Proof: ", "bold"), plain(text)))
    show(Text.assemble(("Cure: ", "bold"), finding.cure))


def _span(blocks: Sequence[str]) -> str:
    return ", ".join(blocks) if len(blocks) <= 3 else f"{blocks[0]} to {blocks[-1]}"


def _change(before: Score, after: Score) -> str:
    text = f"cosine {before.cosine:.3f} to {after.cosine:.3f}"
    if before.task and after.task:
        return f"{text}, {after.task.name} {before.task.value:.1f} to {after.task.value:.1f}"
    if before.top1 is not None and after.top1 is not None:
        return f"{text}, top-1 {before.top1:.0%} to {after.top1:.0%}"
    return f"{text}, loss {before.loss:.3f} to {after.loss:.3f}"


def _drawing(console: Console, picture: Picture) -> Iterator[Text]:
    """All the values, then the ordinary ones enlarged, unless those fill the picture already."""
    whole, ordinary = picture.whole, picture.ordinary
    views = [("all", whole)]
    if 0 < ordinary.high - ordinary.low < (whole.high - whole.low) / 3:
        views.append(("zoomed", ordinary))
    for title, histogram in views:
        yield Text.assemble((f"{title:8}", "dim"), (_bars(console, histogram), "cyan"))
        yield Text.assemble(("grid    ", "dim"), (_grid(console, picture, histogram), "yellow"))
        low, high = f"{histogram.low:.3g}", f"{histogram.high:.3g}"
        yield Text(" " * 8 + low + high.rjust(len(histogram.shares) - len(low)), "dim")


def _bars(console: Console, histogram: Histogram) -> str:
    """A square root keeps rare values visible."""
    levels, top = glyph(console, " ▁▂▃▄▅▆▇█", " .:-=+*#@"), max(histogram.shares) or 1
    return "".join(levels[math.ceil(8 * math.sqrt(share / top))] for share in histogram.shares)


def _grid(console: Console, picture: Picture, histogram: Histogram) -> str:
    """A tick in each bin that holds a code, and nothing beyond the range."""
    width, marks = (histogram.high - histogram.low) / len(histogram.shares), []
    for place in range(len(histogram.shares)):
        start = histogram.low + place * width
        low, high = max(start, picture.low), min(start + width, picture.high)
        coded = math.floor(high / picture.step) >= math.ceil(low / picture.step)
        marks.append(
            " " if low > high else glyph(console, "┴", "|") if coded else glyph(console, "─", "-")
        )
    return "".join(marks)


def proof_rows(result: DiagnoseResult) -> dict[str, Score]:
    rows = {"as quantized": result.before} if result.before else {}
    if result.after and result.switched_off:
        rows[f"{result.switched_off} of {result.quantizers} off"] = result.after
    return rows


def proof(finding: Finding, after: Score | None) -> str:
    if finding.damage is None:
        return ""
    text = f"alone, it causes a loss of {finding.damage:.3f}."
    if finding.by_task:
        text = f"alone, it costs {100 * finding.damage:.1f} points of the task metric."
    if finding.uncured and after and finding.uncured != after:
        return f"{text} Curing it: {_change(finding.uncured, after)}."
    return text


def exclusions(result: DiagnoseResult) -> str:
    return (
        f"guilty = {list(result.excluded_nodes)!r}\n"
        "quantize_static(..., nodes_to_exclude=guilty)  # onnxruntime\n"
        "nncf.quantize(..., ignored_scope=nncf.IgnoredScope(names=guilty))"
    )
