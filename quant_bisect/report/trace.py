"""The cliff table."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quant_bisect.analysis.verdict import Drop, Verdict
from quant_bisect.commands.curves import ProbeResult
from quant_bisect.commands.trace import TraceResult
from quant_bisect.errors import listing
from quant_bisect.report import terminal
from quant_bisect.report.device import show_device
from quant_bisect.report.terminal import glyph, plain
from quant_bisect.runtime.providers import CPU

_BASIC_COLUMNS = 22
"""The width of the cosine and the mark, with their gaps."""


def show_trace(console: Console, result: TraceResult) -> None:
    subject = result.subject
    samples = terminal.count(result.samples, "synthetic sample" if result.synthetic else "sample")
    where = "" if result.provider == CPU.name else f" on {result.provider}"
    console.print(
        plain(f"{subject.quantized.name}{where} against {subject.model.name}, {samples}", "bold")
    )
    console.print()
    console.print(_table(console, result))
    console.print()
    console.print(verdict(result))
    if result.onset:
        console.print(
            plain(f"First large drop inside: {result.onset.label}, {_fall(result.onset)}.")
        )
    for probe in result.probes:
        if probe.top1 is not None:
            console.print(
                plain(f"Top-1 agreement at {probe.label}: {terminal.percent(probe.top1)}.")
            )
    if result.device:
        show_device(console, result.device)
    for notice in result.notices:
        terminal.show_notice(console, notice)


def _table(console: Console, result: TraceResult) -> Table:
    """A narrow terminal loses the worst token, then SQNR and norm."""
    places = [_place(probe) for probe in result.probes]
    details = 4 if console.width >= 72 else 2 if console.width >= 56 else 0
    room = console.width - _BASIC_COLUMNS - {0: 0, 2: 16, 4: 25 + max(map(len, places))}[details]
    labels = [_label(console, probe, max(12, room - 6)) for probe in result.probes]
    bar = min(30, max(4, room - max(label.cell_len for label in labels)))
    titles = ["worst", "at", "SQNR", "norm"][4 - details :]
    table = terminal.table("probe", "cosine", f"per {result.per}" if bar >= 11 else "", *titles, "")
    for column in table.columns:
        column.justify = (
            "left" if column is table.columns[2] or column.header == "at" else column.justify
        )
    for probe, label, place in zip(result.probes, labels, places, strict=True):
        cliff = result.cliff is not None and probe.label == result.cliff.label
        onset = result.onset is not None and probe.label == result.onset.label
        word = "cliff" if cliff else "drop" if onset else ""
        cells = (
            Text(f"{probe.worst[0].cosine:.2f}"),
            Text(place, "dim"),
            Text(terminal.decibels(probe.sqnr_db)),
            terminal.ratio(probe.norm_ratio),
        )
        table.add_row(
            label,
            *terminal.cosine_cells(console, probe.cosine, bar),
            *cells[4 - details :],
            Text(word and f"{glyph(console, '◀', '<')} {word}", "bold red"),
            style="bold" if word else "",
        )
    return table


def _label(console: Console, probe: ProbeResult, width: int) -> Text:
    """A long name loses its start, which exporters repeat."""
    prefix, name = (f" {probe.op[:9]} ", probe.tensor) if probe.inner else ("", probe.label)
    name = terminal.printable(name).replace("\n", " ")
    keep = max(4, width - len(prefix))
    if len(name) > keep:
        name = glyph(console, "…", "~") + name[1 - keep :]
    return Text.assemble(plain(prefix, "dim"), name)


def _place(probe: ProbeResult) -> str:
    """`sample:position`, without the batch axis where that is 0."""
    worst = probe.worst[0]
    position = (
        worst.position[1:] if len(worst.position) > 1 and not worst.position[0] else worst.position
    )
    return f"{worst.sample}:{','.join(map(str, position))}"


def verdict(result: TraceResult) -> Text:
    final = min(
        [p for p in result.probes if p.layer == "FINAL" and not p.inner] or result.probes[-1:],
        key=lambda p: p.cosine,
    )
    ending = f"{final.label} is {final.cosine:.4f}"
    if result.cliff:
        headline = plain(f"cliff at {result.cliff.label}", "bold red")
        detail = f"The cosine falls {_fall(result.cliff)}, and {ending}."
    elif result.verdict is Verdict.GRADUAL:
        headline = Text(result.verdict.value, "bold yellow")
        detail = (
            f"No one block stands out. At the output: {listing(result.shortfalls or [ending], 4)}."
        )
    else:
        headline, detail = Text(result.verdict.value, "bold green"), f"{ending}."
    return Text.assemble(("Verdict: ", "bold"), headline, ". ", plain(detail))


def _fall(drop: Drop) -> str:
    return f"from {drop.before:.3f} to {drop.after:.3f}"
