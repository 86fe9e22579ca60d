"""All that it takes to make a model again, and the two files that keep it."""

from __future__ import annotations

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant_bisect.commands.subject import Subject
from quant_bisect.data.inputs import Shape
from quant_bisect.data.text import read_text
from quant_bisect.errors import InputError, listing
from quant_bisect.files import atomic, check_output, sha256, write_json
from quant_bisect.graph import recipe_file
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph
from quant_bisect.graph.preparing import with_norms_folded, with_opset, with_shapes
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.targets import Target
from quant_bisect.targets.half import to_half

FORMAT = 1


@dataclass(frozen=True)
class Blueprint:
    target: Target
    minimal: bool = False
    """Whether the edits are to the user's quantized file, and not to the float model."""
    opset: int = 1
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    recipe: Recipe = UNCHANGED
    fitted_on: Sequence[str] = ()
    fp32_nodes: Sequence[str] | None = None
    """If the float part is made FP16, the nodes that are not."""

    def prepared(self, graph: Graph) -> Graph:
        return with_shapes(with_norms_folded(with_opset(graph, self.opset)), self.shapes)

    def write(self, prepared: Graph, path: Path) -> None:
        if self.fp32_nodes is None:
            write(prepared, self.recipe, path, fitted_on=self.fitted_on)
            return
        with tempfile.TemporaryDirectory() as folder:
            write(prepared, self.recipe, draft := Path(folder, path.name), fitted_on=self.fitted_on)
            to_half(draft, path, self.fp32_nodes)

    def save(self, source: Graph, model: Path) -> None:
        """Beside the `model` that it made from `source`."""
        edits, arrays = recipe_file.to_json(self.recipe)
        path = recipe_beside(model)
        with atomic(arrays_beside(path)) as stream:
            np.savez(stream, allow_pickle=False, **arrays)
        document = {
            "format": FORMAT,
            "source_sha256": _digest(source),
            "arrays_sha256": sha256(arrays_beside(path)),
            "result_sha256": sha256(model),
            **{name: value for name, value in vars(self).items() if name != "recipe"},
            "edits": edits,
        }
        write_json(path, document)


@dataclass(frozen=True)
class Stored:
    blueprint: Blueprint
    source_sha256: str
    result_sha256: str

    @classmethod
    def load(cls, path: Path) -> Stored:
        sidecar = arrays_beside(path)
        try:
            found = json.loads(read_text(path, "recipe"))
            if found["format"] > FORMAT:
                raise InputError(f"{path} is from a later version of qbisect. Upgrade it.")
            edits = found["edits"]
            if not (sidecar.is_file() and sha256(sidecar) == found["arrays_sha256"]):
                raise InputError(
                    f"{path} needs the {sidecar.name} that was saved with it, beside it."
                )
            with np.load(sidecar, allow_pickle=False) as arrays:
                recipe = recipe_file.from_json(edits, arrays)
            blueprint = Blueprint(
                Target(found["target"]),
                bool(found["minimal"]),
                int(found["opset"]),
                {name: tuple(map(int, shape)) for name, shape in found["shapes"].items()},
                recipe,
                list(found["fitted_on"]),
                found["fp32_nodes"],
            )
            return cls(blueprint, found["source_sha256"], found["result_sha256"])
        except (AttributeError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is not a whole recipe ({type(error).__name__}: {error}). "
                "Give the .recipe.json file that `fix` saved beside a model."
            ) from error

    def check(self, source: Graph, path: Path) -> None:
        if _digest(source) != self.source_sha256:
            files = "float model and quantized file" if self.blueprint.minimal else "model"
            raise InputError(
                f"{path} was made for another file than {source.path}, and holds its weights. "
                f"Give the same {files}, or run `qbisect fix` without --recipe."
            )

    def check_names(self, prepared: Graph, path: Path) -> None:
        known = {*prepared.producer, *prepared.readers, *prepared.quantizers}
        if unknown := {str(edit.name) for edit in self.blueprint.recipe.edits} - known:
            raise InputError(f"{path} edits {listing(sorted(unknown))}, which the model lacks.")


def check_outputs(subject: Subject, model: Path, other_inputs: Sequence[Path]) -> None:
    subject.check_output(model, *other_inputs)
    inputs = [*subject.files, *other_inputs]
    check_output(recipe_beside(model), inputs, ".json")
    check_output(arrays_beside(recipe_beside(model)), inputs, ".npz")


def recipe_beside(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.onnx')}.recipe.json")


def arrays_beside(recipe: Path) -> Path:
    return recipe.with_suffix(".npz")


def _digest(graph: Graph) -> str:
    """A single file's own, so that `sha256sum` shows it."""
    first, *others = map(sha256, graph.storage.files)
    return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first
