"""Feed a model's outputs back as its inputs, from each sample to the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from quant_bisect.data import LABELS, Feed, Piece
from quant_bisect.data.inputs import Input
from quant_bisect.data.split import fingerprint
from quant_bisect.errors import InputError, suggestion
from quant_bisect.metrics import Array

Run = Callable[[Feed], Mapping[str, Array]]
"""From a feed to outputs by name."""


class Step(dict[str, Array]):
    """A whole feed of a stateful model."""

    def __init__(self, feed: Feed, carried: Mapping[str, str], history: str) -> None:
        super().__init__(feed)
        self.carried = carried
        """The inputs that came from the sample before, each with its output."""
        self.history = history
        """A fingerprint of the data that led here, which no model's rounding changes."""


@dataclass(frozen=True)
class Feedback:
    inputs: Sequence[Input]
    """All of the model's, of which the data may leave out those that hold state."""
    outputs: Mapping[str, str]
    """For each of those, where it comes from."""

    @classmethod
    def of(
        cls, state: Mapping[str, str], inputs: Sequence[Input], outputs: Sequence[str]
    ) -> "Feedback":
        names = [spec.name for spec in inputs]
        for ours, theirs in state.items():
            if ours in outputs and theirs in names and ours not in names:
                raise InputError(f"--state takes INPUT=OUTPUT. Write {theirs}={ours}.")
            for name, known, what in ((ours, names, "input"), (theirs, outputs, "output")):
                if name not in known:
                    raise InputError(
                        f"--state: the model has no {what} {name!r}. {suggestion(name, known)}"
                    )
        return cls([replace(spec, state=spec.name in state) for spec in inputs], state)

    def steps(self, feeds: Iterable[Feed], run: Run) -> Iterator[Step]:
        """A sample is run only when the next one needs its outputs."""
        last: Step | None = None
        zeros: Feed = {}
        for index, feed in enumerate(feeds):
            missing = [spec for spec in self.inputs if spec.name not in feed]
            carried, before = {}, ""
            if last is None or not missing or (isinstance(feed, Piece) and feed.starts):
                if any(spec.name not in zeros for spec in missing):
                    zeros = _zeros(missing, feed, self.outputs, run)
                state = zeros
            else:
                carried = {spec.name: self.outputs[spec.name] for spec in missing}
                state, before = self._next(missing, run(last), index), last.history
            whole = {**state, **feed}
            ordered = {spec.name: whole[spec.name] for spec in self.inputs}
            label = {LABELS: feed[LABELS]} if LABELS in feed else {}
            history = sha256(f"{before}{fingerprint(feed)}".encode()).hexdigest()[:16]
            yield (last := Step(ordered | label, carried, history))

    def _next(self, specs: Sequence[Input], made: Mapping[str, Array], index: int) -> Feed:
        state = {}
        for spec in specs:
            value = np.asarray(made[output := self.outputs[spec.name]])
            if not spec.accepts(value.shape):
                raise InputError(
                    f"--state: the output {output} is {list(value.shape)}, which does not fit the "
                    f"input {spec}. Name the output that holds its next value."
                )
            state[spec.name] = spec.cast(value, f"The float model's state for sample {index}")
        return state


def _zeros(specs: Sequence[Input], feed: Feed, outputs: Mapping[str, str], run: Run) -> Feed:
    """A dynamic axis is 1, unless it is the past of a cache. The model shows which it is: the
    output has grown along it, or the model runs only if it is empty."""

    def zeros(empty: Callable[[Input, int], bool]) -> Feed:
        return {
            spec.name: np.zeros(
                [size or int(not empty(spec, axis)) for axis, size in enumerate(spec.shape or ())],
                spec.dtype,
            )
            for spec in specs
        }

    def grown(spec: Input, axis: int) -> bool:
        return np.shape(made[outputs[spec.name]])[axis : axis + 1] > (1,)

    def last(spec: Input, axis: int) -> bool:
        return axis > 0 and None not in (spec.shape or ())[axis + 1 :]

    if shapeless := [spec for spec in specs if spec.shape is None]:
        raise InputError(
            f"--state: the model does not declare the shape of {shapeless[0].name}. "
            "Give its first value in the first sample of each file."
        )
    single = zeros(lambda *_: False)
    try:
        made, empty = run({**single, **feed}), grown
    except InputError:
        empty = last
    with suppress(InputError):
        run({**zeros(empty), **feed})
        return zeros(empty)
    return single
