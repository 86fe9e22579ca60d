"""What a repair gained, and what the saved file is."""

import math
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quant_bisect.commands.bench import Score
from quant_bisect.commands.fix import FixResult
from quant_bisect.commands.plan import Gain, Spared
from quant_bisect.commands.replay import ReplayResult
from quant_bisect.errors import listing
from quant_bisect.report import terminal
from quant_bisect.report.terminal import count, plain

_TITLES = {
    "plain": "Max ranges, one scale a weight",
    "per-channel": "per-channel weights",
    "smoothing": "shifted and smoothed channels",
    "ranges": "fitted ranges",
    "bias-correction": "bias correction",
    "rounding": "compensated rounding",
    "float": "the costliest left float",
    "16-bit": "the costliest at 16 bits",
    "cma-es": "CMA-ES",
}
GAIN_COLUMNS = ("step", "taken", "error", "gain")
SPARED_COLUMNS = ("block", "now", "damage")
_SPARED_SHOWN = 6


def show_fix(console: Console, result: FixResult) -> None:
    samples = terminal.scored_on(result.held_out, result.in_sample)
    simulated = ", simulated" * result.simulated
    title = f"{result.subject.model.name} for {result.target}, {samples}{simulated}"
    console.print(plain(title, "bold"))
    console.print()
    rows = scores(result)
    console.print(terminal.score_table(console, "", [(*row, Text()) for row in rows]))
    terminal.show_task(console, rows)
    for table in (_gains(result), _spared(result)):
        if table.row_count:
            console.print()
            console.print(table)
    console.print()
    for name, text in facts(result):
        console.print(Text.assemble((name.ljust(9), "bold"), text))
    console.print()
    console.print(outcome(result))
    for notice in result.notices:
        terminal.show_notice(console, notice)


def show_replay(console: Console, result: ReplayResult) -> None:
    console.print(plain(f"Made {count(result.edits, 'edit')} from {result.recipe}."))
    if result.identical:
        console.print(plain(f"Saved {result.output}, the same byte for byte."), soft_wrap=True)
    else:
        console.print(plain(f"Saved {result.output}"), soft_wrap=True)
        text = "It differs from the model that the recipe was saved with, so gate it again."
        terminal.show_notice(console, text)


def scores(result: FixResult) -> list[tuple[str, Score]]:
    return [*([("before", result.before)] if result.before else []), ("after", result.after)]


def gain_rows(result: FixResult) -> Iterator[tuple[str, str, str, str]]:
    """The step, where its error is taken, the error, and the change from the step before."""
    earlier: Gain | None = None
    for gain in result.gains:
        change = "" if gain.kept else "not kept"
        same_place = earlier is not None and earlier.local == gain.local
        if earlier and same_place and gain.kept and min(gain.error, earlier.error) > 0:
            change = f"{10 * math.log10(earlier.error / gain.error):+.1f} dB"
        place = "" if same_place else "in the layers" if gain.local else "at the output"
        yield _TITLES.get(gain.step, gain.step), place, f"{gain.error:.1e}", change
        earlier = gain


def spared_title(result: FixResult) -> str:
    return f"{count(len(result.spared), 'quantizer')} {'edited' if result.minimal else 'spared'}"


def spared_row(item: Spared) -> tuple[str, ...]:
    return item.tensor, item.block, item.remedy, f"{item.damage:.1e}"


def facts(result: FixResult) -> Iterator[tuple[str, str]]:
    integer, latency = result.integer, result.latency
    shares = f"{integer.weights:.1%} of the weights, {integer.macs:.1%} of the multiply-accumulates"
    yield "Integer", shares + ", by placement" * result.simulated
    if result.wide_quantizers:
        wide, total = result.wide_quantizers
        yield "16-bit", f"{wide:,} of {count(total, 'activation quantizer')} ({wide / total:.1%})"
    if latency:
        own, exact = _figure(latency.milliseconds), _figure(latency.float_milliseconds)
        yield "Latency", f"{own} ms against {exact} in FP32, {latency.speedup:.2f}x the speed"
    yield "Size", f"{_figure(result.size / 1e6)} MB against {_figure(result.float_size / 1e6)}"


def outcome(result: FixResult) -> Text:
    if result.met is None:
        return Text("The one sample both fitted and scored, so no goal is claimed.", "yellow")
    if result.met:
        few = f", on {count(result.held_out, 'sample')}, which is few" * (result.held_out < 4)
        return Text(f"It meets the goal, {result.goal}{few}.", "bold green")
    verdict = f"It misses the goal, {result.goal}: {listing(result.missed, 4)}. "
    return Text.assemble(plain(verdict, "bold red"), "This is the best model that was found.")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _gains(result: FixResult) -> Table:
    table = terminal.table(*GAIN_COLUMNS, left=2)
    for row in gain_rows(result):
        table.add_row(*row)
    return table


def _spared(result: FixResult) -> Table:
    table = terminal.table(spared_title(result), *SPARED_COLUMNS, left=3)
    table.columns[0].no_wrap, table.columns[0].overflow = False, "fold"
    for item in result.spared[:_SPARED_SHOWN]:
        table.add_row(*map(plain, spared_row(item)))
    return table
