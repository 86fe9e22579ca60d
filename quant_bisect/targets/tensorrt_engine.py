"""Build an engine with `tensorrt` or `tensorrt-rtx`. Their builders take the same calls."""

import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from quant_bisect.errors import InputError
from quant_bisect.files import atomic


class Backend(StrEnum):
    TENSORRT = "tensorrt"
    RTX = "rtx"

    @property
    def module(self) -> str:
        return "tensorrt_rtx" if self is Backend.RTX else "tensorrt"

    @property
    def product(self) -> str:
        return "TensorRT-RTX" if self is Backend.RTX else "TensorRT"


class ShapeRange(NamedTuple):
    least: tuple[int, ...]
    usual: tuple[int, ...]
    most: tuple[int, ...]


@dataclass(frozen=True)
class Engine:
    path: Path
    size: int
    backend: Backend
    version: str


def installed_backends() -> list[Backend]:
    return [backend for backend in Backend if importlib.util.find_spec(backend.module)]


def build_engine(
    model: Path, output: Path, profile: Mapping[str, ShapeRange], backend: Backend | None = None
) -> Engine:
    """A strongly typed engine: every precision comes from the graph."""
    backend = _choose(backend)
    try:
        trt = importlib.import_module(backend.module)
        log = _logger(trt)
        builder = trt.Builder(log)
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{backend.product} does not start here ({error}). TensorRT needs an NVIDIA GPU and "
            "driver; without one, run `pip install tensorrt-rtx` and use --backend rtx."
        ) from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(model)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        reasons = [f"{e.node_name()} ({e.node_operator()}): {e.desc()}" for e in errors]
        raise _refusal(backend, "parse", model, reasons or log.errors)
    config = builder.create_builder_config()
    if profile:
        shapes = builder.create_optimization_profile()
        for name, shape_range in profile.items():
            shapes.set_shape(name, *shape_range)
        config.add_optimization_profile(shapes)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _refusal(backend, "build", model, log.errors)
    with atomic(output) as stream:
        size = stream.write(plan)
    return Engine(output, size, backend, trt.__version__)


def _choose(backend: Backend | None) -> Backend:
    for installed in installed_backends():
        if backend in (None, installed):
            return installed
    raise InputError(
        f"{backend.product if backend else 'TensorRT'} is not installed. Run "
        "`pip install tensorrt-rtx`, which builds without a GPU, or `pip install tensorrt`."
    )


def _logger(trt: Any) -> Any:
    """Keeps TensorRT's errors for our message, and lets nothing reach the terminal."""

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)

    return Log()


def _refusal(backend: Backend, verb: str, model: Path, reasons: list[str]) -> InputError:
    lines = "".join(f"\n  {' '.join(reason.split())}" for reason in dict.fromkeys(reasons))
    return InputError(
        f"{backend.product} cannot {verb} {model}:{lines}\n"
        "Export the model without what it names, or check the shapes of the inputs."
    )
