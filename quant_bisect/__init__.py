"""Find where a quantized ONNX model breaks, and repair it.

There is one function for each command. They are imported on first use, so that `qbisect --help`
does not wait for onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from quant_bisect.errors import InputError
from quant_bisect.progress import Progress

if TYPE_CHECKING:
    from quant_bisect.analysis.diagnosis.findings import Cause
    from quant_bisect.analysis.verdict import Verdict
    from quant_bisect.commands.build import BuildCheck, BuildResult, build, check_build
    from quant_bisect.commands.demo import DemoResult, demo
    from quant_bisect.commands.diagnose import DiagnoseResult, diagnose
    from quant_bisect.commands.fix import FixResult, fix
    from quant_bisect.commands.gate import GateResult, gate
    from quant_bisect.commands.quantize import QuantizeResult, quantize
    from quant_bisect.commands.recalibrate import Interrupted, RecalibrateResult, recalibrate
    from quant_bisect.commands.replay import ReplayResult, replay
    from quant_bisect.commands.split import SplitResult, split
    from quant_bisect.commands.trace import TraceResult, trace
    from quant_bisect.report.pages import write_html
    from quant_bisect.testing import assert_gate
else:
    _HOMES = {
        "analysis.diagnosis.findings": ("Cause",),
        "analysis.verdict": ("Verdict",),
        "commands.build": ("BuildCheck", "BuildResult", "build", "check_build"),
        "commands.demo": ("DemoResult", "demo"),
        "commands.diagnose": ("DiagnoseResult", "diagnose"),
        "commands.fix": ("FixResult", "fix"),
        "commands.quantize": ("QuantizeResult", "quantize"),
        "commands.replay": ("ReplayResult", "replay"),
        "commands.gate": ("GateResult", "gate"),
        "report.pages": ("write_html",),
        "testing": ("assert_gate",),
        "commands.recalibrate": ("Interrupted", "RecalibrateResult", "recalibrate"),
        "commands.split": ("SplitResult", "split"),
        "commands.trace": ("TraceResult", "trace"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "BuildCheck",
    "BuildResult",
    "Cause",
    "DemoResult",
    "DiagnoseResult",
    "FixResult",
    "GateResult",
    "InputError",
    "Interrupted",
    "Progress",
    "QuantizeResult",
    "RecalibrateResult",
    "ReplayResult",
    "SplitResult",
    "TraceResult",
    "Verdict",
    "assert_gate",
    "build",
    "check_build",
    "demo",
    "diagnose",
    "fix",
    "gate",
    "quantize",
    "recalibrate",
    "replay",
    "split",
    "trace",
    "write_html",
]
