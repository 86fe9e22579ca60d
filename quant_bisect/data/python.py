"""The user's own Python: `file.py:function`, or any iterable of samples given to the API."""

import re
import runpy
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import wraps
from itertools import count, takewhile
from pathlib import Path
from traceback import extract_tb
from typing import Any

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.arrays import Batch, Stack
from quant_bisect.data.inputs import UNNAMED, Input, assign, without_labels
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics.custom import Function

_END = object()
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Named:
    """A function, as `file.py:function` names it."""

    path: Path
    name: str

    @classmethod
    def parse(cls, source: str) -> "Named | None":
        found = re.fullmatch(r"(.+\.py):(\w*)", source)
        return cls(Path(found[1]), found[2]) if found else None

    def metric(self) -> Function:
        """The function, with its failures reported as the user's."""
        function = self.load()

        @wraps(function)
        def metric(outputs: Mapping[str, Any], label: Any) -> Any:
            with user_code(self.path):
                return function(outputs, label)

        metric.__name__ = self.name
        return metric

    def items(self) -> Iterator[Any]:
        """What the function returns or yields."""
        function = self.load()
        with user_code(self.path):
            items = iterate(function())
        yield from guarded(items, self.path)

    def load(self) -> Any:
        """As for a script, the file's folder is importable."""
        path, name = self.path, self.name
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give the path of the one that has {name}.")
        if str(folder := path.resolve().parent) not in sys.path:
            sys.path.insert(0, str(folder))
        with user_code(path):
            names = runpy.run_path(str(path))
        if not callable(names.get(name)):
            own = [key for key, value in names.items() if callable(value) and key[0] != "_"]
            raise InputError(f"{path} has no function {name!r}. It has: {listing(own)}.")
        return names[name]


def iterate(source: Any) -> Iterator[Any]:
    """The items of an iterable, a `CalibrationDataReader` or a `Dataset`, or a lone feed."""
    if hasattr(source, "get_next"):
        return takewhile(lambda item: item is not None, (source.get_next() for _ in count()))
    if isinstance(source, Mapping | np.ndarray):
        return iter([source])
    if not isinstance(source, Iterable):
        if isinstance(source, Sized) and hasattr(source, "__getitem__"):
            return map(source.__getitem__, range(len(source)))
        raise InputError(f"The data is {type(source).__name__}. Return or yield the samples.")
    return iter(source)


def conform(
    items: Iterable[Any], inputs: Sequence[Input], source: str, *, stacked: bool = False
) -> Iterator[Feed]:
    for index, item in enumerate(items):
        yield from conform_item(item, inputs, f"{source}, item {index}", stacked=stacked)


def conform_item(item: Any, inputs: Sequence[Input], where: str, *, stacked: bool = False) -> Batch:
    """Feeds from a dictionary, a tuple in the order of the inputs, or a bare array."""
    if isinstance(item, tuple | list) and all(hasattr(part, "shape") for part in item[:1]):
        whole = len(item) >= len(without_labels(inputs))
        item = dict(zip((s.name for s in inputs if whole or not s.state), item, strict=False))
    named = item if isinstance(item, Mapping) else {UNNAMED: item}
    specs = assign(named, inputs, where)
    try:
        stacks = {spec: Stack.of(np.asarray(named[key])) for key, spec in specs.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not made of arrays ({error}). Yield arrays.") from error
    return Batch.of(stacks, where, stacked=stacked)


def guarded(items: Iterator[Any], path: Path, sample: str = "") -> Iterator[Any]:
    """The items, each of which is made by the user's code."""
    while True:
        with user_code(path, sample):
            item = next(items, _END)
        if item is _END:
            return
        yield item


@contextmanager
def user_code(path: Path, sample: str = "") -> Iterator[None]:
    """Keep the user's prints out of the result, and report their exceptions as theirs.

    It never runs on two threads at once.
    """
    try:
        with _ONE_AT_A_TIME, redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        given = f" on {sample}" if sample else ""
        raise InputError(
            f"{place} raised {type(error).__name__}{given}: {error}. Repair that function."
        ) from error
