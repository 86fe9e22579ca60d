"""onnxruntime sessions that share one arena, and the threads that run them side by side."""

from __future__ import annotations

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort
from onnx import ModelProto

from quant_bisect.errors import InputError
from quant_bisect.graph.storage import Storage
from quant_bisect.runtime.providers import CPU, Provider

T = TypeVar("T")
R = TypeVar("R")
Session = Callable[[Mapping[str, Any]], list[Any]]

MOST_LANES = 4
"""Each lane holds the activations of one run, so their number bounds memory."""
MOST_JOBS = 256
MOST_THREADS_PER_LANE = 8
_LITERAL = ("session.disable_quant_qdq", "session.disable_double_qdq_remover")
_NOT_LITERAL = ["ConstantFolding", "ReluQuantRewrite", "ClipQuantRewrite"]
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_COPY_WEIGHTS = "session.optimized_model_external_initializers_file_name"
_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_FATAL_ONLY = 4


class RunError(InputError):
    """A model loads, but fails on a sample."""


@dataclass(frozen=True)
class FileSession:
    """A whole file's session, with what it takes to open it elsewhere."""

    runtime: Runtime
    path: Path
    literal: bool
    run: Session

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        return self.run(feed)


class Runtime:
    """Runs several samples or candidates at once, each on its share of the threads.

    That is faster than giving one run all the threads, most of all for small and quantized
    operators. onnxruntime's global thread pool is avoided: it breaks the caller's own sessions.

    With a `provider`, whole files and `deployed` parts run on it, wholly and one at a time.
    """

    remote = False
    """Whether `spread` runs in other processes."""

    def __init__(
        self,
        threads: int | None = None,
        provider: str | None = None,
        *,
        lanes: int | None = None,
        libraries: Sequence[Path] = (),
    ) -> None:
        if lanes is not None and not (isinstance(lanes, Integral) and 1 <= lanes <= MOST_JOBS):
            raise InputError(f"--jobs is {lanes!r}. Give a whole number from 1 to {MOST_JOBS}.")
        self.provider = CPU if provider is None else Provider.parse(provider)
        self._device = threading.Semaphore()
        cores = threads or _cores()
        self.lanes, self._libraries = lanes or min(cores, MOST_LANES), libraries
        self._threads = min(max(cores // self.lanes, 1), MOST_THREADS_PER_LANE)
        for library in libraries:
            _register(ort.SessionOptions(), library)
        self._free_lanes = threading.Semaphore(self.lanes)
        self._workers = ThreadPoolExecutor(self.lanes)
        self._helpers = ThreadPoolExecutor(self.lanes)

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._helpers.shutdown(cancel_futures=True)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order. Items are drawn only a little ahead, so a stream is never held."""
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._workers.submit(work, item))
                if len(pending) > 2 * self.lanes:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])

    def spread(
        self, work: Callable[[T], R], items: Iterable[T], resident: Iterable[object] = ()
    ) -> Iterator[R]:
        """Like `map`, for work that a cluster may do: it changes nothing but its progress, and its
        results compare by value. `resident` names arrays and edits that later work uses again."""
        return self.map(work, items)

    def width(self) -> int:
        """How many items `spread` works on at once."""
        return self.lanes

    def abreast(self, first: Iterator[T], second: Iterator[R]) -> Iterator[tuple[T, R]]:
        """Like zip, but both advance at once, so that a lone sample still fills two lanes."""
        while True:
            ahead = self._helpers.submit(next, first, None)
            right, left = next(second, None), ahead.result()
            if left is None or right is None:
                return
            yield left, right

    def open(
        self, model: ModelProto, storage: Storage, *, literal: bool = False, deployed: bool = False
    ) -> Session:
        """A session for part of a stored model. If `literal`, every Q and DQ runs as written.

        It does so too if onnxruntime's Q/DQ optimiser breaks the model, as it can after an edit.
        """
        if deployed and not self.provider.is_cpu:
            return self._on_device(model.SerializeToString(), storage.folder, storage.path, literal)
        try:
            session = self._create(model.SerializeToString(), storage.folder, literal=literal)
        except Exception:
            if not literal:
                return self.open(model, storage, literal=True)
            self._on_cpu(storage.path, literal=False)  # Blames the file, if it is the file's fault.
            raise
        return self._guarded(session, storage.path)

    def open_file(self, path: Path, *, literal: bool = False) -> Session:
        """A session for a whole file, by default optimised as it will be when it is deployed."""
        if self.provider.is_cpu:
            return FileSession(self, path, literal, self._on_cpu(path, literal=literal))
        return self._on_device(str(path), None, path, literal)

    def save_optimised(self, path: Path, copy: Path) -> None:
        """Write the graph that onnxruntime makes of a file for the CPU."""
        self._create(str(path), None, literal=False, copy=copy)

    def _on_cpu(self, path: Path, *, literal: bool) -> Session:
        try:
            return self._guarded(self._create(str(path), None, literal=literal), path)
        except Exception as error:
            raise InputError(
                f"onnxruntime {ort.__version__} cannot load {path}: {_reason(error)} "
                "Export the model with operators and an opset that it supports, or name the "
                "library that has its own with --custom-ops."
            ) from error

    def _on_device(
        self, model: bytes | str, folder: Path | None, path: Path, literal: bool
    ) -> Session:
        name = self.provider.name
        try:
            session = self._create(model, folder, literal=literal, provider=self.provider)
        except Exception as error:
            cause = _reason(error)
            cause = "it would fall back to the CPU." if "fallback to CPU" in cause else cause
            raise InputError(
                f"{name} cannot run all of {path}: {cause} Check the provider's libraries and "
                "options, fix the input shapes, or replace the operators that it lacks."
            ) from error
        if name not in session.get_providers():
            raise InputError(
                f"{name} did not start, so {path} would fall back. Check its libraries."
            )
        return self._guarded(session, path, self._device)

    def _create(
        self,
        model: bytes | str,
        folder: Path | None,
        *,
        literal: bool,
        copy: Path | None = None,
        provider: Provider = CPU,
    ) -> Any:
        """Literal weights are dequantized on each run, which costs less than for each session."""
        _share_arena()
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = _FATAL_ONLY
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for library in self._libraries:
            _register(options, library)
        if copy:
            options.optimized_model_filepath = str(copy)
            options.add_session_config_entry(_COPY_WEIGHTS, f"{copy.name}.data")
        if folder:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
        if not provider.is_cpu:
            options.add_session_config_entry(_NO_FALLBACK, "1")
        for key in _LITERAL if literal else ():
            options.add_session_config_entry(key, "1")
        return ort.InferenceSession(
            model,
            options,
            [(provider.name, dict(provider.options))],
            enable_fallback=False,
            disabled_optimizers=_NOT_LITERAL if literal else [],
        )

    def _guarded(
        self, session: Any, path: Path, lanes: threading.Semaphore | None = None
    ) -> Session:
        def run(feed: Mapping[str, Any]) -> list[Any]:
            try:
                with lanes or self._free_lanes:
                    return list(session.run(None, feed))
            except Exception as error:
                raise RunError(
                    f"{path} cannot run on this data: {_reason(error)} "
                    "Check the shapes and the values of the samples or, if it is the quantized "
                    "model that fails, run `qbisect diagnose` on it."
                ) from error

        return run


def runtime_version() -> str:
    return str(ort.__version__)


def _register(options: Any, library: Path) -> None:
    try:
        options.register_custom_ops_library(str(library.resolve()))
    except Exception as error:
        raise InputError(
            f"--custom-ops {library} cannot be loaded: {_reason(error)} "
            "Give a shared library that was built for onnxruntime on this platform."
        ) from error


@cache
def _share_arena() -> None:
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _reason(error: Exception) -> str:
    """onnxruntime's message without its status code and C++ source locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split()).rstrip(".") + "."
