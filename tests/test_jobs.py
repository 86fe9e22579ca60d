import json
import shutil
import sys
from pathlib import Path

import pytest

import quant_bisect
from fixtures import small
from quant_bisect.errors import InputError

SEARCH = ("recalibrate", "model.onnx", "--layers", "L1_mlp", "--evaluations", 24, "--seed", 3)


@pytest.fixture
def files(quantized):
    return quantized(small.transformer(2, width=32), samples=12)


def outcome(cli, *words, code=0):
    """The report without its times, and the files that were saved."""

    def timeless(found):
        return {key: value for key, value in found.items() if "seconds" not in key}

    for stale in (*Path().glob("out.*"), *Path().glob(".qbisect/*")):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    cli(*words, "--json", "out.json", "--quiet", code=code)
    report = json.loads(Path("out.json").read_text(), object_hook=timeless)
    return report, [path.read_bytes() for path in Path().glob("out.onnx")]


@pytest.mark.parametrize(
    "words",
    [
        ("trace", "model.onnx"),
        ("quantize", "model.onnx", "-o", "out.onnx", "--rounding"),
        (*SEARCH, "-o", "out.onnx"),
    ],
    ids=lambda words: words[0],
)
def test_jobs_do_not_change_the_result(files, cli, words):
    assert outcome(cli, *words, "--jobs", 1) == outcome(cli, *words, "--jobs", 5)


def test_absurd_jobs_are_refused(files):
    for jobs in (0, -1, 2.5, "4", 100_000):
        with pytest.raises(InputError, match=r"--jobs is .* from 1 to 256"):
            quant_bisect.trace(files.model, jobs=jobs)


def test_a_scheduler_is_refused_where_none_can_be_used(files, cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "quant_bisect.runtime.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    Path("model.engine").touch()

    def error(*words, address="tcp://127.0.0.1:0"):
        return cli(*words, "--scheduler", address, code=2).err

    assert "pip install dask" in error("trace", "model.onnx")
    assert "Give tcp://" in error("trace", "model.onnx", address=" ")
    assert "Leave out --provider" in error("trace", "model.onnx", "--provider", "cpu")
    assert "Leave out --scheduler" in error("gate", "model.onnx", "model.engine")
