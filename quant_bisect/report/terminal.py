"""What all terminal output shares. Names from models and files are always plain text."""

import math
from collections.abc import Sequence
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quant_bisect.commands.bench import Score
from quant_bisect.metrics.task import TaskScore

_EIGHTHS = " ▏▎▍▌▋▊▉"


def open_console(stream: IO[str]) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def printable(value: object) -> str:
    """Control characters are spelled out, so that a name cannot drive a terminal or break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def glyph(console: Console, fancy: str, simple: str) -> str:
    return simple if console.options.ascii_only else fancy


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def scored_on(held_out: int, in_sample: bool) -> str:
    return "in-sample" if in_sample else count(held_out, "held-out sample")


def table(*columns: str, left: int = 1) -> Table:
    """The first `left` columns hold names, and the rest numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for place, title in enumerate(columns):
        numeric = place >= left and title.strip()
        grid.add_column(title, justify="right" if numeric else "left", no_wrap=True)
    return grid


def health(cosine: float) -> str:
    return "green" if cosine >= 0.95 else "yellow" if cosine >= 0.8 else "red"


def cosine_cells(console: Console, cosine: float, width: int) -> tuple[Text, Text]:
    """The figure, and a bar from 0 to 1."""
    whole, part = divmod(round(max(cosine, 0) * width * 8), 8)
    bar = glyph(console, "█" * whole + _EIGHTHS[part].strip(), "#" * whole)
    return Text(f"{cosine:.4f}", health(cosine)), Text(bar.ljust(width), health(cosine))


def decibels(value: float) -> str:
    return f"{value:.1f} dB" if math.isfinite(value) else "exact" if value > 0 else "NaN"


def ratio(value: float) -> Text:
    text = f"{value:.2f}" if value < 100 else f"{value:.0e}"
    return Text(text, "" if abs(value - 1) <= 0.1 else "yellow")


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def score_table(console: Console, title: str, rows: Sequence[tuple[str, Score, Text]]) -> Table:
    """A row for each model: its name, its score and a remark."""
    logits = any(score.top1 is not None for _, score, _ in rows)
    grid = table(title, "cosine", "", "SQNR", "norm", "top-1" if logits else "", "")
    for name, score, remark in rows:
        cells = cosine_cells(console, score.cosine, min(20, max(4, console.width - 64)))
        figures = decibels(score.sqnr_db), ratio(score.norm_ratio), percent(score.top1)
        grid.add_row(name, *cells, *figures, remark)
    return grid


def points(value: float, interval: tuple[float, float]) -> str:
    low, high = (round(end, 1) + 0.0 for end in interval)
    return f"{round(value, 1) + 0.0:.1f} ({low:.1f} to {high:.1f})"


def task_rows(rows: Sequence[tuple[str, Score]]) -> list[tuple[str, ...]]:
    """If there were labels: a heading, the float model's task metric, and each of these."""
    tasks: list[tuple[str, TaskScore]] = [(name, s.task) for name, s in rows if s.task]
    if not tasks:
        return []
    first, gains = tasks[0][1], any(task.gain_interval for _, task in tasks)
    found = [("", printable(first.name), "lost (95% interval)", "regained" * gains)]
    found.append(("float", f"{first.float_model:.1f}", "", ""))
    for name, task in tasks:
        gain = points(task.gain or 0.0, task.gain_interval) if task.gain_interval else ""
        found.append((name, f"{task.value:.1f}", points(task.drop, task.drop_interval), gain))
    return list(found)


def show_task(console: Console, rows: Sequence[tuple[str, Score]]) -> None:
    if found := task_rows(rows):
        grid = table(*found[0])
        for row in found[1:]:
            grid.add_row(*row)
        console.print()
        console.print(grid)


def show_notice(console: Console, text: str) -> None:
    console.print(Text.assemble(("Note: ", "bold yellow"), plain(text)))


def show_next(console: Console, command: str, where: str = "") -> None:
    """Never wrapped, so that it can be pasted."""
    console.print(Text.assemble((f"Next{where}: ", "bold"), plain(command, "cyan")), soft_wrap=True)
