"""Find the guilty quantizers and the cause, proven by switching them."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    options.add_file(parser, "--output", "save the model with the guilty switched off")
    options.add_file(parser, "--html", "also write an offline page")
    options.add_options(parser, *options.JUDGING, "target")


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.commands.diagnose import diagnose
    from quant_bisect.report.diagnose import show_diagnosis
    from quant_bisect.report.terminal import show_next

    session = Session(args)
    given = session.arguments()
    with session.progress() as progress:
        result = diagnose(
            given.model,
            given.quantized,
            output=args.output,
            curves=bool(args.html),
            progress=progress,
            **given.options,
        )
    given.remember()
    session.save(result, result.subject.files)
    show_diagnosis(session.console, result)
    show_next(session.console, result.next_command)
