import hashlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from fixtures import small
from tests import oracle


def next_command(output):
    return shlex.split(output.splitlines()[-1].partition(": qbisect ")[2])


def test_the_demo_folder_runs_as_typed(cli, monkeypatch):
    story = cli("demo", "-o", "my demo").out
    assert story.index("cliff at L7_attn") < story.index("data-mismatch") < story.index("PASSED")
    monkeypatch.chdir("my demo")
    table = cli("trace", "model.onnx").out
    assert "cliff at L7_attn" in table
    assert max(map(len, table.splitlines())) <= 80
    assert "\x1b" not in table
    assert "from the last trace" in cli("recalibrate", "--layers", "L7").out
    feeds = [{"features": row[None]} for row in np.load("model.data.npz")["features"][:4]]
    assert oracle.output_cosine("model.onnx", "model.int8.onnx", feeds) < 0.7
    assert oracle.output_cosine("model.onnx", "model.recal.onnx", feeds) > 0.99


def test_the_demo_replaces_nobodys_model(cli):
    Path("model.onnx").write_bytes(b"precious")
    assert "not the demo's" in cli("demo", "-o", ".", code=2).err
    assert Path("model.onnx").read_bytes() == b"precious"


def test_json(cli, quantized):
    files = quantized(small.resnet())
    cli("trace", "model.onnx", "--json", "out/trace.json")
    document = json.loads(Path("out/trace.json").read_text())
    assert (document["format"], document["cliff"], document["synthetic"]) == (1, None, False)
    assert {"label", "tensor", "cosine"} <= document["probes"][0].keys()
    assert document["sha256"]["model.onnx"] == hashlib.sha256(files.model.read_bytes()).hexdigest()
    cli("recalibrate", "--evaluations", "0", "--json", "out/recalibrate.json")
    assert json.loads(Path("out/recalibrate.json").read_text())["stages"][0]["step"] == "before"


def test_the_next_command_runs_as_printed(cli, quantized):
    quantized(small.plain_cnn())
    Path("model.data.npz").rename("it's [my] data.npz")
    Path("model.int8.onnx").unlink()
    words = next_command(cli("trace", "model.onnx", "--data", "it's [my] data.npz").out)
    assert "Saved model.recal.onnx" in cli(*words, "--evaluations", "0").out
    assert "it's [my] data.npz" in cli("recalibrate", "--evaluations", "0").out


def test_names_stay_text(cli):
    net = small.Builder(0)
    x = net.linear(net.input("x", [1, 8]), 8, 8)
    onnx.save(
        net.finish(**{"[red]값": net.op("Tanh", x), "\x1b[2J": net.op("Abs", x)}), "model.onnx"
    )
    output = cli("trace", "model.onnx").out
    assert "FINAL:[red]값" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trace missing.onnx", "does not exist"),
        ("trace model.data.npz", "not an ONNX model"),
        ("trace model.onnx cut.onnx", "truncated"),
        ("trace model.onnx other.onnx", "not the same model"),
        ("trace model.int8.onnx model.onnx", "float model comes first"),
        ("trace model.onnx --data name.npz", "the model takes image"),
        ("trace model.onnx --data shape.npy", "does not fit"),
        ("trace model.onnx --data type.npy", "cannot safely"),
        ("trace model.onnx --data nowhere", "does not exist"),
        ("trace model.onnx --layers L9", "L3_conv"),
        ("trace model.onnx --outputs nope", "logits"),
        ("trace model.onnx --json model.onnx", "would replace"),
        ("trace future.onnx future.onnx", "cannot load"),
        ("recalibrate other.onnx", "qbisect trace other.onnx"),
        ("recalibrate bare.onnx", "--data samples.npz"),
        ("recalibrate model.onnx -o a.json --json ./a.json", "same file"),
        ("build model.onnx -o model.data.npz", "would replace"),
        ("trace " + "x" * 300, "too long"),
        ("recalibrate model.onnx -o model.onnx/x", "Cannot write"),
        ("build cut.onnx", "truncated"),
    ],
)
def test_bad_input_gets_one_message(line, message, cli, quantized):
    files = quantized(small.plain_cnn())
    Path("cut.onnx").write_bytes(files.twin.read_bytes()[:2000])
    Path("bare.onnx").write_bytes(files.twin.read_bytes())
    onnx.save(small.transformer(), "other.onnx")
    future = small.plain_cnn()
    future.graph.node[1].op_type = "FromTheFuture"
    onnx.save(future, "future.onnx")
    np.savez("name.npz", picture=np.zeros((2, 3, 16, 16), np.float32))
    np.save("shape.npy", np.zeros((2, 16, 16, 3), np.float32))
    np.save("type.npy", np.full((2, 3, 16, 16), 200, np.uint8))
    before = set(Path().iterdir())
    captured = cli(*line.split(), "--quiet", code=2)
    assert (captured.out, captured.err.count("\n")) == ("", 1)
    assert message in captured.err
    assert set(Path().iterdir()) == before


def test_settings(cli, quantized):
    quantized(small.plain_cnn())
    Path("pyproject.toml").write_text('[tool.qbisect]\nmodel = "model.onnx"\nsamples = 2\n')
    assert "2 samples" in cli("trace").out
    Path("qbisect.toml").write_bytes(b"\xef\xbb\xbfsamples = 3\r\n")
    assert "3 samples" in cli("trace", "model.onnx").out
    assert "4 samples" in cli("trace", "--samples", "4").out
    Path("qbisect.toml").write_text("sampels = 3")
    assert "Did you mean samples?" in cli("trace", code=2).err
    Path("qbisect.toml").write_text('data = ""')
    assert "data: it is empty" in cli("trace", code=2).err
    Path("qbisect.toml").write_text(r'data = "sets\test.npz"')
    assert "single quotes" in cli("trace", code=2).err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "quant_bisect", "trace", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--layers" in done.stdout
    assert "numpy" not in done.stderr
