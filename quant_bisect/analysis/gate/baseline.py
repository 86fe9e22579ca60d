"""A stored measurement of an accepted model, and what has changed since."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from quant_bisect.analysis.gate.limits import Check
from quant_bisect.errors import InputError
from quant_bisect.files import write_json
from quant_bisect.metrics.paired import paired_test

FORMAT = 1
KIND = "qbisect baseline"
MOST_SAMPLES = 500
INTEGER_SLACK = 0.01


@dataclass(frozen=True)
class Baseline:
    models: Mapping[str, str]
    """The hashes of the `float` and the `quantized` file."""
    environment: Mapping[str, str]
    data: str
    """One hash for the set of samples, in any order."""
    samples: int
    scored: str
    """What a loss is of: the task, and which outputs by position."""
    integer_share: float
    traced: Sequence[str]
    blocks: Mapping[str, float]
    """1 - cosine at each block, on the `traced` samples."""
    losses: Mapping[str, float]

    def save(self, path: Path) -> None:
        """A line for each figure, rounded and in a fixed order, so that a diff shows what moved."""
        losses = sorted(self.losses.items())[:MOST_SAMPLES]
        rounded = {"blocks": _rounded(self.blocks.items()), "losses": _rounded(losses)}
        write_json(path, {"kind": KIND, "format": FORMAT, **asdict(self), **rounded})

    @classmethod
    def load(cls, path: Path) -> Baseline:
        try:
            document = dict(json.loads(path.read_bytes()))
            if document.pop("kind") != KIND:
                raise KeyError(KIND)
            if (version := document.pop("format")) != FORMAT:
                raise InputError(f"{path} has format {version}, from a later qbisect. Upgrade it.")
            for key in ("models", "environment", "blocks", "losses"):
                convert = str if key in ("models", "environment") else float
                document[key] = {name: convert(value) for name, value in document[key].items()}
            document["traced"] = [str(name) for name in document["traced"]]
            document["integer_share"] = float(document["integer_share"])
            return cls(**document)
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. See --save-baseline."
            ) from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is not a qbisect baseline, or is damaged. Make one with --save-baseline."
            ) from error


def data_hash(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(set(fingerprints))).encode()).hexdigest()


def regressions(old: Baseline, new: Baseline, size: float) -> tuple[list[Check], int]:
    """The checks, and how many samples a sure sight of a `size`-fold loss needs if that is more
    than there are."""
    if new.data != old.data:
        raise InputError(
            f"The baseline was made on other data ({old.samples} samples, not {new.samples}). "
            "Give the same --data and --samples, or make a new one with --save-baseline."
        )
    if new.scored != old.scored:
        raise InputError(
            f"The baseline scored {old.scored}, and this run {new.scored}. "
            "Give the same --task, --pool, --outputs and --objective, or make a new one with "
            "--save-baseline."
        )
    shared = sorted(old.losses.keys() & new.losses.keys())
    before, after = (np.array([side.losses[key] for key in shared]) for side in (old, new))
    test = paired_test(before, after, size)
    detail = f"times the baseline's, on {len(shared)} samples"
    checks = [
        Check("loss", "baseline", test.ratio, test.limit, True, not test.regressed, detail),
        Check.at_least(
            "weights in integer kernels",
            "baseline",
            new.integer_share,
            max(0.0, old.integer_share - INTEGER_SLACK),
            f"was {old.integer_share:.1%}",
        ),
    ]
    return checks, test.needed if test.needed > len(shared) else 0


def differences(old: Baseline, new: Baseline) -> tuple[list[str], list[str]]:
    """Which models changed, and apart from that, what changed around them."""
    models = [name for name, value in new.models.items() if old.models.get(name) != value]
    environment = [
        f"{name} was {old.environment.get(name)} and is {value}"
        for name, value in new.environment.items()
        if old.environment.get(name) != value
    ]
    return models, environment


def first_new_damage(old: Baseline, new: Baseline) -> str | None:
    """The first block that is clearly worse than it was."""
    labels = [label for label in new.blocks if label in old.blocks]
    growth = [(new.blocks[label] + 1e-9) / (old.blocks[label] + 1e-9) for label in labels]
    least = max(1.1, max(growth, default=0) ** (1 / 3))
    return next((label for label, ratio in zip(labels, growth, strict=True) if ratio > least), None)


def _rounded(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {key: float(f"{value:.4g}") for key, value in items}
