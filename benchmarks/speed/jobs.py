"""The models and the samples, and what each command is asked to do with them."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models import MODELS, exported, linked, shuffled
from benchmarks.timing import cost

COMMANDS = ["trace", "diagnose", "recalibrate", "fix", "quantize", "gate", "split", "build"]
TINY = "tiny-cnn"
MAKE_TINY = """
import sys, numpy, onnx
from fixtures import small
onnx.save(model := small.resnet(), f"{sys.argv[1]}/model.onnx")
for place, feed in enumerate(small.samples(model, 64)):
    numpy.savez(f"{sys.argv[1]}/model.samples/{place}.npz", **feed)
"""


@dataclass(frozen=True)
class Size:
    fit: int = 16
    """The samples of every job, and of its peer."""
    report: int = 8
    """Others, on which a saved file is checked."""
    evaluations: int = 30
    layers: str = "all"


SIZES = {
    TINY: Size(32, 16, 100),
    "resnet-18": Size(32, 16),
    "minilm-l12": Size(),
    "distilbert": Size(),
    "whisper-small": Size(3, 2, 10, "L7"),
}


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    folder: Path
    """It holds the samples and the twins."""

    @property
    def cnn(self):
        return self.name == TINY or not MODELS[self.name].transformer

    @property
    def data(self):
        return self.folder / "fit"

    @property
    def twin(self):
        """onnxruntime's default."""
        return self.folder / "ort.onnx"

    @property
    def symmetric(self):
        """One that TensorRT takes."""
        return self.folder / "symmetric.onnx"

    def job(self, command):
        """The models and the options, which are the same for the CLI and for the API."""
        size, pair = SIZES[self.name], [self.model, self.twin]
        saving = {"eval_data": self.folder / "report", "output": "output.onnx"}
        search = {"layers": size.layers, "evaluations": size.evaluations}
        models, options = {
            "recalibrate": (pair, saving | search),
            "fix": ([self.model], saving),
            "quantize": ([self.model], saving),
            "split": (pair, {"output": "halves"}),
            "build": ([self.symmetric], {"output": "output.engine", "backend": "rtx"}),
        }.get(command, (pair, {}))
        return models, {"data": self.data, **options}


def prepared(name, data, work):
    folder, size = work / "speed" / name, SIZES[name]
    folder.mkdir(parents=True, exist_ok=True)
    source = tiny(folder) if name == TINY else exported(name, data, work)
    files = shuffled(source)
    linked(folder / "fit", files[: size.fit])
    linked(folder / "report", files[size.fit :][: size.report])
    return Subject(name, source / "model.onnx", folder)


def tiny(folder):
    if not (folder / "model.onnx").exists():
        (folder / "model.samples").mkdir(exist_ok=True)
        cost(sys.executable, "-c", MAKE_TINY, folder)
    return folder
