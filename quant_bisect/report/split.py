"""The table of cuts."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quant_bisect.commands.split import SplitResult
from quant_bisect.errors import listing
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, glyph, percent, plain


def show_split(console: Console, result: SplitResult) -> None:
    subject, row = result.subject, result.chosen
    samples = count(result.samples, "sample")
    title = f"{subject.quantized.name} up to each cut, then {subject.model.name}, {samples}"
    console.print(plain(title, "bold"))
    console.print()
    console.print(_table(console, result))
    console.print()
    if not result.found:
        rule = "passes the gate"
        if result.threshold is not None:
            rule = f"comes before the cosine falls under {result.threshold:g}"
        console.print(plain(f"No cut {rule}, so the most accurate was taken.", "bold red"))
    console.print(
        plain(
            f"Cut at {row.label}: {percent(row.npu_share)} of the weighted work is in the head, "
            f"and the final cosine is {row.cosine:.4f}.",
            "bold green" if row.passed else "bold yellow",
        )
    )
    if row.failures:
        failures = listing(dict.fromkeys(check.name for check in row.failures))
        console.print(plain(f"It fails the gate on: {failures}."))
    console.print(plain(f"Saved {result.head} and {result.tail}."))
    console.print(plain(f"Feed the head's outputs to the tail: {listing(result.carried, 6)}."))
    for notice in result.notices:
        terminal.show_notice(console, notice)


def _table(console: Console, result: SplitResult) -> Table:
    logits = any(row.top1 is not None for row in result.cuts)
    titles = ["at cut", "on NPU", "final cosine", "SQNR", "top-1" * logits, "gate"]
    table = terminal.table("cut after", *titles, "")
    for row in result.cuts:
        chosen = row.label == result.cut
        table.add_row(
            plain(row.label),
            "" if row.probe_cosine is None else f"{row.probe_cosine:.4f}",
            percent(row.npu_share),
            Text(f"{row.cosine:.4f}", terminal.health(row.cosine)),
            terminal.decibels(row.sqnr_db),
            percent(row.top1),
            Text("ok", "green") if row.passed else Text("FAIL", "red"),
            f"{glyph(console, '◀', '<')} cut" if chosen else "",
            style="bold" if chosen else "",
        )
    return table
