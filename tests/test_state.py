import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from fixtures.peer import quantize_with_ort
from quant_bisect import InputError, trace
from quant_bisect.commands.setup import Setup
from quant_bisect.commands.subject import find_samples
from quant_bisect.graph.reading import read
from tests import oracle
from tests.test_cli import next_command

EXAMPLE = Path(__file__).parents[1] / "examples" / "silero_vad.py"
X = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
SUM = """(float[N, 2] x, float[N, 2] h) => (float[N, 2] next, float[N, 4] both) {
    next = Add(x, h)
    both = Concat<axis = 1>(x, h)
}"""
CACHE = """(float[N, 1, 2] x, float[N, T, 2] h) => (float[N, U, 2] next) {
    next = Concat<axis = 1>(h, x)
}"""


def save(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()
    )
    onnx.save(model, "model.onnx")


def states(data, text=SUM, state=None, **setup):
    save(text)
    setup = Setup(state=state or {"h": "next"}, **setup)
    return [feed["h"] for feed in find_samples(read(Path("model.onnx")), data, None, setup)]


def sums_before(rows):
    return np.cumsum(rows, axis=0) - rows


def folder(*arrays):
    Path("data").mkdir()
    for index, array in enumerate(arrays):
        np.save(f"data/{index}.npy", array)
    return "data"


@pytest.mark.parametrize("data", [lambda: X, lambda: iter(X), lambda: folder(*X)])
def test_the_state_starts_at_zero_and_is_carried(data):
    np.testing.assert_array_equal(np.concatenate(states(data())), sums_before(X))


@pytest.mark.parametrize("processor", [None, lambda path: iter(np.load(path))])
def test_each_recording_starts_afresh(processor):
    recordings = X[:3], X[3:4], X[4:]
    found = states(folder(*(rows[:, None] for rows in recordings)), processor=processor)
    expected = np.concatenate([sums_before(rows) for rows in recordings])
    np.testing.assert_array_equal(np.concatenate(found), expected)


def test_a_state_in_the_data_is_used():
    np.savez("d.npz", x=X, h=np.float32([[5, 7]]))
    np.testing.assert_array_equal(np.concatenate(states("d.npz")), np.add(sums_before(X), [5, 7]))
    np.savez("d.npz", x=X, h=-X)
    np.testing.assert_array_equal(np.concatenate(states("d.npz")), -X)


def test_a_cache_starts_empty_and_grows():
    found = states(X[:3, None], CACHE)
    assert [state.shape for state in found] == [(1, 0, 2), (1, 1, 2), (1, 2, 2)]
    np.testing.assert_array_equal(found[2][0], X[:2])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"next": "h"}, "Write h=next"),
        ({"h": "nxt"}, "no output 'nxt'. Did you mean next?"),
        ({"hh": "next"}, "no input 'hh'. Did you mean h?"),
        ({"h": "both"}, r"both is \[1, 4\], which does not fit"),
    ],
)
def test_a_wrong_state_is_refused(state, message):
    with pytest.raises(InputError, match=message):
        states(X, state=state)


def unrolled(path, rows):
    """The feeds and the outputs of a model that runs on its own state."""
    session, h, feeds, outputs = ort.InferenceSession(path), np.zeros((1, 16), np.float32), [], []
    for row in rows:
        feeds.append({"x": row[None], "h": h})
        outputs.append(h := session.run(None, feeds[-1])[0])
    return feeds, np.concatenate(outputs)


@pytest.fixture
def rows():
    """Saves a recurrent layer with a long memory, its twin, and these rows of input."""
    rng = np.random.default_rng(0)
    text = """(float[1, 16] x, float[1, 16] h) => (float[1, 16] next) {
        heard = MatMul(x, w)
        kept = MatMul(h, u)
        next = Add(heard, kept)
    }"""
    save(text, w=rng.normal(size=(16, 16)), u=0.98 * np.linalg.qr(rng.normal(size=(16, 16)))[0])
    rows = rng.standard_normal((40, 16), np.float32)
    quantize_with_ort(Path("model.onnx"), Path("model.int8.onnx"), unrolled("model.onnx", rows)[0])
    np.save("x.npy", rows)
    return rows


def test_trace_gives_the_twin_the_float_state_and_the_gate_its_own(cli, rows):
    feeds, exact = unrolled("model.onnx", rows)
    one_step = 1 - oracle.output_cosine("model.onnx", "model.int8.onnx", feeds)
    drifted = 1 - oracle.cosines(exact, unrolled("model.int8.onnx", rows)[1]).mean()
    assert drifted > 3 * one_step
    cli("trace", "model.onnx", "--data", "x.npy", "--state", "h=next", "--json", "trace.json")
    traced = json.loads(Path("trace.json").read_text())["probes"][-1]
    assert 1 - traced["cosine"] == pytest.approx(one_step, rel=0.05)
    cli("gate", "--json", "gate.json")
    checks = {c["name"]: c["value"] for c in json.loads(Path("gate.json").read_text())["checks"]}
    assert 1 - checks["cosine"] == pytest.approx(drifted, rel=0.05)


def test_the_state_is_remembered_printed_and_read_from_the_settings(cli, rows):
    assert "--state" in cli("trace", "model.onnx", "--data", "x.npy", code=2).err
    Path("qbisect.toml").write_text('data = "x.npy"\n[state]\nh = "next"')
    assert "40 samples" in cli("trace", "model.onnx").out
    Path("qbisect.toml").unlink()
    cli("trace", "model.onnx", "--data", "x.npy", "--state", "h=next")
    words = next_command(cli("recalibrate", "--evaluations", "0").out)
    assert words[words.index("--state") + 1] == "h=next"
    Path("qbisect.toml").write_text('state = ["h=next", "h=x"]')
    assert "names an input twice" in cli("trace", code=2).err


def test_the_silero_example_cuts_chunks_that_overlap():
    soundfile, _ = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    audio = np.linspace(0.1, 0.9, 1100, dtype=np.float32)
    soundfile.write("a.wav", audio, 16000, subtype="FLOAT")
    soundfile.write("b.wav", np.zeros((4800, 2)), 48000)
    chunks = runpy.run_path(str(EXAMPLE))["chunks"]
    first, second, last = (chunk["input"][0].tolist() for chunk in chunks("a.wav"))
    assert first == [0] * 64 + audio[:512].tolist()
    assert second == audio[448:1024].tolist()
    assert last == audio[960:].tolist() + [0] * 436
    assert [chunk["input"].shape for chunk in chunks("b.wav")] == [(1, 576)] * 4


def test_silero_is_traced_with_no_twin(shared):
    """onnxruntime aborts on a DQ that it can move up to the edge of a branch."""
    pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    given = {"data": shared / "speech", "samples": 8, "processor": f"{EXAMPLE}:chunks"}
    found = trace(shared / "models" / "silero_vad_fp32.onnx", state={"state": "stateN"}, **given)
    assert [probe.label for probe in found.probes[-2:]] == ["FINAL:output", "FINAL:stateN"]


def test_silero_gets_the_states_of_a_plain_loop(shared):
    pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    model = Path(shutil.copy(shared / "models" / "silero_vad_fp32.onnx", "vad.onnx"))
    setup = Setup(processor=f"{EXAMPLE}:chunks", state={"state": "stateN"})
    session, state = ort.InferenceSession(model), np.zeros((2, 1, 128), np.float32)
    for feed in find_samples(read(model), shared / "speech", 30, setup):
        np.testing.assert_allclose(feed["state"], state, atol=1e-3)
        state = session.run(["stateN"], {**feed, "state": state})[0]
    assert np.abs(state).max() > 1
