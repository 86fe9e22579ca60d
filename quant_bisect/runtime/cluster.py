"""A runtime that spreads samples and candidates over a Dask cluster."""

from __future__ import annotations

import logging
import pickle
import secrets
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import dask.config
from distributed import Client, KilledWorker, WorkerPlugin
from distributed.versions import VersionMismatchWarning

from quant_bisect.errors import InputError
from quant_bisect.runtime.packing import Packed, Packer
from quant_bisect.runtime.sessions import R, Runtime, T
from quant_bisect.runtime.worker import Piece, Task, Visit, check_versions, versions

CONNECT_SECONDS = 5.0
VACANT_SECONDS = 15.0
"""How long a cluster may be without workers, as it is while one restarts."""
PIECE_BYTES = 2**26
_POLL_SECONDS = 0.25
_ATTEMPTS = 3


class Cluster(Runtime):
    """`spread` runs on the workers, and all else on this machine. Dask repeats what a worker loses,
    and a result does not depend on which one gave it."""

    remote = True

    def __init__(
        self,
        address: str,
        threads: int | None = None,
        *,
        lanes: int | None = None,
        libraries: Sequence[Path] = (),
    ) -> None:
        super().__init__(threads, lanes=lanes, libraries=libraries)
        self._address, self._name = address, f"qbisect-{secrets.token_hex(8)}"
        self._plugins: defaultdict[str, list[str]] = defaultdict(list)
        """By file, the names that its pieces are registered under."""
        self._packer = Packer(self._send)
        with ExitStack() as stack:
            stack.enter_context(_hushed())
            self._client = _connect(address)
            stack.callback(self._leave)
            self._executor = self._client.get_executor(pure=False)
            self._arrive(libraries)
            self._closing = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def width(self) -> int:
        deadline = time.monotonic() + VACANT_SECONDS
        while True:
            with self._connected():
                if threads := sum(self._client.nthreads().values()):
                    return int(threads)
            if time.monotonic() > deadline:
                raise InputError(
                    f"The scheduler at {self._address} has had no workers for "
                    f"{VACANT_SECONDS:g} s. Start some with: dask worker {self._address}"
                )
            time.sleep(_POLL_SECONDS)

    def spread(
        self, work: Callable[[T], R], items: Iterable[T], resident: Iterable[object] = ()
    ) -> Iterator[R]:
        while self._packer.spent:
            self._recall(self._packer.spent.pop())
        packed, ahead = self._packer.share(work, [*resident]), 2 * self.width()
        pending: deque[tuple[Future[bytes], Packed]] = deque()
        try:
            for item in map(self._packer.pack, items):
                task = pickle.dumps(Task(self._name, packed.data, item.data))
                with self._connected():
                    pending.append((self._executor.submit(pickle.loads, task), item))
                if len(pending) > ahead:
                    yield self._next(pending, packed)
            while pending:
                yield self._next(pending, packed)
        finally:
            for future, _ in pending if self._running else ():
                future.cancel()

    @property
    def _running(self) -> bool:
        return bool(self._client.status == "running")

    def _next(self, pending: deque[tuple[Future[bytes], Packed]], work: Packed) -> Any:
        while not wait([pending[0][0]], _POLL_SECONDS).done:
            self.width()
        try:
            result, steps = pickle.loads(pending.popleft()[0].result())
        except CancelledError as error:
            raise self._lost() from error
        except KilledWorker as error:
            raise InputError(
                f"Every worker that took one of the tasks died, the last at "
                f"{error.last_worker.address}. Give them more memory, or fewer threads each."
            ) from error
        if steps:
            work.progress.advance(steps)
        return result

    def _arrive(self, libraries: Sequence[Path]) -> None:
        with self._connected():
            dask_version = self._client.get_versions()["scheduler"]["packages"]["distributed"]
        check_versions(f"The scheduler {self._address}", {"distributed": dask_version}, versions())
        self.width()
        with self._connected():
            found = self._client.run(versions, on_error="return")
        for address, theirs in found.items():
            if isinstance(theirs, dict):
                check_versions(f"The worker {address}", theirs, versions())
            elif not isinstance(theirs, OSError):
                raise InputError(
                    f"The worker {address} cannot import qbisect: {theirs}. "
                    f"Install qbisect {versions()['qbisect']} on every worker."
                )
        names = [f"library-{place}/{path.name}" for place, path in enumerate(libraries)]
        self._register("", Visit(self._name, versions(), names), lambda: self._name)
        for name, path in zip(names, libraries, strict=True):
            with path.open("rb") as stream:
                self._send(name, stream)

    def _send(self, file: str, stream: BinaryIO) -> None:
        """A piece never takes the name of an earlier attempt, whose removal deletes the file."""
        offset = 0
        while (data := stream.read(PIECE_BYTES)) or not offset:
            piece = Piece(self._name, file, offset, data)
            self._register(file, piece, lambda: f"{self._name}-{secrets.token_hex(8)}")
            offset += PIECE_BYTES

    def _register(self, file: str, plugin: WorkerPlugin, naming: Callable[[], str]) -> None:
        """It fails if a worker dies meanwhile. On a helper thread, Ctrl-C cannot cut it short."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            self._plugins[file].append(name := naming())
            with self._connected(), suppress(*[OSError] if attempts_left else []):
                self._helpers.submit(self._client.register_plugin, plugin, name).result()
                return

    def _recall(self, file: str) -> None:
        """The scheduler forgets a plugin even if a worker fails to."""
        for name in self._plugins.pop(file, ()):
            if self._running:
                with suppress(OSError, KeyError, ValueError):
                    self._client.unregister_worker_plugin(name)

    def _leave(self) -> None:
        super().__exit__()
        try:
            for file in reversed([*self._plugins]):
                self._recall(file)
        finally:
            with suppress(OSError):
                self._client.close()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if not self._running:
            raise self._lost()
        try:
            yield
        except Exception as error:
            if self._running and not isinstance(error, OSError):
                raise
            raise self._lost() from error

    def _lost(self) -> InputError:
        return InputError(
            f"The connection to the cluster at {self._address} was lost. Check its scheduler, "
            "and run the command again."
        )


@contextmanager
def _hushed() -> Iterator[None]:
    """Dask would warn of each large sample, and log a traceback for a lost connection."""
    logger = logging.getLogger("distributed.client")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            yield
    finally:
        logger.setLevel(level)


def _connect(address: str) -> Any:
    """A client that fails to start must be closed too, or it holds up Python's exit."""
    client = Client.__new__(Client)
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
            client.__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        with suppress(Exception):
            client.close()
        raise InputError(
            f"Cannot use a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            f"Start `dask scheduler` from distributed {versions()['distributed']}, and give the "
            "address that it prints, such as tcp://HOST:8786."
        ) from error
    return client
