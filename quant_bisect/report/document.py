"""Results as JSON, with what is needed to reproduce them."""

import dataclasses
import math
import platform
from collections.abc import Iterable, Mapping
from enum import Enum
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quant_bisect.commands.build import BuildCheck, BuildResult
from quant_bisect.commands.diagnose import DiagnoseResult
from quant_bisect.commands.fix import FixResult
from quant_bisect.commands.gate import GateResult
from quant_bisect.commands.quantize import QuantizeResult
from quant_bisect.commands.recalibrate import RecalibrateResult
from quant_bisect.commands.replay import ReplayResult
from quant_bisect.commands.split import SplitResult
from quant_bisect.commands.trace import TraceResult
from quant_bisect.files import sha256
from quant_bisect.runtime.kernels import cpu_flags
from quant_bisect.runtime.sessions import runtime_version

FORMAT = 1
Result = (
    TraceResult
    | GateResult
    | DiagnoseResult
    | RecalibrateResult
    | BuildResult
    | BuildCheck
    | SplitResult
    | FixResult
    | QuantizeResult
    | ReplayResult
)


def to_document(command: str, result: Result) -> dict[str, Any]:
    """The result's fields, under their own names. A number that is not finite is null."""
    body = _simple(result)
    body.pop("files", None)
    subject = body.pop("subject", {})
    subject.pop("files", None)
    return {
        "format": FORMAT,
        "command": command,
        **subject,
        **body,
        "sha256": {str(path): sha256(path) for path in dict.fromkeys(_models(result))},
        "versions": {
            "python": platform.python_version(),
            "onnxruntime": runtime_version(),
            **{name: version(name) for name in ("qbisect", "onnx", "numpy", "cma")},
        },
        "cpu": {"machine": platform.machine(), "flags": cpu_flags()},
    }


def _models(result: Result) -> Iterable[Path]:
    if isinstance(result, BuildResult):
        return result.model, result.engine.path
    if isinstance(result, BuildCheck):
        return [result.model]
    written = filter(None, [getattr(result, name, None) for name in ("output", "head", "tail")])
    return [result.subject.model, result.subject.quantized, *written]


def _simple(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            f.name: _simple(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr
        }
    if hasattr(value, "_asdict"):
        return _simple(value._asdict())
    match value:
        case Enum():
            return value.value
        case Mapping():
            return {key: _simple(item) for key, item in value.items()}
        case list() | tuple():
            return [_simple(item) for item in value]
        case float():
            return value if math.isfinite(value) else None
        case Path():
            return str(value)
    return value
