"""Build a TensorRT engine."""

import argparse

from quant_bisect.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="the quantized model (default: the last traced or repaired)"
    )
    options.add_file(parser, "--output", "default: MODEL.engine")
    parser.add_argument(
        "--check",
        action="store_true",
        help="build nothing; list what TensorRT would refuse, change or leave out of INT8",
    )
    options.add_file(parser, "--float", "the float model, to convert a file that TensorRT refuses")
    for end, word in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        parser.add_argument(
            f"--{end}-shapes",
            metavar="NAME:1x64,...",
            help=f"the {word} shapes of dynamic inputs (default: from the data)",
        )
    options.add_file(parser, "--timing-cache", "read and update this timing cache")
    parser.add_argument(
        "--compute-capabilities",
        metavar="8.6,8.9",
        type=lambda text: text.replace(",", " ").split(),
        default=(),
        help="the GPUs that a TensorRT-RTX engine is for",
    )
    parser.add_argument(
        "--time", action="store_true", help="on a GPU, time it against FP16 and FP32 engines"
    )
    options.add_options(parser, "data", "samples", "backend", *options.SETUP)


def run(args: argparse.Namespace) -> bool:
    from quant_bisect.cli.session import Session
    from quant_bisect.cli.settings import Arguments, last_repair
    from quant_bisect.commands.build import build, check_build
    from quant_bisect.commands.subject import open_pair
    from quant_bisect.report.build import show_build, show_check
    from quant_bisect.report.terminal import plain, show_next

    session = Session(args)
    given = Arguments(args)
    model = args.model or last_repair() or open_pair(given.model, given.quantized)[1].path
    if not args.model:
        session.console.print(plain(f"Using {model}, the last model traced or repaired here."))
    if args.check:
        check = check_build(model)
        session.save(check, check.files)
        show_check(session.console, check)
        show_next(session.console, check.next_command)
        return not check.passed
    with session.progress() as progress:
        result = build(
            model,
            output=args.output,
            float_model=args.float,
            min_shapes=args.min_shapes,
            opt_shapes=args.opt_shapes,
            max_shapes=args.max_shapes,
            timing_cache=args.timing_cache,
            compute_capabilities=args.compute_capabilities,
            time=args.time,
            progress=progress,
            **given.options,
        )
    session.save(result, result.files)
    show_build(session.console, result)
    show_next(session.console, result.next_command, ", on a GPU")
    return False
