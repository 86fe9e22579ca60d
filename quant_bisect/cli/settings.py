"""Fill in what the command line leaves out: from the last trace, then from the settings file."""

import argparse
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant_bisect.cli.options import OPTIONS
from quant_bisect.commands import WORKDIR
from quant_bisect.data.sources import shares_processor
from quant_bisect.errors import InputError, listing, suggestion
from quant_bisect.files import write_json

LAST_TRACE = WORKDIR / "last.json"
LAST_REPAIR = WORKDIR / "repair.json"
_MODELS = ("model", "quantized")
_REMEMBERED = (*_MODELS, "data", "outputs", "target", "processor", "state", "custom_ops")
_SECTIONS = ("gate", "state")


class Arguments:
    """A command's models and options. `origin` says where the models came from, if not typed.

    A gate takes the settings' models before the last trace's: a hook must judge the same files
    whatever was looked at last.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        names = (*_MODELS, *args.options)
        typed = {n: value for n in names if (value := getattr(args, n, None)) is not None}
        file, settings = read_settings()
        self.origin: str | None = None
        recalled, last = {}, _recall(LAST_TRACE)
        if "model" in typed:
            settings = {name: value for name, value in settings.items() if name not in _MODELS}
        elif "model" in last and not (args.command == "gate" and "model" in settings):
            settings.pop("quantized", None)
            self.origin, recalled = "the last trace", last
        elif "model" in settings:
            self.origin = file
        elif Path("model.onnx").exists():
            self.origin, settings = "this folder", settings | {"model": "model.onnx"}
        else:
            raise InputError(
                "No model was given, and no trace has run in this folder. "
                f"Run: qbisect {args.command} model.onnx"
            )
        self._chosen = recalled | typed
        if _outlived(settings | recalled, typed):
            self._chosen["processor"] = ""
        values = settings | self._chosen
        self.model: str = values["model"]
        self.quantized: str | None = values.get("quantized")
        self.limits: dict[str, Any] = values.get("gate", {})
        self.options = {name: values[name] for name in args.options if name in values}

    def describe(self) -> str:
        taken = [self.model, self.quantized, self.options.get("data")]
        target = f"; the target is {self.options['target']}" if "target" in self.options else ""
        return f"Using {listing(filter(None, taken))}, from {self.origin}{target}."

    def remember(self) -> None:
        """Only what was typed is kept, so that a changed settings file still takes effect."""
        with suppress(InputError, OSError):
            LAST_REPAIR.unlink(missing_ok=True)
            write_json(LAST_TRACE, {n: v for n, v in self._chosen.items() if n in _REMEMBERED})


def _outlived(earlier: Mapping[str, Any], typed: Mapping[str, Any]) -> bool:
    """Whether the processor was named for recordings, and arrays have taken their place."""
    if "processor" in typed or "data" not in typed or not earlier.keys() >= {"processor", "data"}:
        return False
    return not shares_processor(earlier["data"], typed["data"])


def remember_repair(path: Path) -> None:
    with suppress(InputError):
        write_json(LAST_REPAIR, {"quantized": str(path)})


def last_repair() -> str | None:
    """What was repaired since the last trace."""
    return _recall(LAST_REPAIR).get("quantized")


def read_settings() -> tuple[str, dict[str, Any]]:
    """From `qbisect.toml`, or else `[tool.qbisect]` in `pyproject.toml`, in the current folder."""
    for path in (Path("qbisect.toml"), Path("pyproject.toml")):
        if not path.is_file():
            continue
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{path} is not TOML in UTF-8: {error}. Put text in quotes, and a Windows path in "
                "'single quotes'."
            ) from error
        tools = document.get("tool")
        own = document if path.name == "qbisect.toml" else {}
        table = tools.get("qbisect", own) if isinstance(tools, dict) else own
        if not isinstance(table, dict):
            raise InputError(f"{path}: tool.qbisect must be a table. Write [tool.qbisect].")
        return str(path), _parsed(table, path)
    return "", {}


def _parsed(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    known = [*_MODELS, *OPTIONS]
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name == "gate" and isinstance(value, dict):
            settings[name] = {limit.replace("_", "-"): number for limit, number in value.items()}
            continue
        if name == "state" and isinstance(value, dict):
            value = list(_assignments(value))
        if isinstance(value, dict):
            raise InputError(
                f"{path}: [{key}] is not a section. {suggestion(name, _SECTIONS)} "
                "Put other settings at the top level."
            )
        if name not in known:
            limit = name.startswith(("min_", "max_"))
            hint = "Put limits under [gate]." if limit else suggestion(name, known)
            raise InputError(f"{path}: there is no setting {key}. {hint}")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if re.search(r"[\b\t\n\f\r]", text):
            raise InputError(
                f"{path}: {key} holds a tab or a line break, which is what \\t or \\n means in "
                "double quotes. Put a Windows path in 'single quotes'."
            )
        try:
            settings[name] = OPTIONS[name].parse(text) if name in OPTIONS else text
        except argparse.ArgumentTypeError as error:
            raise InputError(f"{path}: {key}: {error}.") from error
    return settings


def _assignments(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """TOML makes nested tables of a name with dots in it."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _assignments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value}"


def _recall(path: Path) -> dict[str, Any]:
    try:
        return _parsed(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, AttributeError, InputError):
        return {}
