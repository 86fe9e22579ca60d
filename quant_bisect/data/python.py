"""Samples from the user's own Python: `file.py:function`, or any iterable given to the API."""

import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from traceback import extract_tb
from typing import Any

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.arrays import Batch, Stack
from quant_bisect.data.inputs import UNNAMED, Input, assign
from quant_bisect.errors import InputError, listing

_END = object()


def load_function(path: Path, name: str) -> Any:
    """As for a script, the file's folder is importable."""
    if str(folder := path.resolve().parent) not in sys.path:
        sys.path.insert(0, str(folder))
    with _user_code(path):
        names = runpy.run_path(str(path))
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if callable(value) and key[0] != "_"]
        raise InputError(f"{path} has no function {name!r}. It has: {listing(own)}.")
    return names[name]


def load_metric(source: str) -> Callable[[Mapping[str, Any], Any], float]:
    """`file.py:function`, whose failures are reported as the user's."""
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"The metric {source} is not file.py:function, or there is no such file.")
    function = load_function(Path(file), name)

    def metric(outputs: Mapping[str, Any], label: Any) -> float:
        with _user_code(Path(file)):
            return float(function(outputs, label))

    return metric


def call_function(path: Path, name: str) -> Iterator[Any]:
    """What the function returns or yields."""
    function = load_function(path, name)
    with _user_code(path):
        items = iterate(function())
    while True:
        with _user_code(path):
            item = next(items, _END)
        if item is _END:
            return
        yield item


def iterate(source: Any) -> Iterator[Any]:
    """The items of an iterable, of a `CalibrationDataReader`, or a lone feed."""
    if hasattr(source, "get_next"):
        return iter(source.get_next, None)
    if isinstance(source, Mapping | np.ndarray):
        return iter([source])
    if not isinstance(source, Iterable):
        raise InputError(f"The data is {type(source).__name__}. Return or yield the samples.")
    return iter(source)


def conform(
    items: Iterable[Any], inputs: Sequence[Input], source: str, *, stacked: bool = False
) -> Iterator[Feed]:
    """Feeds from dictionaries, from tuples in the order of the inputs, or from bare arrays."""
    for index, item in zip(count(), items):
        where = f"{source}, item {index}"
        if isinstance(item, tuple | list) and all(hasattr(part, "shape") for part in item[:1]):
            item = dict(zip((spec.name for spec in inputs), item, strict=False))
        named = item if isinstance(item, Mapping) else {UNNAMED: item}
        specs = assign(named, inputs, where)
        try:
            stacks = {spec: Stack.of(np.asarray(named[key])) for key, spec in specs.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{where} is not made of arrays ({error}). Yield arrays.") from error
        yield from Batch.of(stacks, where, stacked=stacked)


@contextmanager
def _user_code(path: Path) -> Iterator[None]:
    """Keep the user's prints out of the result, and report their exceptions as theirs."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(
            f"{place} raised {type(error).__name__}: {error}. Repair that function."
        ) from error
