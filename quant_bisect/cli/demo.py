"""See the whole story on a built-in model, offline."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="leave the model and its data here")
    options.add_options(parser, "threads", json=False)


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.commands.demo import demo
    from quant_bisect.report.demo import show_demo

    session = Session(args)
    with session.progress() as progress:
        result = demo(args.output, threads=args.threads, progress=progress)
    show_demo(session.console, result)
