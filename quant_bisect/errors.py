"""The one exception that callers need to know."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


class InputError(Exception):
    """Something the user gave cannot be used. The message states the cause and the remedy."""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message, cut short after `limit`."""
    rest = iter(names)
    shown = ", ".join(map(str, islice(rest, limit)))
    more = sum(1 for _ in rest)
    return f"{shown} and {more} more" if more else shown or "nothing"


def suggestion(word: str, known: Sequence[str]) -> str:
    near = get_close_matches(word.lower(), known, 1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {listing(known, 40)}."


def one_of(choices: Iterable[T], value: object, what: str) -> T:
    """The choice that equals `value`, such as the member of a string enum."""
    options = list(choices)
    for option in options:
        if option == value:
            return option
    raise InputError(f"{what} cannot be {value!r}. Choose from: {listing(options)}.")
