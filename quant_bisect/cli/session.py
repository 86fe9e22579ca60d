"""What every command does around its API call: its arguments, progress, and the report files."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quant_bisect.cli.settings import Arguments
from quant_bisect.errors import InputError
from quant_bisect.files import check_output, write_json, write_text
from quant_bisect.progress import SILENT, Progress
from quant_bisect.report.progress import TerminalProgress
from quant_bisect.report.terminal import open_console, plain

if TYPE_CHECKING:
    from quant_bisect.report.document import Result

_REPORTS = {"json": ".json", "html": ".html", "markdown": ".md", "junit": ".xml"}


class Session:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.console = open_console(sys.stdout)
        self._reports = {name: Path(p) for name in _REPORTS if (p := getattr(args, name, None))}
        self._check_reports(())
        others = (getattr(args, name, None) for name in ("output", "save_baseline", "timing_cache"))
        paths = [Path(path).resolve() for path in (*self._reports.values(), *others) if path]
        if len(set(paths)) < len(paths):
            raise InputError("Two options name the same file. Give each its own.")

    def arguments(self) -> Arguments:
        arguments = Arguments(self._args)
        self._check_reports([Path(arguments.options.get("baseline", ""))])
        if arguments.origin:
            self.console.print(plain(arguments.describe()))
        return arguments

    @contextmanager
    def progress(self) -> Iterator[Progress]:
        if self._args.quiet:
            yield SILENT
        else:
            with TerminalProgress(open_console(sys.stderr)) as progress:
                yield progress

    def save(self, result: Result, inputs: Iterable[Path]) -> None:
        self._check_reports(list(inputs))
        for name, path in self._reports.items():
            _write(name, path, self._args.command, result)

    def _check_reports(self, inputs: Iterable[Path]) -> None:
        for name, path in self._reports.items():
            check_output(path, inputs, _REPORTS[name])


def _write(report: str, path: Path, command: str, result: Result) -> None:
    """A report knows every command's result, so it is imported only if it is asked for."""
    if report == "json":
        from quant_bisect.report.document import to_document

        write_json(path, to_document(command, result))
    elif report == "html":
        from quant_bisect.report.pages import Drawable, write_html

        assert isinstance(result, Drawable)
        write_html(result, path)
    else:
        from quant_bisect.commands.gate import GateResult
        from quant_bisect.report.gate import to_junit, to_markdown

        assert isinstance(result, GateResult)
        write_text(path, to_markdown(result) if report == "markdown" else to_junit(result))
