"""Write the best INT8 model that can be made for a target, and verify it."""

import argparse

from quant_bisect.cli import options
from quant_bisect.errors import InputError

_GOALS = {
    "min_cosine": "the fastest model with this cosine",
    "max_drop": "the fastest model that loses at most these points of the task metric",
}
_SWITCHES = {
    "minimal": "keep the quantized file, and make the fewest edits that meet the goal",
    "portable": "7-bit weights, which are right on x86 CPUs without VNNI too",
    "fp16": "for TensorRT, make the float remainder half precision",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser)
    options.add_file(parser, "--output", "default: MODEL.fixed.onnx")
    for name, text in _GOALS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="X", type=float, help=text)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    options.add_file(parser, "--recipe", "replay a saved recipe, which needs no data")
    options.add_file(parser, "--html", "also write an offline page")
    options.add_options(parser, *options.FITTING, "target", "shapes", "time_limit")


def run(args: argparse.Namespace) -> bool:
    from quant_bisect.cli.session import Session
    from quant_bisect.cli.settings import remember_repair
    from quant_bisect.commands.fix import FixResult, fix
    from quant_bisect.commands.replay import ReplayResult, replay
    from quant_bisect.report.fix import show_fix, show_replay
    from quant_bisect.report.terminal import plain, show_next

    session = Session(args)
    given = session.arguments()
    model, twin = given.model, given.quantized
    flags = {name: getattr(args, name) for name in _GOALS | _SWITCHES}
    result: FixResult | ReplayResult
    if args.recipe:
        _refuse_with_recipe(args)
        kept = {k: v for k, v in given.options.items() if k in ("data", *options.SETUP)}
        result = replay(model, twin, recipe=args.recipe, output=args.output, **kept)
        show_replay(session.console, result)
    else:
        with session.progress() as progress:
            result = fix(
                model, twin, output=args.output, progress=progress, **flags, **given.options
            )
        show_fix(session.console, result)
        session.console.print(plain(f"Saved {result.output} and {result.recipe}"), soft_wrap=True)
    session.save(result, (*result.subject.files, result.recipe))
    remember_repair(result.output)
    show_next(session.console, result.next_command)
    return isinstance(result, FixResult) and result.met is False


def _refuse_with_recipe(args: argparse.Namespace) -> None:
    for name in (*_GOALS, *_SWITCHES, "target", "shapes", "time_limit", "html"):
        if getattr(args, name) is not None and getattr(args, name) is not False:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"--recipe repeats a saved repair as it was. Leave out {flag}.")
