"""What every command does around its API call: its arguments, progress, and the report files."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_bisect.cli.settings import Arguments
from quant_bisect.commands.gate import GateResult
from quant_bisect.errors import InputError
from quant_bisect.files import check_output, write_json, write_text
from quant_bisect.progress import SILENT, Progress
from quant_bisect.report.document import Result, to_document
from quant_bisect.report.gate import to_junit, to_markdown
from quant_bisect.report.progress import TerminalProgress
from quant_bisect.report.terminal import open_console, plain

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
            if name == "json":
                write_json(path, to_document(self._args.command, result))
            elif name == "html":
                from quant_bisect.report.pages import Drawable, write_html

                assert isinstance(result, Drawable)
                write_html(result, path)
            elif isinstance(result, GateResult):
                write_text(path, to_markdown(result) if name == "markdown" else to_junit(result))

    def _check_reports(self, inputs: Iterable[Path]) -> None:
        for name, path in self._reports.items():
            check_output(path, inputs, _REPORTS[name])
