"""Work out which models and which data a command is about."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from quant_bisect.commands import WORKDIR
from quant_bisect.commands.criterion import UNLABELLED, Criterion
from quant_bisect.commands.feedback import with_state
from quant_bisect.commands.setup import Setup
from quant_bisect.data.processor import Processor
from quant_bisect.data.sources import Data, Samples, data_beside, open_samples
from quant_bisect.data.state import Feedback
from quant_bisect.errors import InputError, listing
from quant_bisect.files import StrPath, check_output, digest, newest_first, sha256
from quant_bisect.graph.model import Graph
from quant_bisect.graph.reading import read
from quant_bisect.graph.storage import weights_file
from quant_bisect.targets.tensorrt_rules import violations

_WITHOUT_OBJECTIVE = ("trace", "split")


@dataclass(frozen=True)
class Subject:
    """What a result is about, in the terms that another command takes."""

    model: Path
    quantized: Path
    data: str | None
    """None for synthetic input, and for an iterable given to the API."""
    outputs: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """Every file that was read."""
    flags: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Those of the setup."""
    judging: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The flags of the objective, for the commands that have one."""

    @classmethod
    def of(
        cls,
        reference: Graph,
        twin: Graph,
        samples: Samples,
        outputs: Sequence[str],
        setup: Setup,
        criterion: Criterion = UNLABELLED,
    ) -> "Subject":
        files = (*reference.storage.files, *twin.storage.files, *samples.files, *criterion.files)
        return cls(
            reference.path,
            twin.path,
            samples.source,
            tuple(outputs),
            files,
            setup.flags,
            criterion.options,
        )

    def command(self, name: str, *options: str, quantized: Path | None = None) -> str:
        """A command line on the same models and data, ready to paste."""
        models = dict.fromkeys([self.model, quantized or self.quantized])
        words = ["qbisect", name, *map(path_argument, models)]
        if self.data and Path(self.data) != data_beside(self.model):
            words += ["--data", path_argument(self.data)]
        if self.outputs:
            words += ["--outputs", ",".join(self.outputs)]
        words += _words(self.flags + self.judging * (name not in _WITHOUT_OBJECTIVE))
        return shlex.join([*words, *options])

    def free_name(self, word: str) -> Path:
        """`model.word.onnx`, or with the next number if that is an input."""
        names = (self.model.with_suffix(f".{word}{n if n > 1 else ''}.onnx") for n in count(1))
        return next(path for path in names if path.resolve() not in self.files)

    def check_output(self, model: Path, *other_inputs: Path) -> None:
        check_output(model, [*self.files, *other_inputs], ".onnx")
        check_output(weights_file(model), self.files, ".data")

    def towards_engine(self, quantized: Graph) -> str:
        """The command that builds this file, or that first makes it fit for TensorRT. A file that
        cannot get there is given a baseline."""
        if quantized.integer_operators or not quantized.activations:
            return self.command(
                "gate", "--save-baseline", "baseline.json", quantized=quantized.path
            )
        if violations(quantized):
            return self.command("recalibrate", "--target", "tensorrt", quantized=quantized.path)
        dynamic = any(spec.dynamic for spec in quantized.inputs)
        data = _words([("--data", self.data), *self.flags]) if dynamic and self.data else []
        return shlex.join(["qbisect", "build", path_argument(quantized.path), *data])


def blind_spots(reference: Graph, twin: Graph | None) -> list[str]:
    """Notices of what a comparison of these two cannot show."""
    notices = []
    if twin is reference and reference.quantized:
        notices.append(
            f"{reference.path} is itself quantized. The reference is this graph with its "
            "activation quantizers off, so weight error cannot be seen. Give the float model first "
            "to see it."
        )
    if sealed := (twin or reference).sealed:
        names = listing((f"{node.name} ({node.op})" for node in sealed), 6)
        notices.append(
            f"The layers and quantizers inside {names} were left out. Only the results of "
            "these operators are seen, and nothing inside them is edited."
        )
    return notices


def _words(flags: Iterable[tuple[str, str]]) -> Iterator[str]:
    for flag, value in flags:
        yield from [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def path_argument(path: StrPath) -> str:
    """The path, written so that it cannot be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def open_models(
    model: StrPath, quantized: StrPath | None, *, branches: bool = True
) -> tuple[Graph, Graph | None]:
    """The reference and its twin, which is the same graph if only a quantized file was given."""
    reference = read(Path(model), branches=branches)
    if quantized is None and reference.quantized:
        return reference, reference
    path = twin_beside(reference.path) if quantized is None else Path(quantized)
    if quantized is None and not path.exists():
        return reference, None
    twin = read(path, branches=branches)
    if reference.quantized and not twin.quantized:
        swapped = shlex.join(map(path_argument, [twin.path, reference.path]))
        raise InputError(
            f"{reference.path} is quantized and {twin.path} is not. "
            f"The float model comes first: {swapped}"
        )
    return reference, twin


def open_pair(
    model: StrPath, quantized: StrPath | None, workdir: Path = WORKDIR
) -> tuple[Graph, Graph]:
    """For commands that make no twin themselves, but take the one that `trace` made."""
    reference, twin = open_models(model, quantized)
    if twin is None and (made := newest_first(workdir, f"{own_twins(reference)}*.onnx")):
        with suppress(InputError):
            twin = read(made[0])
    if twin is None:
        command = shlex.join(["qbisect", "trace", path_argument(reference.path)])
        raise InputError(
            f"{reference.path} is not quantized, and {twin_beside(reference.path)} does not exist. "
            f"Give the quantized file as a second argument, or have one made by: {command}"
        )
    return reference, twin


def twin_beside(model: Path) -> Path:
    return model.with_suffix(".int8.onnx")


def own_twins(model: Graph) -> str:
    """How the names begin of the twins that qbisect makes for a model with this content."""
    return f"twin-{digest(*map(sha256, model.storage.files))[:8]}"


def float_beside(quantized: Path) -> Path:
    """`model.onnx`, for `model.int8.onnx` or `model.recal.onnx`."""
    return quantized.with_name(Path(quantized.stem).stem + quantized.suffix)


def find_data(graph: Graph) -> Path | None:
    """Beside the model or, for a quantized one, beside the float model that it is named after."""
    return data_beside(graph.path) or (
        data_beside(float_beside(graph.path)) if graph.quantized else None
    )


def find_samples(
    reference: Graph,
    data: Data | None,
    limit: int | None,
    setup: Setup,
    criterion: Criterion | None = None,
) -> Samples | None:
    """The data that was given, or else what lies beside the model. A `criterion` adds labels."""
    if limit is not None and limit < 1:
        raise InputError(f"The number of samples must be at least 1, not {limit}.")
    feedback = Feedback.of(setup.state, reference.inputs, reference.outputs)
    source = find_data(reference) if data is None else data
    if source is None:
        return None
    opened = criterion.samples if criterion else open_samples
    samples = opened(source, feedback.inputs, Processor.of(setup.processor))
    return with_state(samples, feedback, reference.path, setup).first(limit)
