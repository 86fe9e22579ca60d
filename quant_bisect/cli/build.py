"""Build a TensorRT engine."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="the quantized model (default: the last traced or repaired)"
    )
    options.add_file(parser, "--output", "default: MODEL.engine")
    options.add_options(parser, "data", "samples", "backend")


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.cli.settings import Arguments, last_repair
    from quant_bisect.commands.build import build
    from quant_bisect.commands.subject import open_pair
    from quant_bisect.report.build import show_build
    from quant_bisect.report.terminal import plain, show_next

    session = Session(args)
    given = Arguments(args)
    model = args.model or last_repair() or open_pair(given.model, given.quantized)[1].path
    if not args.model:
        session.console.print(plain(f"Using {model}, the last model traced or repaired here."))
    with session.progress() as progress:
        result = build(model, output=args.output, progress=progress, **given.options)
    session.save(result, result.files)
    show_build(session.console, result)
    show_next(session.console, result.next_command, ", on a GPU")
