"""Tensors that a device wrote: `.npy` or `.raw` files named after them, and a manifest.

Files are listed and then matched to names, so a name never becomes a path.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from quant_bisect.data.inputs import Shape
from quant_bisect.errors import InputError, listing, suggestion
from quant_bisect.metrics import Array

MANIFEST = "manifest.json"
EVERY = "*"
_TYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32")
_LAYOUTS = ("nchw", "ncw", "ncdhw", "nhwc", "nwc", "ndhwc")


@dataclass(frozen=True)
class Form:
    """An entry of the manifest."""

    file: str | None = None
    type: str | None = None
    layout: str | None = None
    scale: float | None = None
    zero_point: float = 0


@dataclass(frozen=True)
class Dump:
    path: Path
    form: Form

    def read(self) -> Array:
        """As stored. A raw file has no shape."""
        if self.path.suffix.lower() == ".raw":
            if self.form.type is None:
                raise InputError(
                    f"{self.path} does not say its type. Put a {MANIFEST} in the dump's folder, "
                    'such as {"*": {"type": "float32", "layout": "NCHW"}}'
                )
            dtype = np.dtype(self.form.type).newbyteorder("<")
            if self.path.stat().st_size % dtype.itemsize:
                raise InputError(f"{self.path} is truncated, or is not {dtype}. Dump it again.")
            return np.fromfile(self.path, dtype)
        try:
            with self.path.open("rb") as stream:
                values = np.lib.format.read_array(stream, allow_pickle=False)
            if values.dtype.kind not in "fiu":
                raise ValueError(f"its type is {values.dtype}")
        except (EOFError, ValueError) as error:
            raise InputError(
                f"{self.path} is not a NumPy array of numbers ({error}). Save it with numpy.save."
            ) from error
        return values

    def arrangements(self, values: Array, shape: Shape, axis: int) -> list[Array]:
        """The values in the model's `shape`, whose channels are at `axis`, for each layout that
        the manifest and the file's own shape allow. The model's own layout comes first."""
        moved = np.moveaxis(np.broadcast_to(0, shape), axis, -1).shape
        layout, found = self.form.layout, []

        def fits(sizes: Shape) -> bool:
            held, wanted = ([n for n in s if n != 1] for s in (values.shape, sizes))
            return held in (wanted, [math.prod(sizes)])

        if fits(shape) and not (layout and layout.endswith("c")):
            found.append(values.reshape(shape))
        if fits(moved) and not (layout and layout.endswith("w")):
            found.append(np.moveaxis(values.reshape(moved), -1, axis))
        if not found:
            raise InputError(
                f"{self.path} holds {list(values.shape)} values of {values.dtype}, but the tensor "
                f"is {list(shape)} on this sample. Check its type and layout in {MANIFEST}, "
                "and that the data is what the device ran."
            )
        return found


@dataclass(frozen=True)
class Dumps:
    folder: Path
    samples: Mapping[int, Mapping[str, Dump]]
    """By the sample's place in the data, and then by tensor."""
    unmatched: tuple[str, ...]
    files: tuple[Path, ...]


def open_dumps(folder: Path, tensors: Collection[str]) -> Dumps:
    """The folder is the first sample's, or holds numbered folders such as `Result_0`."""
    if not folder.is_dir():
        raise InputError(f"--dump {folder} is not a folder. Give one of .npy or .raw files.")
    manifest = _manifest(folder / MANIFEST, tensors)
    names = _Names(tensors, manifest)
    found = (path for path in folder.rglob("*") if path.suffix.lower() in (".npy", ".raw"))
    files = sorted(path for path in found if path.is_file() and not path.name.startswith("._"))
    samples: dict[int, dict[str, Dump]] = defaultdict(dict)
    unmatched = []
    for path in files:
        relative = path.relative_to(folder).as_posix()
        sample, name = 0, names.of(relative)
        if name is None and (numbered := re.fullmatch(r"[^/]*?([0-9]{1,9})/(.+)", relative)):
            sample, name = int(numbered[1]), names.of(numbered[2])
        if name is None:
            unmatched.append(relative)
        elif name in samples[sample]:
            raise InputError(
                f"{samples[sample][name].path} and {path} both hold {name}. Remove one."
            )
        else:
            samples[sample][name] = Dump(
                path, Form(**manifest.get(EVERY, {}) | manifest.get(name, {}))
            )
    if not samples:
        raise InputError(
            f"{folder} holds no .npy or .raw file that is named after a tensor, such as "
            f"{listing(list(tensors)[-2:])}. Rename the files, or name them in {MANIFEST}."
        )
    dumped = {name for dumps in samples.values() for name in dumps}
    if absent := [name for name in manifest if name not in (*dumped, EVERY)]:
        raise InputError(f"{MANIFEST} lists {listing(absent)}, but {folder} has no such file.")
    return Dumps(folder, samples, tuple(unmatched), (*files, folder / MANIFEST))


class _Names:
    """Tools replace the slashes and dots in a name, escape them, or make folders of them."""

    def __init__(self, tensors: Collection[str], manifest: Mapping[str, Mapping[str, Any]]) -> None:
        self._listed = {entry["file"]: name for name, entry in manifest.items() if "file" in entry}
        self._alike = defaultdict(list)
        for name in tensors:
            if name not in self._listed.values():
                self._alike[_letters(name)].append(name)

    def of(self, file: str) -> str | None:
        if file in self._listed:
            return self._listed[file]
        stem = unquote(file.rpartition(".")[0])
        alike = self._alike.get(_letters(stem), [])
        if len(alike) > 1 and stem not in alike:
            raise InputError(
                f'{file} could hold any of {listing(alike)}. Name it as a "file" in {MANIFEST}.'
            )
        return stem if stem in alike else next(iter(alike), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _manifest(path: Path, tensors: Collection[str]) -> dict[str, dict[str, Any]]:
    try:
        table = json.loads(path.read_bytes(), object_pairs_hook=_once) if path.exists() else {}
        if not isinstance(table, dict) or not all(isinstance(e, dict) for e in table.values()):
            raise ValueError("it must hold an object for each tensor")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a manifest: {error}. Write JSON such as "
            '{"NAME": {"type": "uint8", "layout": "NHWC", "scale": 0.02, "zero_point": 128}}'
        ) from error
    if "file" in table.get(EVERY, {}):
        raise InputError(f'{path}: one file cannot hold every tensor. Take "file" out of "*".')
    for name in table:
        if name != EVERY and name not in tensors:
            raise InputError(
                f"{path}: both models have no float tensor {name!r}. "
                f"{suggestion(name, list(tensors))}"
            )
    return {
        name: {key: _value(key, value, f"{path}: {name}") for key, value in entry.items()}
        for name, entry in table.items()
    }


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"{max(keys, key=keys.count)} is given twice")
    return dict(pairs)


def _value(key: str, value: Any, where: str) -> Any:
    known = [field.name for field in fields(Form)]
    if key not in known:
        raise InputError(f"{where} has no key {key!r}. {suggestion(key, known)}")
    if key in ("type", "layout"):
        choices = _TYPES if key == "type" else _LAYOUTS
        if (word := str(value).strip().lower()) not in choices:
            raise InputError(
                f"{where}: {key} cannot be {value!r}. Choose from: {listing(choices)}."
            )
        return word
    if key == "file":
        return str(value).replace("\\", "/").removeprefix("./")
    least = 0 if key == "scale" else -math.inf
    if type(value) not in (int, float) or not least < value < math.inf:
        kind = "positive number" if key == "scale" else "number"
        raise InputError(f"{where}: {key} is {value!r}. Give one {kind}, without quotes.")
    return value
