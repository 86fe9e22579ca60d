import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

from fixtures import small
from fixtures.peer import quantize_with_ort
from quant_bisect.cli import main

SHARED = Path(os.environ.get("QBISECT_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_real_models.py")


@dataclass
class Files:
    model: Path
    twin: Path
    feeds: list

    def edit_twin(self, change, *args):
        onnx.save(change(onnx.load(self.twin), *args), self.twin)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def quantized(tmp_path):
    """Saves a model, its twin by onnxruntime's quantizer, and other samples beside them."""

    def make(proto, samples=8, **options):
        model = tmp_path / "model.onnx"
        onnx.save(proto, model)
        calibration = small.samples(proto, 16, seed=1)
        twin = quantize_with_ort(model, tmp_path / "model.int8.onnx", calibration, **options)
        feeds = small.samples(proto, samples, seed=2)
        stacked = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        np.savez(tmp_path / "model.data.npz", **stacked)
        return Files(model, twin, feeds)

    return make


@pytest.fixture
def cli(capsys):
    """Runs a command line, checks its exit code, and returns stdout and stderr."""

    def run(*words, code=0):
        capsys.readouterr()
        status = main([str(word) for word in words])
        captured = capsys.readouterr()
        assert status == code, captured.err
        return captured

    return run


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the measurement data; set QBISECT_DATA")
    return SHARED
