"""Fit new scales for the same graph: MSE, then CMA-ES."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    parser.add_argument("--layers", default="all", help=f"{options.SELECTORS} (default: all)")
    options.add_file(parser, "--output", "default: MODEL.recal.onnx")
    options.add_file(parser, "--html", "also write an offline page")
    options.add_options(parser, *options.FITTING, "target", *options.CALIBRATING)


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.cli.settings import remember_repair
    from quant_bisect.commands.recalibrate import Interrupted, RecalibrateResult, recalibrate
    from quant_bisect.report.recalibrate import show_recalibration
    from quant_bisect.report.terminal import plain, show_next

    session = Session(args)
    given = session.arguments()

    def show(result: RecalibrateResult, saved: str) -> None:
        session.save(result, result.subject.files)
        if result.changes:
            remember_repair(result.output)
        show_recalibration(session.console, result)
        session.console.print(plain(saved.format(result.output)), soft_wrap=True)

    try:
        with session.progress() as progress:
            result = recalibrate(
                given.model,
                given.quantized,
                layers=args.layers,
                output=args.output,
                curves=bool(args.html),
                progress=progress,
                **given.options,
            )
    except Interrupted as interruption:
        show(interruption.result, "Saved the best so far as {}. Run the same command to resume.")
        raise
    written = result.output != result.subject.quantized
    show(
        result, "Saved {}" if written else "Nothing was saved, so the earlier repair is untouched."
    )
    show_next(session.console, result.next_command)
