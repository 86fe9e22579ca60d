"""Statistics on disk, by the content of the model, of the samples and of what was asked."""

import dataclasses
import hashlib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from quant_bisect.calib.statistics import Channels, Statistics
from quant_bisect.data import Feed
from quant_bisect.data.split import fingerprint
from quant_bisect.errors import InputError
from quant_bisect.files import atomic, sha256, trim
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Graph
from quant_bisect.metrics import Array
from quant_bisect.metrics.histogram import Counts

MOST_BYTES = 2 * 2**30
_ARRAYS = ("low", "high", "total", "squares", "count", "tokens", "filled")


class StatisticsCache:
    """A file that cannot be read or written is as if it were not there."""

    def __init__(self, folder: Path, graph: Graph, feeds: Iterable[Feed]) -> None:
        files, samples = [*map(sha256, graph.storage.files)], [*map(fingerprint, feeds)]
        self._folder, self._identity = folder, (version("qbisect"), files, samples)

    def load(self, key: object) -> Statistics | None:
        errors = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)
        with suppress(*errors), np.load(path := self._path(key), allow_pickle=False) as arrays:
            statistics = _unpack(arrays)
            path.touch()
            return statistics
        return None

    def store(self, key: object, statistics: Statistics) -> None:
        """The least recently used go, once there are too many."""
        with suppress(InputError, OSError):
            with atomic(self._path(key)) as stream:
                np.savez(stream, allow_pickle=False, **dict(_pack(statistics)))
            trim(self._folder, "statistics-*.npz", MOST_BYTES)

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256()
        for part in _parts((self._identity, key)):
            digest.update(part + b"\0")
        return self._folder / f"statistics-{digest.hexdigest()[:16]}.npz"


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Layer):
        value = value.name
    elif dataclasses.is_dataclass(value):
        value = [type(value).__name__, *(getattr(value, f.name) for f in dataclasses.fields(value))]
    elif isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item)
    else:
        yield value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()


def _pack(statistics: Statistics) -> Iterator[tuple[str, Array]]:
    yield "samples", np.array(statistics.samples)
    yield "tensors", np.array(list(statistics.channels), str)
    yield "sources", np.array(list(statistics.rows), str)
    for place, seen in enumerate(statistics.channels.values()):
        yield from ((f"{place}.{name}", np.asarray(getattr(seen, name))) for name in _ARRAYS)
        if seen.counts:
            yield f"{place}.counts", np.stack([seen.counts.bins, seen.counts.counts])
    for place, rows in enumerate(statistics.rows.values()):
        yield f"{place}.rows", np.concatenate(rows).view(np.uint16)


def _unpack(arrays: Mapping[str, Array]) -> Statistics:
    channels = {}
    for place, name in enumerate(arrays["tensors"].tolist()):
        low, high, total, squares, count, tokens, filled = (arrays[f"{place}.{n}"] for n in _ARRAYS)
        counts = Counts(*arrays[key]) if (key := f"{place}.counts") in arrays else None
        channels[name] = Channels(
            low, high, total, squares, int(count), tokens, bool(filled), counts
        )
    sources = enumerate(arrays["sources"].tolist())
    rows = {name: [arrays[f"{place}.rows"].view(bfloat16)] for place, name in sources}
    return Statistics(channels, rows, int(arrays["samples"]))
