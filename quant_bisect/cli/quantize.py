"""Write a plain QDQ model with a named calibrator."""

import argparse

from quant_bisect.cli import options

_ADDITIONS = {
    "smoothquant": "shift and scale the channels of the layers' inputs",
    "bias-correction": "undo the mean error of the weights",
    "rounding": "round the weights so that their errors cancel",
    "noisyquant": "add a fixed noise before a quantizer, and take it out after",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="the float model")
    options.add_file(parser, "--output", "default: MODEL.quant.onnx")
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8, help="default: 8")
    parser.add_argument("--weight-bits", type=int, choices=(8, 4), help="default: --bits")
    parser.add_argument("--activation-bits", type=int, choices=(16, 8, 4), help="default: --bits")
    parser.add_argument("--symmetric", action="store_true", help="signed activations about zero")
    grain = parser.add_mutually_exclusive_group()
    grain.add_argument("--per-channel", action="store_true", default=True, help="the default")
    grain.add_argument(
        "--per-tensor", dest="per_channel", action="store_false", help="one scale for each weight"
    )
    parser.add_argument(
        "--tensors", choices=("weighted", "all"), help="default: those of weighted operators"
    )
    for name, text in _ADDITIONS.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    parser.add_argument("--preset", choices=("paper",), help="ESC as arXiv 2603.08173 gives it")
    options.add_options(parser, *options.CALIBRATING, *options.FITTING)


def run(args: argparse.Namespace) -> None:
    from quant_bisect.cli.session import Session
    from quant_bisect.cli.settings import remember_repair
    from quant_bisect.commands.quantize import quantize
    from quant_bisect.report.quantize import show_quantization
    from quant_bisect.report.terminal import show_next

    session = Session(args)
    given = session.arguments()
    names = ["output", "bits", "weight_bits", "activation_bits", "symmetric", "per_channel"]
    names += ["tensors", "preset", *(name.replace("-", "_") for name in _ADDITIONS)]
    with session.progress() as progress:
        flags = {name: getattr(args, name) for name in names}
        result = quantize(given.model, progress=progress, **flags, **given.options)
    session.save(result, result.subject.files)
    remember_repair(result.output)
    show_quantization(session.console, result)
    show_next(session.console, result.next_command)
