"""Options that mean the same in every command, and in the settings file."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return whole_number


def _choice(*words: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of: {', '.join(words)}")
        return word

    return choice


def _size(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])I?B?", text.strip().upper())
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    return int(float(size[1]) * 1024 ** ("KMGT".index(size[2]) + 1))


def _source(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; give a file or a folder")
    return text


def _file_name(text: str) -> str:
    if not text or text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a file")
    return text


def _factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1.5")
    return float(text)


def _seconds(text: str) -> float:
    time = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(|s|m|min|h)", text.strip().lower())
    if not time or not float(time[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 90s, 5m or 1h")
    return float(time[1]) * {"m": 60, "h": 3600}.get(time[2][:1], 1)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(text: str) -> dict[str, str]:
    pairs = [[name.strip() for name in item.split("=")] for item in _names(text)]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as h=h_out,c=c_out")
    if len(found := {pair[0]: pair[1] for pair in pairs}) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} names an input twice")
    return found


@dataclass(frozen=True)
class Option:
    metavar: str
    parse: Callable[[str], Any]
    help: str


OPTIONS = {
    "data": Option(
        "SOURCE",
        _source,
        "an .npy or .npz file, a folder of them, a list of .raw files, or FILE.py[:FUNCTION]; "
        "with --processor, audio, images or text",
    ),
    "eval_data": Option(
        "SOURCE", _source, "samples that only report (default: a quarter of --data)"
    ),
    "samples": Option("N", _at_least(1), "read only the first N samples"),
    "outputs": Option("NAMES", _names, "the outputs to score (default: all that are float)"),
    "per": Option("token|channel", _choice("token", "channel"), "what a cosine is taken over"),
    "target": Option("ort|tensorrt|npu", _choice("ort", "tensorrt", "npu"), "default: ort"),
    "provider": Option(
        "NAME[:KEY=VALUE,...]", str, "the onnxruntime provider for the quantized model"
    ),
    "time_limit": Option("TIME", _seconds, "such as 90, 90s or 5m; buys more trials and CMA-ES"),
    "shapes": Option("NAME:1x64,...", str, "fix the shapes of dynamic inputs, as an NPU needs"),
    "calibrator": Option(
        "max|percentile|entropy|mse|esc",
        _choice("max", "percentile", "entropy", "mse", "esc"),
        "how ranges are chosen",
    ),
    "percentile": Option("P", _factor, "for that calibrator (default: 99.99)"),
    "task": Option(
        "auto|logits|features|embedding",
        _choice("auto", "logits", "features", "embedding"),
        "what the outputs are",
    ),
    "pool": Option("mean|cls", _choice("mean", "cls"), "how tokens become an embedding"),
    "objective": Option(
        "NAME",
        str,
        "cosine (the default), mse or kl; with labels, accuracy, map, wer, cer, eer or mindcf; "
        "or FILE.py:FUNCTION",
    ),
    "labels": Option("FILE", _file_name, "a CSV or TSV file (default: `labels` in the data)"),
    "eval_labels": Option("FILE", _file_name, "the same for --eval-data"),
    "vocabulary": Option("FILE", _file_name, "for wer and cer: a vocab.json, or a token a line"),
    "blank": Option("TOKEN", str, "CTC's blank or its index (default: any token in brackets)"),
    "word_delimiter": Option("TOKEN", str, "default: |, <space> or SentencePiece's mark"),
    "metric": Option("FILE.py:FUNCTION", str, "the same as --objective FILE.py:FUNCTION"),
    "baseline": Option("FILE", str, "fail on a regression from this baseline"),
    "regression": Option(
        "FACTOR", _factor, "the growth of the loss to be sure to see (default: 2)"
    ),
    "backend": Option("tensorrt|rtx", _choice("tensorrt", "rtx"), "default: what is installed"),
    "evaluations": Option("N", _at_least(0), "candidates for CMA-ES (default: 100; 0 skips it)"),
    "memory": Option("SIZE", _size, "the limit for cached activations (default: 1G)"),
    "seed": Option("N", _at_least(0), "for every random choice (default: 0)"),
    "processor": Option(
        "NAME",
        str,
        "turns audio, images or text into inputs: a Hugging Face name, or FILE.py:FUNCTION",
    ),
    "state": Option("INPUT=OUTPUT,...", _pairs, "feed these outputs back into the next sample"),
    "custom_ops": Option("LIBRARY,...", _names, "shared libraries of custom operators"),
    "threads": Option("N", _at_least(1), "default: all cores"),
    "jobs": Option("N", _at_least(1), "samples or candidates that run at once (default: up to 4)"),
    "scheduler": Option("ADDRESS", str, "run samples and candidates on this Dask cluster"),
}
"""By the name of the API's argument."""

SETUP = ("processor", "state", "custom_ops", "threads", "jobs", "scheduler")
"""The fields of `Setup`."""

RUNNING = ("data", "samples", "outputs", "seed", *SETUP)
JUDGING = (*RUNNING, "objective", "labels", "vocabulary", "blank", "word_delimiter", "memory")
FITTING = (*JUDGING, "eval_data", "eval_labels")
CALIBRATING = ("calibrator", "percentile", "evaluations")

SELECTORS = "L7, L7_attn, L6-L8, all, a glob on tensor names, or a list with commas"


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="the float model (default: that of the last trace)"
    )
    parser.add_argument(
        "quantized", nargs="?", help="its twin (default: MODEL.int8.onnx beside it)"
    )


def add_file(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    flags = ("-o", flag) if flag == "--output" else (flag,)
    parser.add_argument(*flags, metavar="FILE", type=_file_name, help=help)


def add_options(parser: argparse.ArgumentParser, *names: str, json: bool = True) -> None:
    for name in names:
        option = OPTIONS[name]
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, metavar=option.metavar, type=option.parse, help=option.help)
    if json:
        add_file(parser, "--json", "also write the result as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(options=names)
