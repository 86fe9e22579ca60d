"""The gate as one line of a test."""

from typing import Any

from quant_bisect.commands.gate import GateResult, gate
from quant_bisect.files import StrPath
from quant_bisect.report.gate import summary


def assert_gate(model: StrPath, quantized: StrPath | None = None, **options: Any) -> GateResult:
    """Raise AssertionError, with the failed checks, unless `gate` passes with these arguments."""
    __tracebackhide__ = True
    result = gate(model, quantized, **options)
    if not result.passed:
        raise AssertionError(summary(result))
    return result
