"""The real models of the benchmarks, with their samples and their tasks."""

import csv
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Model:
    hub: str
    data: str
    """The folder of its inputs: speech, images or text."""
    fit: int
    """How many samples calibrate it."""
    score: int
    task: str | None
    transformer: bool = True


MODELS = {
    "whisper-small": Model("openai/whisper-small", "speech", 10, 100, "whisper"),
    "whisper-tiny": Model("openai/whisper-tiny", "speech", 10, 100, "whisper"),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", "speech", 16, 100, "ctc"),
    "conformer": Model("facebook/wav2vec2-conformer-rope-large-960h-ft", "speech", 8, 24, "ctc"),
    "distilbert": Model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text", 32, 840, "top-1"
    ),
    "vit": Model("google/vit-base-patch16-224", "images", 32, 200, "top-1"),
    "resnet-50": Model("microsoft/resnet-50", "images", 32, 400, "top-1", transformer=False),
    "gpt2": Model("distilbert/distilgpt2", "text", 32, 100, None),
    "dinov2": Model("facebook/dinov2-small", "images", 32, 100, None),
    "resnet-18": Model("microsoft/resnet-18", "images", 32, 60, "top-1", transformer=False),
    "minilm-l12": Model("sentence-transformers/all-MiniLM-L12-v2", "text", 32, 100, None),
}


def exported(name, data, work):
    """The folder of the float model and all its samples, made if it is not there."""
    folder, model = work / name, MODELS[name]
    if not (folder / "model.onnx").exists():
        words = [model.hub, data / model.data, "-o", folder, "--samples", 1000]
        subprocess.run([sys.executable, "-m", "fixtures", *map(str, words)], check=True)
    return folder


def shuffled(folder):
    files = sorted((folder / "model.samples").iterdir())
    return [files[place] for place in np.random.default_rng(0).permutation(len(files))]


def linked(folder, files):
    """A folder of just these samples."""
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    for file in files:
        (folder / file.name).symlink_to(file.resolve())
    return folder


def labels(name, data):
    """By each sample's file name."""
    kind = MODELS[name].data
    file = {"speech": "transcripts.tsv", "images": "labels.tsv", "text": "sst2-dev.tsv"}[kind]
    with (data / kind / file).open(encoding="utf-8") as stream:
        rows = list(csv.reader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))
    if kind == "text":
        return {f"sst2-dev-{place:05d}": int(row[1]) for place, row in enumerate(rows[1:])}
    return {Path(key).stem: int(label) if kind == "images" else label for key, label in rows}
