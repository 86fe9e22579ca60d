"""A worker's side of `packing`: its own copies of what a client's pickles only name."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto

from quant_bisect.errors import InputError
from quant_bisect.graph.storage import Storage
from quant_bisect.metrics import Array
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.sessions import Runtime


class Depot:
    """What one client has sent. Parcels are opened when a task first names them."""

    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self._folder, self._runtime = folder, runtime
        self._parcels: dict[str, list[Any]] = {}
        self._originals: dict[Path, str] = {}
        self._opening = threading.RLock()

    def perform(self, work: bytes, item: bytes) -> tuple[Any, int]:
        """The result, and the steps of progress. An error names the user's file, not the copy."""
        steps = _Steps()
        try:
            function, value = (_Unpickler(io.BytesIO(x), self, steps).load() for x in (work, item))
            return function(value), steps.count
        except InputError as error:
            text = str(error)
            for copy, original in list(self._originals.items()):
                text = text.replace(str(copy), original)
            raise type(error)(text) from None

    def forget(self, name: str) -> None:
        self._parcels.pop(name, None)

    def resident(self, name: str, place: int) -> Any:
        with self._opening:
            if name not in self._parcels:
                with (self._folder / name).open("rb") as stream:
                    self._parcels[name] = _Unpickler(stream, self, SILENT).load()
            return self._parcels[name][place]

    def storage(self, folder: str, names: Sequence[str], original: str) -> Storage:
        files = tuple(self._folder / folder / name for name in names)
        self._originals[files[0]] = original
        return Storage(files[0], self._folder / folder, files)

    def mapped(
        self,
        stored: tuple[Any, ...],
        tensor: TensorProto,
        dtype: Any,
        shape: Sequence[int],
        offset: int,
        strides: Sequence[int],
    ) -> Array:
        return np.ndarray(shape, dtype, self.storage(*stored).raw(tensor), offset, strides)

    def runtime(self) -> Runtime:
        return self._runtime

    def nothing(self) -> None:
        """In place of the user's own function, which never leaves the client."""


class _Steps(Progress):
    count = 0

    def advance(self, steps: int = 1) -> None:
        self.count += steps


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, depot: Depot, progress: Progress) -> None:
        super().__init__(stream)
        self._depot, self._progress = depot, progress

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        return self._progress if key[0] == "progress" else getattr(self._depot, key[0])(*key[1:])
