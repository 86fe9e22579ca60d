"""`qbisect fix --recipe`: make a repaired model again, with no samples."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from quant_bisect.commands.blueprint import Stored, arrays_beside
from quant_bisect.commands.setup import Setup, Shared
from quant_bisect.commands.starting import Start
from quant_bisect.commands.subject import Subject, find_data
from quant_bisect.data.sources import Samples
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath, sha256, staged


@dataclass(frozen=True)
class ReplayResult:
    subject: Subject
    output: Path
    recipe: Path
    edits: int
    identical: bool
    """Whether it is, byte for byte, the model that the recipe was saved with."""
    next_command: str


def replay(
    model: StrPath,
    quantized: StrPath | None = None,
    *,
    recipe: StrPath,
    output: StrPath | None = None,
    data: str | None = None,
    **shared: Unpack[Shared],
) -> ReplayResult:
    """The models must be the files that `fix` was given. `data` is only for the next command."""
    file, setup = Path(recipe), Setup(**shared)
    stored = Stored.load(file)
    blueprint = stored.blueprint
    with (
        Start.open(model, quantized, minimal=blueprint.minimal) as start,
        replace(setup, scheduler=None).runtime() as runtime,
    ):
        subject = Subject.of(start.given, start.source, Samples([]), (), setup)
        path = subject.free_name("fixed") if output is None else Path(output)
        subject.check_output(path, file, arrays_beside(file))
        stored.check(start.source, file)
        graph = start.pair(blueprint).twin
        stored.check_names(graph, file)
        with staged(path) as draft:
            try:
                blueprint.write(graph, draft)
                if not (identical := sha256(draft) == stored.result_sha256):
                    runtime.open_file(draft)
            except (AttributeError, IndexError, InputError, TypeError, ValueError) as error:
                raise InputError(
                    f"The edits in {file} do not make a model ({error}). Undo your changes to it."
                ) from error
    source = data or (None if find_data(start.given) else "samples.npz")
    command = replace(subject, data=source).command("gate", quantized=path)
    return ReplayResult(subject, path, file, len(blueprint.recipe.edits), identical, command)
