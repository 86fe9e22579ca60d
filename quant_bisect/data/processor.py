"""What `--processor` names, which turns a file or a line of text into samples."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import getfile, isfunction
from pathlib import Path
from typing import Any

from quant_bisect.data import Feed, Piece
from quant_bisect.data.folders import Kind, kind_of
from quant_bisect.data.inputs import Input
from quant_bisect.data.pretrained import Pretrained
from quant_bisect.data.python import Named, conform_item, guarded, user_code
from quant_bisect.data.sentences import holds_sentences, sentences
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath

Prepare = Callable[[Any], Any]
"""From a `Path` or a line of text to a sample, or to a list or an iterator of them."""


@dataclass(frozen=True)
class Processor:
    given: str | Prepare

    @classmethod
    def of(cls, given: StrPath | Prepare | None) -> Processor | None:
        if not given:
            return None
        if callable(given):
            return cls(given)
        if (name := os.fspath(given).strip()).lower().endswith(".py"):
            raise InputError(f"--processor {name} names no function. Write {name}:FUNCTION.")
        return cls(name)

    @property
    def pretrained(self) -> bool:
        """Then each file or line is one sample."""
        return isinstance(self.given, str) and not self._named

    @property
    def files(self) -> tuple[Path, ...]:
        return (self._named.path,) if self._named else ()

    def feeds(self, files: Sequence[Path], inputs: Sequence[Input]) -> Iterator[Feed]:
        """The files are all of one kind. The processor is loaded now."""
        if not self.pretrained:
            return self._pieces(self._function, files, inputs)
        if (kind := kind_of(files[0])) is None:
            raise InputError(
                f"--processor {self.given} takes audio, images or text, and {files[0]} is none of "
                "them. Leave it out if the samples are prepared, or give FILE.py:FUNCTION."
            )
        tool = Pretrained.load(str(self.given), kind)
        return self._pieces(partial(tool.prepare, inputs=inputs), files, inputs)

    def items(self, files: Sequence[Path]) -> Iterator[tuple[Path | str, str, bool]]:
        """Each file or line, its place for a message, and whether it opens a text file. The user's
        own function gets a table whole, if it has no column of text."""
        for file in files:
            if kind_of(file) is Kind.TEXT and (self.pretrained or holds_sentences(file)):
                for index, line in enumerate(sentences(file)):
                    yield line, f"{file}, sample {index}", index == 0
            else:
                yield file, str(file), False

    @property
    def _named(self) -> Named | None:
        return Named.parse(self.given) if isinstance(self.given, str) else None

    @cached_property
    def _function(self) -> Any:
        return self._named.load() if self._named else self.given

    @property
    def _home(self) -> Path:
        """Where the function's failures are reported."""
        own = getfile(self.given) if isfunction(self.given) else "the processor"
        return self._named.path if self._named else Path(own)

    def _pieces(
        self, prepare: Prepare, files: Sequence[Path], inputs: Sequence[Input]
    ) -> Iterator[Feed]:
        for origin, (item, where, first) in enumerate(self.items(files)):
            with user_code(self._home, where):
                made = prepare(item)
            if made is None:
                raise InputError(f"The processor returned None for {where}. Return the sample.")
            several = isinstance(made, Iterator | list)
            starts = first or several
            for part in guarded(iter(made if several else [made]), self._home, where):
                for feed in conform_item(part, inputs, where):
                    yield Piece(feed, origin, starts=starts)
                    starts = False
