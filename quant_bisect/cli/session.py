"""What every command does around its API call: progress, the result's JSON, the next command."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_bisect.cli.settings import Arguments
from quant_bisect.errors import InputError
from quant_bisect.files import check_output, write_json
from quant_bisect.progress import SILENT, Progress
from quant_bisect.report.document import Result, to_document
from quant_bisect.report.progress import TerminalProgress
from quant_bisect.report.terminal import open_console, plain


class Session:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.console = open_console(sys.stdout)
        self._json = Path(args.json) if getattr(args, "json", None) else None
        if self._json:
            check_output(self._json, (), ".json")
            if self._json.resolve() == Path(getattr(args, "output", None) or ".").resolve():
                raise InputError("--json and -o name the same file. Give each its own.")

    def arguments(self) -> Arguments:
        arguments = Arguments(self._args)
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
        if self._json:
            check_output(self._json, inputs, ".json")
            write_json(self._json, to_document(self._args.command, result))
