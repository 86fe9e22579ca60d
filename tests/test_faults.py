"""What goes wrong around a command: each gives a clear message or a right result."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import quant_bisect as qb
from fixtures import small
from quant_bisect.graph.builder import Builder
from tests import oracle

COMMANDS = ["trace", "diagnose", "recalibrate", "fix", "quantize", "gate", "split"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and signals")
KILLED_AT_A_RENAME = """
import os, pathlib, signal, sys
from quant_bisect.graph import lowering, reading, recipe, storage
storage.SINGLE_FILE_BYTES, left, rename = 0, int(sys.argv[1]), pathlib.Path.replace
def replace(source, target):
    global left
    if target.parent == pathlib.Path() and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(source, target)
pathlib.Path.replace = replace
lowering.write(reading.read(pathlib.Path("new.onnx")), recipe.UNCHANGED, pathlib.Path("out.onnx"))
"""


def listed():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def python(*words, **options):
    environment = os.environ | {"PYTHONPATH": str(Path(qb.__file__).parents[1])}
    return subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment, **options
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_nan_in_a_sample(command, quantized, cli):
    quantized(small.transformer(1))
    samples = np.load("model.data.npz")["x"]
    samples[5, 2, 1] = np.nan
    np.savez("model.data.npz", x=samples)
    before = listed()
    assert "NaN" in cli(command, "model.onnx", code=2).err
    assert listed() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_float_model_that_gives_nan(command, quantized, cli):
    model = onnx.load(quantized(small.transformer(1)).model)
    shift = model.graph.initializer[-1]
    shift.CopyFrom(onnx.numpy_helper.from_array(np.full(16, np.nan, np.float32), shift.name))
    onnx.save(model, "model.onnx")
    before = set(Path().glob("*.onnx"))
    message = cli(command, "model.onnx", code=2).err
    assert "NaN" in message
    assert "model.onnx" in message
    assert set(Path().glob("*.onnx")) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_an_empty_tensor_among_the_samples(command):
    net = Builder(0)
    x = net.linear(net.input("x", [1, "tokens", 8]), 8, 16)
    for _ in range(2):
        x = net.op("Add", x, net.mlp(x, 16))
    onnx.save(model := net.finish(y=x), "model.onnx")
    feeds, empty = small.samples(model, 3), {"x": np.zeros((1, 0, 8), np.float32)}
    twin = qb.quantize("model.onnx", data=feeds, output="model.int8.onnx").output
    found = getattr(qb, command)("model.onnx", data=[empty, *feeds])
    if command == "trace":
        expected = oracle.output_cosine("model.onnx", twin, feeds)
        assert found.probes[-1].cosine == pytest.approx(expected, abs=1e-5)
    elif command == "gate":
        assert found.passed
    elif command == "diagnose":
        assert found.findings == ()
    elif command != "split":
        assert oracle.output_cosine("model.onnx", found.output, feeds) > 0.999
    with pytest.raises(qb.InputError, match="empty"):
        getattr(qb, command)("model.onnx", data=[empty])


@posix
def test_a_full_disk_leaves_the_old_file(quantized):
    import resource

    quantized(small.transformer())
    Path("model.fixed.onnx").write_bytes(b"an earlier result")
    before = listed()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = python("-B", "-m", "quant_bisect", "fix", "model.onnx", "--quiet", preexec_fn=limit)
    assert done.returncode == 2
    assert done.stderr.startswith("qbisect: error: Cannot write model.fixed.onnx: ")
    assert listed() == before


@posix
@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_never_leaves_a_graph_with_another_models_weights(renames):
    onnx.save(small.resnet(seed=1), "new.onnx")
    onnx.save(small.resnet(2), "out.onnx", save_as_external_data=True, location="out.onnx.data")
    assert python("-c", KILLED_AT_A_RENAME, str(renames)).returncode == -signal.SIGKILL
    assert not Path("out.onnx").exists()
    assert onnx.load("new.onnx") == small.resnet(seed=1)


@pytest.mark.parametrize("spoil", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_corrupt_cache_changes_no_result(spoil, quantized, cli):
    quantized(small.transformer(1)).twin.unlink()

    def results():
        table = cli("trace", "model.onnx").out
        cli("quantize", "model.onnx")
        return table, Path("model.quant.onnx").read_bytes()

    expected = results()
    for file in Path(".qbisect").iterdir():
        file.write_bytes(spoil(file.read_bytes()))
    assert "have one made by: qbisect trace" in cli("recalibrate", "model.onnx", code=2).err
    assert results() == expected


def test_a_cache_is_not_taken_for_another_model_of_the_same_name_size_and_time():
    feeds = small.samples(small.transformer(1), 8)
    for seed in (0, 1):
        onnx.save(small.transformer(1, seed=seed), "model.onnx")
        os.utime("model.onnx", (0, 0))
        with pytest.raises(qb.InputError, match="have one made by"):
            qb.gate("model.onnx", data=feeds)
        assert qb.trace("model.onnx", data=feeds).probes[-1].cosine > 0.99
        assert qb.quantize("model.onnx", data=feeds).score.cosine > 0.99


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr("quant_bisect.commands.twin.MOST_BYTES", 0)
    monkeypatch.setattr("quant_bisect.calib.cache.MOST_BYTES", 100_000)
    onnx.save(model := small.transformer(1), "model.onnx")
    for seed in range(6):
        last = qb.trace("model.onnx", data=(feeds := small.samples(model, 2, seed)))
        qb.quantize("model.onnx", data=feeds)
    assert last.subject.quantized.exists()
    assert len(list(Path(".qbisect").glob("twin-*"))) == 4
    assert 0 < sum(f.stat().st_size for f in Path(".qbisect").glob("statistics-*")) <= 100_000


def test_two_runs_in_one_folder_give_what_each_gives_alone():
    onnx.save(model := small.transformer(width=64), "model.onnx")
    sets = [[{"x": gain * feed["x"]} for feed in small.samples(model, 8)] for gain in (1, 30)]

    def run(feeds):
        traced = qb.trace("model.onnx", data=feeds)
        return traced.probes, qb.quantize("model.onnx", data=feeds).score

    alone = list(map(run, sets))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, sets * 2)) == alone * 2
    onnx.checker.check_model("model.quant.onnx")
    assert not [*Path().rglob("*.tmp"), *Path().glob(".qbisect-*")]
