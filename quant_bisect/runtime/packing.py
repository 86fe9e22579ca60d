"""Pickle work for other machines, so that what is large or has an identity is sent only once.

Such a resident goes to every worker in a parcel, and is afterwards named by its place in it. All
objects of the `graph` package are residents, so they must never change once they are made. A
parcel is spent when its residents, and the parcels that name them, are gone from this process.
"""

from __future__ import annotations

import io
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import numpy as np
from onnx import TensorProto

from quant_bisect import graph
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.storage import Storage, load, tensors
from quant_bisect.metrics import Array
from quant_bisect.metrics.custom import Custom
from quant_bisect.metrics.objective import Objective
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.chain import Chain, Step
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case
from quant_bisect.runtime.sessions import FileSession, Runtime

_RUNNING = (Evaluator, Chain, FileSession)
"""These hold sessions, so they get parcels of their own, which no graph keeps alive."""
_LOCK = type(threading.Lock())


@dataclass(eq=False)
class Parcel:
    name: str
    needs: set[Parcel]


class Packed(NamedTuple):
    data: bytes
    needs: set[Parcel]
    strangers: dict[int, object]
    """By `id`, what it holds in full that could be resident."""
    progress: Progress
    """The one that it reports to."""


@dataclass
class Packer:
    send: Callable[[str, BinaryIO], None]
    """Gives every worker a file of this name."""
    spent: list[str] = field(default_factory=list)
    places: dict[int, tuple[Parcel, int]] = field(default_factory=dict)
    """By a resident's `id`."""
    weights: dict[bytes, tuple[tuple[Any, ...], TensorProto]] = field(default_factory=dict)
    """By the digest of its bytes, each tensor in a file that was sent, after its `stored`."""
    _folders: dict[object, str] = field(default_factory=dict)
    _numbers: count[int] = field(default_factory=count)

    def pack(self, value: object) -> Packed:
        """For one worker. It takes along whatever is not there yet."""
        pickler = _Pickler(self, stream := io.BytesIO())
        pickler.dump(value)
        return Packed(stream.getvalue(), pickler.needs, pickler.strangers, pickler.progress)

    def share(self, work: object, also: Sequence[object]) -> Packed:
        """Packed after its residents, and `also`, have gone to every worker."""
        new = self.pack((work, also)).strangers.values()
        feeds = [array for case in new if isinstance(case, Case) for array in case.feed.values()]
        self._settle([*also, *feeds, *(x for x in new if not isinstance(x, _RUNNING))])
        self._settle(new)
        return self.pack(work)

    def stored(self, storage: Storage) -> tuple[Any, ...]:
        """The arguments of `Depot.storage`. Files that are written again are sent again."""
        key = storage.folder, *((f, f.stat().st_mtime_ns, f.stat().st_size) for f in storage.files)
        names = [file.relative_to(storage.folder).as_posix() for file in storage.files]
        folder = self._folders.get(key) or f"model-{next(self._numbers)}"
        stored = folder, names, str(storage.path)
        if key not in self._folders:
            for file, name in zip(storage.files, names, strict=True):
                with file.open("rb") as stream:
                    self.send(f"{folder}/{name}", stream)
            for tensor in tensors(load(storage.path)[0]):
                if tensor.data_location == TensorProto.EXTERNAL:
                    self.weights[sha256(storage.raw(tensor).data).digest()] = stored, tensor
            self._folders[key] = folder
        return stored

    def _settle(self, values: Iterable[object]) -> None:
        residents = {id(value): value for value in values if id(value) not in self.places}
        if not residents:
            return
        packed = self.pack([*residents.values()])
        parcel = Parcel(f"parcel-{next(self._numbers)}", packed.needs)
        self.send(parcel.name, io.BytesIO(packed.data))
        weakref.finalize(parcel, self.spent.append, parcel.name)
        for place, (key, resident) in enumerate(residents.items()):
            self.places[key] = parcel, place
            weakref.finalize(resident, self.places.pop, key)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, packer: Packer, stream: BinaryIO) -> None:
        super().__init__(stream)
        self._packer = packer
        self.needs: set[Parcel] = set()
        self.strangers: dict[int, object] = {}
        self.progress = SILENT

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """The name of a method of `unpacking.Depot`, and its arguments."""
        if isinstance(value, str | int | tuple | Enum):
            return None
        if place := self._packer.places.get(id(value)):
            self.needs.add(place[0])
            return "resident", place[0].name, place[1]
        if isinstance(value, np.ndarray):
            return self._mapped(value)
        if isinstance(value, Storage):
            return "storage", *self._packer.stored(value)
        if isinstance(value, Progress):
            self.progress = value
            return ("progress",)
        if isinstance(value, Runtime):
            return ("runtime",)
        if isinstance(value, Custom):
            return ("nothing",)
        of_graph = type(value).__module__.startswith(graph.__name__)
        if of_graph or isinstance(value, (Case, *_RUNNING)):
            self.strangers[id(value)] = value
        return None

    def reducer_override(self, value: Any) -> Any:
        """Sessions, locks and caches are made afresh. Private fields hold them."""
        if isinstance(value, Step | Objective | Recipe):
            public = {f.name: getattr(value, f.name) for f in fields(value) if f.name[0] != "_"}
            return partial(type(value), **public), ()
        if isinstance(value, FileSession):
            return partial(Runtime.open, literal=value.literal), (value.runtime, *load(value.path))
        if isinstance(value, _LOCK):
            return _lock, ()
        return super().reducer_override(value)

    def _mapped(self, array: Array) -> tuple[Any, ...] | None:
        """Weights that are a view of a model's file are read from the worker's copy."""
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if whole.flags.writeable or whole.dtype != np.uint8 or whole.ndim != 1 or not array.size:
            return None
        known = self._packer.weights.get(sha256(whole.data).digest())
        view = array.dtype, array.shape, array.ctypes.data - whole.ctypes.data, array.strides
        return ("mapped", *known, *view) if known else None


def _lock() -> threading.Lock:
    return threading.Lock()
