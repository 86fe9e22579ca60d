"""Progress on stderr: a bar with an ETA in a terminal, and a line for each stage in a log."""

from __future__ import annotations

from rich import progress as bars
from rich.console import Console

from quant_bisect.progress import Progress
from quant_bisect.report.terminal import plain, show_notice


class TerminalProgress(Progress):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("ETA"),
            bars.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    def __enter__(self) -> TerminalProgress:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def stage(self, title: str, total: int | None = None) -> None:
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        self._bars.add_task(title, total=total)
        if not self._console.is_terminal:
            self._console.print(plain(f"{title}..."))

    def advance(self, steps: int = 1) -> None:
        for task in self._bars.task_ids:
            self._bars.advance(task, steps)

    def notice(self, text: str) -> None:
        show_notice(self._console, text)
