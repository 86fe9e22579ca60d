"""Build an engine with `tensorrt` or `tensorrt-rtx`. Their builders take the same calls."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from quant_bisect.errors import InputError, listing
from quant_bisect.files import atomic
from quant_bisect.targets.tensorrt_plan import Plan
from quant_bisect.targets.tensorrt_profile import Profile


class Backend(StrEnum):
    TENSORRT = "tensorrt"
    RTX = "rtx"

    @property
    def module(self) -> str:
        return "tensorrt_rtx" if self is Backend.RTX else "tensorrt"

    @property
    def product(self) -> str:
        return "TensorRT-RTX" if self is Backend.RTX else "TensorRT"


@dataclass(frozen=True)
class Engine:
    path: Path
    size: int
    backend: Backend
    version: str
    compute_capabilities: tuple[str, ...] = ()
    plan: Plan | None = field(default=None, repr=False, compare=False)
    """None if the build log lists no layers."""


def installed_backends() -> list[Backend]:
    return [backend for backend in Backend if importlib.util.find_spec(backend.module)]


def choose_backend(backend: Backend | None) -> Backend:
    for installed in installed_backends():
        if backend in (None, installed):
            return installed
    raise InputError(
        f"{backend.product if backend else 'TensorRT'} is not installed. Run "
        "`pip install tensorrt-rtx`, which builds without a GPU, or `pip install tensorrt`."
    )


def build_engine(
    model: Path,
    output: Path,
    profile: Profile,
    backend: Backend | None = None,
    *,
    timing_cache: Path | None = None,
    capabilities: Sequence[str] = (),
) -> Engine:
    """A strongly typed engine: every precision comes from the graph."""
    backend = choose_backend(backend)
    try:
        trt = importlib.import_module(backend.module)
        log = quiet_logger(trt)
        builder = trt.Builder(log)
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{backend.product} does not start here ({error}). TensorRT needs an NVIDIA GPU and "
            "driver; without one, run `pip install tensorrt-rtx` and use --backend rtx."
        ) from error
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    targets = _set_capabilities(trt, config, capabilities)
    cache = _attach_cache(config, log, timing_cache) if timing_cache else None
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(model)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        reasons = [f"{e.node_name()} ({e.node_operator()}): {e.desc()}" for e in errors]
        raise _refusal(backend, "parse", model, reasons or log.errors)
    if profile:
        shapes = builder.create_optimization_profile()
        for name, shape_range in profile.items():
            shapes.set_shape(name, *shape_range)
        config.add_optimization_profile(shapes)
    serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        raise _refusal(backend, "build", model, log.errors)
    with atomic(output) as stream:
        size = stream.write(serialized)
    if timing_cache and cache is not None:
        with atomic(timing_cache) as stream:
            stream.write(cache.serialize())
    return Engine(output, size, backend, trt.__version__, targets, log.plan)


def quiet_logger(trt: Any) -> Any:
    """Keeps what we need of TensorRT's log, and lets nothing reach the terminal."""

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []
            self.warnings: list[str] = []
            self.plan: Plan | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif int(severity) == int(trt.ILogger.WARNING):
                self.warnings.append(message)
            elif Plan.is_listing(message):
                self.plan = Plan(message)

    return Log()


def _set_capabilities(trt: Any, config: Any, asked: Sequence[str]) -> tuple[str, ...]:
    """Each may be spelled 8.9, 89 or sm_89."""
    if not asked:
        return ()
    known = [name for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    names = {"SM" + re.sub(r"^SM_?|\.", "", word.strip().upper()): word for word in asked}
    if unknown := [word for name, word in names.items() if name not in known]:
        choices = listing(f"{name[2:-1]}.{name[-1]}" for name in known)
        raise InputError(
            f"TensorRT-RTX {trt.__version__} cannot build for compute capability "
            f"{listing(unknown)}. Choose from: {choices}."
        )
    config.num_compute_capabilities = len(names)
    for index, name in enumerate(names):
        config.set_compute_capability(trt.ComputeCapability.__members__[name], index)
    return tuple(names)


def _attach_cache(config: Any, log: Any, path: Path) -> Any:
    """TensorRT only warns of a file that is no cache, which would then be overwritten."""
    warnings = len(log.warnings)
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or len(log.warnings) > warnings or not config.set_timing_cache(cache, False):
        raise InputError(
            f"{path} is not a timing cache of this GPU and this version of TensorRT. "
            "Delete it, or name a new file."
        )
    return cache


def _refusal(backend: Backend, verb: str, model: Path, reasons: list[str]) -> InputError:
    lines = "".join(f"\n  {' '.join(reason.split())}" for reason in dict.fromkeys(reasons))
    return InputError(
        f"{backend.product} cannot {verb} {model}:{lines}\n"
        "Export the model without what it names, or check the shapes of the inputs."
    )
