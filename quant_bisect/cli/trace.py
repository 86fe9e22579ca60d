"""Show where the quantized model breaks."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    parser.add_argument("--layers", help=f"zoom in to every tensor in: {options.SELECTORS}")
    parser.add_argument("--dump", metavar="DIR", help="compare the tensors that a device dumped")
    options.add_file(parser, "--html", "also write an offline page")
    options.add_options(parser, *options.RUNNING, "per", "target", "memory", "provider")


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.commands.trace import trace
    from quant_bisect.report.terminal import show_next
    from quant_bisect.report.trace import show_trace

    session = Session(args)
    given = session.arguments()
    given.options.pop("memory", None)  # A trace caches nothing, so it meets any limit.
    with session.progress() as progress:
        result = trace(
            given.model,
            given.quantized,
            layers=args.layers,
            dump=args.dump,
            progress=progress,
            **given.options,
        )
    given.remember()
    session.save(result, result.subject.files)
    show_trace(session.console, result)
    show_next(session.console, result.next_command)
