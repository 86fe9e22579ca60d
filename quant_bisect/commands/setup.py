"""The options that every command shares: how samples are prepared, and where models run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from quant_bisect.data.processor import Prepare
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath
from quant_bisect.runtime.sessions import Runtime


class Shared(TypedDict, total=False):
    """The fields of `Setup`, as the keyword arguments of a command."""

    processor: StrPath | Prepare | None
    state: Mapping[str, str]
    custom_ops: Sequence[StrPath]
    threads: int | None
    jobs: int | None
    scheduler: str | None


@dataclass(frozen=True)
class Setup:
    processor: StrPath | Prepare | None = None
    """A name on Hugging Face or its folder, `file.py:function`, or a function."""
    state: Mapping[str, str] = field(default_factory=dict)
    """For each input that holds state, the output that is fed back into it."""
    custom_ops: Sequence[StrPath] = ()
    threads: int | None = None
    jobs: int | None = None
    scheduler: str | None = None

    @property
    def libraries(self) -> tuple[Path, ...]:
        one = isinstance(self.custom_ops, str | Path)
        return tuple(map(Path, [self.custom_ops] if one else self.custom_ops))  # type: ignore[arg-type]

    @property
    def flags(self) -> tuple[tuple[str, str], ...]:
        """Those without which another command would not see the same model and samples."""
        given = {
            "--processor": "" if callable(self.processor) else str(self.processor or ""),
            "--state": ",".join(f"{name}={output}" for name, output in self.state.items()),
            "--custom-ops": ",".join(map(str, self.libraries)),
        }
        return tuple((flag, value) for flag, value in given.items() if value)

    def runtime(self, provider: str | None = None) -> Runtime:
        if self.scheduler is None:
            return Runtime(self.threads, provider, lanes=self.jobs, libraries=self.libraries)
        if not (isinstance(self.scheduler, str) and self.scheduler.strip()):
            raise InputError(f"--scheduler is {self.scheduler!r}. Give tcp://HOST:PORT.")
        if provider is not None:
            raise InputError("Workers run on their CPUs. Leave out --provider or --scheduler.")
        try:
            from quant_bisect.runtime.cluster import Cluster
        except ImportError as error:
            raise InputError(
                f"--scheduler needs Dask ({error}). Run: pip install dask distributed"
            ) from error
        return Cluster(self.scheduler, self.threads, lanes=self.jobs, libraries=self.libraries)


PLAIN = Setup()
