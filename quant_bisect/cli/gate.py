"""Check a quantized file before a merge: exit 0 or 1."""

import argparse

from quant_bisect.cli import options

_LIMITS = {"min-cosine": "0.98", "min-top1": "0.85", "max-drop": "3 points of the task metric"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    for name, default in _LIMITS.items():
        parser.add_argument(f"--{name}", metavar="X", type=float, help=f"default: {default}")
    options.add_file(
        parser, "--save-baseline", "store this result, for later runs to be compared with"
    )
    options.add_file(parser, "--markdown", "also write a summary for a pull request")
    options.add_file(parser, "--junit", "also write the checks as JUnit XML")
    options.add_file(parser, "--html", "also write an offline page")
    options.add_options(
        parser, *options.JUDGING, "task", "pool", "metric", "baseline", "regression", "provider"
    )


def run(args: argparse.Namespace) -> bool:
    from quant_bisect.cli.session import Session
    from quant_bisect.commands.gate import gate
    from quant_bisect.report.gate import show_gate
    from quant_bisect.report.terminal import show_next

    session = Session(args)
    given = session.arguments()
    given.options.pop("memory", None)  # The gate caches nothing.
    if (args.metric is None) != (args.objective is None):  # Either flag overrules both settings.
        given.options.pop("metric" if args.metric is None else "objective", None)
    typed = {name: getattr(args, name.replace("-", "_")) for name in _LIMITS}
    limits = given.limits | {name: value for name, value in typed.items() if value is not None}
    with session.progress() as progress:
        result = gate(
            given.model,
            given.quantized,
            limits=limits,
            save_baseline=args.save_baseline,
            curves=bool(args.html),
            progress=progress,
            **given.options,
        )
    session.save(result, result.subject.files)
    show_gate(session.console, result)
    show_next(session.console, result.next_command)
    return not result.passed
