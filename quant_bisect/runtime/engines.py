"""Run a TensorRT engine through Polygraphy. Needs an NVIDIA GPU."""

import ctypes
import importlib
import importlib.util
import os
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.errors import InputError, listing
from quant_bisect.runtime.sessions import RunError, Session
from quant_bisect.targets.tensorrt_engine import (
    Backend,
    choose_backend,
    installed_backends,
    quiet_logger,
)

_WARM_UP, _TIMED = 10, 50


def require_gpu() -> None:
    try:
        started = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        started = False
    if not started:
        raise InputError(
            "Running an engine needs an NVIDIA GPU and its driver, and CUDA does not start here. "
            "Run this command on the machine that the engine is for."
        )
    if not importlib.util.find_spec("polygraphy"):
        raise InputError("Running an engine needs Polygraphy. Run: pip install polygraphy")


@contextmanager
def open_engine(path: Path, outputs: Sequence[str]) -> Iterator[Session]:
    """A session that returns these outputs, in this order. Threads take turns."""
    require_gpu()
    backend, _runtime, engine = _load(path)
    if missing := set(outputs) - set(engine):
        raise InputError(f"{path} has no output {listing(missing)}. Build it from this model.")
    turn = threading.Lock()
    with _polygraphy(backend).TrtRunner(engine) as runner:

        def run(feed: Mapping[str, Any]) -> list[Any]:
            with turn:
                try:
                    results = runner.infer({n: np.require(v, None, "C") for n, v in feed.items()})
                except Exception as error:
                    raise RunError(
                        f"{path} cannot run on this data: {error}. Build it for these shapes."
                    ) from error
                return [np.array(results[name]) for name in outputs]  # The buffers are reused.

        yield run


def latency(session: Session, feed: Feed) -> float:
    """The median time of a run in milliseconds, with the copies to and from the GPU."""
    times = []
    for _ in range(_WARM_UP + _TIMED):
        start = time.perf_counter()
        session(feed)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[_WARM_UP:])


def _load(path: Path) -> tuple[Backend, Any, Any]:
    """Polygraphy's own loader would also run any host code that the file holds."""
    for backend in installed_backends() or [choose_backend(None)]:
        trt = importlib.import_module(backend.module)
        runtime = trt.Runtime(quiet_logger(trt))
        if engine := runtime.deserialize_cuda_engine(path.read_bytes()):
            return backend, runtime, engine
    raise InputError(
        f"{path} does not load here. An engine needs the runtime and the version that built it, "
        "and a GPU that it was built for. Build it again: qbisect build"
    )


def _polygraphy(backend: Backend) -> Any:
    """It chooses its TensorRT once, as its modules are imported."""
    vars(importlib.import_module("polygraphy.config"))["USE_TENSORRT_RTX"] = backend is Backend.RTX
    logger = importlib.import_module("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.CRITICAL + 1
    return importlib.import_module("polygraphy.backend.trt")
