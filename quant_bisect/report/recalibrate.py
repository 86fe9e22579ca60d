"""Before and after a recalibration."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quant_bisect.calib.esc import Step
from quant_bisect.commands.recalibrate import RecalibrateResult, Stage
from quant_bisect.errors import listing
from quant_bisect.graph.encoding import Bounds
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, plain, printable

TITLES = {
    Step.BEFORE: "before",
    Step.CONVERTED: "for TensorRT",
    Step.CALIBRATED: "recalibrated",
    Step.MSE: "after MSE",
    Step.CMA_ES: "after CMA-ES",
}
_CHANGES_SHOWN = 5
_BROKEN_LOSS = 0.05


def show_recalibration(console: Console, result: RecalibrateResult) -> None:
    samples = terminal.scored_on(result.held_out, result.in_sample)
    title = f"{result.subject.quantized.name}, layers {result.layers}, {samples}"
    console.print(plain(title, "bold"))
    console.print()
    console.print(_stages(console, result))
    terminal.show_task(console, [(TITLES[stage.step], stage) for stage in result.stages])
    console.print()
    if result.changes:
        console.print(_changes(result))
        console.print()
    if result.converted:
        console.print("Converted for TensorRT: symmetric int8, float biases, scales fitted again.")
    console.print(outcome(result))
    for notice in result.notices:
        terminal.show_notice(console, notice)


def _stages(console: Console, result: RecalibrateResult) -> Table:
    def remark(stage: Stage) -> Text:
        return (
            Text("saved", "bold")
            if stage is result.saved
            else Text("" if stage.kept else "not kept", "dim")
        )

    return terminal.score_table(
        console, "", [(TITLES[s.step], s, remark(s)) for s in result.stages]
    )


def _changes(result: RecalibrateResult) -> Table:
    shown = result.changes[:_CHANGES_SHOWN]
    table = terminal.table(
        f"{count(len(result.changes), 'range')} moved, most of all", "from", "to"
    )
    table.columns[0].no_wrap, table.columns[0].overflow = False, "fold"
    for change in shown:
        table.add_row(plain(change.tensor), _range(change.before), _range(change.after))
    return table


def _range(bounds: Bounds) -> str:
    return f"[{bounds.low:.3g}, {bounds.high:.3g}]"


def outcome(result: RecalibrateResult) -> Text:
    lines, task = [], result.saved.task
    if result.saved.step is Step.BEFORE:
        lines.append(
            Text("No gain on the validation samples, so the old scales are kept.", "yellow")
        )
    if result.in_sample:
        lines.append(
            Text("The one sample both fitted and scored, so these figures prove nothing.", "yellow")
        )
    elif result.healthy:
        few = f" on {count(result.held_out, 'sample')}, which is few" if result.held_out < 4 else ""
        lines.append(Text(f"The model is healthy{few}.", "bold green"))
    else:
        state = "degraded" if result.saved.loss < _BROKEN_LOSS else "broken"
        verdict = f"The model is still {state}: {printable(listing(result.shortfalls, 4))}. "
        advice = (
            "Clipping can raise the cosine alone, so check your task's metric before you ship it."
        )
        lines.append(Text.assemble((verdict, "bold red"), "" if task else advice))
    return Text("\n").join(lines)
