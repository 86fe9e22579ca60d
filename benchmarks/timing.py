"""Time a command as its own process, start-up included."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    stdout: str
    code: int
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:6.1f} s {self.megabytes:6.0f} MB"


def cost(*command, codes=(0,), cwd=None):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment, cwd=cwd
    ) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in codes:
        sys.exit(f"{command} failed:\n{stdout}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, stdout, code, cpu_seconds)


def qbisect(*words, **options):
    return cost(sys.executable, "-m", "quant_bisect", *words, "--quiet", **options)


def exported(folder):
    """The float model, its twin and the samples, as `python -m fixtures` names them."""
    return (folder.resolve() / f"model.{end}" for end in ("onnx", "int8.onnx", "samples"))
