"""What a Dask worker runs. Plugins bring the files, so a worker that joins late gets them too."""

from __future__ import annotations

import hashlib
import pickle
import shutil
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import onnx
from distributed import Worker, WorkerPlugin, get_worker

from quant_bisect.errors import InputError
from quant_bisect.runtime.sessions import MOST_JOBS, Runtime, runtime_version
from quant_bisect.runtime.unpacking import Depot

_STARTING = threading.Lock()


@dataclass
class Visit(WorkerPlugin):
    """One client's stay. It is registered first and removed last."""

    name: str
    versions: Mapping[str, str]
    libraries: Sequence[str]
    depot: Depot | None = None

    def start(self, worker: Worker) -> Depot:
        """Each of the worker's threads is a lane."""
        with _STARTING:
            if self.depot is None:
                check_versions(f"The worker {worker.address}", versions(), self.versions)
                folder, lanes = _folder(worker, self.name), min(worker.state.nthreads, MOST_JOBS)
                libraries = [folder / name for name in self.libraries]
                self.depot = Depot(folder, Runtime(lanes, lanes=lanes, libraries=libraries))
            return self.depot

    def teardown(self, worker: Worker) -> None:
        self.depot = None
        shutil.rmtree(_folder(worker, self.name), ignore_errors=True)


@dataclass
class Piece(WorkerPlugin):
    """Part of a file."""

    visit: str
    file: str
    offset: int
    data: bytes

    def setup(self, worker: Worker) -> None:
        path = _folder(worker, self.visit) / self.file
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as stream:
                stream.seek(self.offset)
                stream.write(self.data)
        except OSError as error:
            raise InputError(
                f"The worker {worker.address} cannot write {path}: {error.strerror}. "
                "Start it with another --local-directory."
            ) from error
        self.data = b""

    def teardown(self, worker: Worker) -> None:
        visit = worker.plugins.get(self.visit)
        if isinstance(visit, Visit) and visit.depot:
            visit.depot.forget(self.file)
        (_folder(worker, self.visit) / self.file).unlink(missing_ok=True)


@dataclass(frozen=True)
class Task:
    """Unpickling it runs it. The scheduler thus sees only bytes, and needs no qbisect."""

    visit: str
    work: bytes
    item: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _perform, (self.visit, self.work, self.item)


def versions() -> dict[str, str]:
    """Of what must be the same on both sides, for the pickles or for the numbers."""
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "qbisect": version("qbisect"),
        "qbisect sources": _digest(),
        "distributed": distributed.__version__,
        "onnxruntime": runtime_version(),
        "onnx": onnx.__version__,
        "numpy": np.__version__,
    }


def check_versions(who: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for name, other in theirs.items():
        if other != ours.get(name):
            raise InputError(
                f"{who} has {name} {other}, and this machine has {ours.get(name)}. "
                "Install the same version on both."
            )


@cache
def _digest() -> str:
    """Installs from two commits can have one version number."""
    sources = sorted(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:8]


def _perform(name: str, work: bytes, item: bytes) -> bytes:
    worker = get_worker()
    visit = worker.plugins[name]
    assert isinstance(visit, Visit)
    return pickle.dumps(visit.start(worker).perform(work, item), pickle.HIGHEST_PROTOCOL)


def _folder(worker: Worker, visit: str) -> Path:
    return Path(worker.local_directory, visit).resolve()
