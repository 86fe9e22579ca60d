"""A CTC model's tokens, from a `vocab.json` or a text file."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from quant_bisect.data.text import read_text
from quant_bisect.errors import InputError
from quant_bisect.metrics.speech import Vocabulary

_DELIMITERS = ("\u2581", "|", "<space>", " ")
_SPECIAL = r"<.+>|\[.+\]"


def read_vocabulary(path: Path, blank: str | int | None, delimiter: str | None) -> Vocabulary:
    """Tokens in brackets, such as `<pad>` and `[UNK]`, write nothing, so any may be the blank."""
    tokens = _tokens(path)
    if delimiter is not None and not (delimiter and any(delimiter in token for token in tokens)):
        raise InputError(f"No token of {path} holds {delimiter!r}. Correct --word-delimiter.")
    usual = (mark for mark in _DELIMITERS if any(token.startswith(mark) for token in tokens))
    space = delimiter or next(usual, " ")
    spaced = (token.replace(space, " ") for token in tokens)
    spellings = ["" if re.fullmatch(_SPECIAL, token) else token for token in spaced]
    if blank is not None:
        place = _place(str(blank), tokens, path)
        spellings[place : place + 1] = [""]
    return Vocabulary(spellings)


def _place(blank: str, tokens: list[str], path: Path) -> int:
    """A number is an index, which may be that of a last class beyond the tokens."""
    if blank.isdecimal() and int(blank) <= len(tokens):
        return int(blank)
    if blank not in tokens:
        raise InputError(f"{path} has no token {blank!r}. Give --blank a token or its index.")
    return tokens.index(blank)


def _tokens(path: Path) -> list[str]:
    text = read_text(path, "vocabulary")
    tokens = _from_json(text, path) if path.suffix.lower() == ".json" else _from_lines(text, path)
    if len(tokens) < 2:
        raise InputError(f"{path} holds no list of tokens. Give one on each line, or a vocab.json.")
    return tokens


def _from_json(text: str, path: Path) -> list[str]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Save it again.") from error
    if isinstance(document, list) and all(isinstance(token, str) for token in document):
        return document
    if isinstance(document, dict) and all(isinstance(index, int) for index in document.values()):
        return _in_order(document.items(), path)
    raise InputError(
        f'{path} is not a vocabulary. Give {{"token": index, ...}}, or a list of the tokens.'
    )


def _from_lines(text: str, path: Path) -> list[str]:
    """A token on each line, or a token and its index. A line of spaces is the space, unless it
    trails a list that has one."""
    spaced = any(line.startswith(_DELIMITERS) for line in text.rstrip().split("\n"))
    lines = text.rstrip(None if spaced else "\n").split("\n")
    indexed = [re.fullmatch(r"(.*)[ \t]([0-9]{1,9})\s*", line) for line in lines if line.strip()]
    if all(indexed):
        return _in_order(((m[1].strip() or " ", int(m[2])) for m in indexed if m), path)
    if "" in lines:
        raise InputError(
            f"{path}: line {lines.index('') + 1} is empty, and a token's line is its index. "
            "Remove the line or, if it is the blank, write <blank>."
        )
    return [line.strip() or " " for line in lines]


def _in_order(indexed: Iterable[tuple[str, int]], path: Path) -> list[str]:
    ranked = sorted(indexed, key=lambda entry: entry[1])
    for place, (token, index) in enumerate(ranked):
        if index != place:
            raise InputError(
                f"{path} has {token!r} at {index}, where {place} was due. "
                "Number the tokens from 0, as the model's classes are."
            )
    return [token for token, _ in ranked]
