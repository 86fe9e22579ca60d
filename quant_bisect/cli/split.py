"""Cut the model once: an INT8 head for an NPU, and a float tail."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="for head.onnx and tail.onnx (default: MODEL.split)"
    )
    parser.add_argument(
        "--at", metavar="BLOCK", help="cut after this (default: the last that passes the gate)"
    )
    parser.add_argument(
        "--threshold",
        metavar="COSINE",
        type=float,
        help="cut before the first block whose own cosine is under this",
    )
    options.add_options(parser, *options.RUNNING)


def run(args: argparse.Namespace) -> bool:
    from quant_bisect.cli.session import Session
    from quant_bisect.commands.split import split
    from quant_bisect.report.split import show_split
    from quant_bisect.report.terminal import show_next

    session = Session(args)
    given = session.arguments()
    with session.progress() as progress:
        result = split(
            given.model,
            given.quantized,
            output=args.output or None,
            at=args.at,
            threshold=args.threshold,
            limits=given.limits,
            progress=progress,
            **given.options,
        )
    session.save(result, result.subject.files)
    show_split(session.console, result)
    show_next(session.console, result.next_command)
    return not result.found
