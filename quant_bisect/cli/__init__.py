"""The `qbisect` command. Heavy libraries are imported only once a command runs."""

import argparse
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from enum import IntEnum

from quant_bisect.cli import build, demo, diagnose, fix, gate, quantize, recalibrate, split, trace
from quant_bisect.errors import InputError

_OBJECTS_PER_COLLECTION = 100_000
"""Modules and graphs are many small objects that stay, and need not be searched so often."""


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    BUG = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    args = _parser().parse_args(argv)
    try:
        failed = args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.BROKEN_PIPE
    except (InputError, OSError) as error:
        from quant_bisect.report.terminal import printable

        print(f"qbisect: error: {printable(error)}", file=sys.stderr)
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        print("qbisect: interrupted", file=sys.stderr)
        return Exit.INTERRUPTED
    except Exception:
        traceback.print_exc()
        print(
            "qbisect: this is a bug in qbisect, not in your files. Please report it.",
            file=sys.stderr,
        )
        return Exit.BUG
    return Exit.FAILED if failed else Exit.DONE


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"qbisect {version('qbisect')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qbisect",
        description="Find where a quantized ONNX model breaks, and repair it.",
        epilog="New here? Run: qbisect demo",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, trace, diagnose, recalibrate, fix, quantize, gate, build, split):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name)
    return parser
