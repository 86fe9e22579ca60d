"""Each cell of the table in docs/models.md: a form of twin, made by onnxruntime, in a command."""

import shutil

import numpy as np
import onnx
import pytest

import quant_bisect as qb
from fixtures import small
from fixtures.forms import FORMS
from quant_bisect.graph.lowering import write
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from tests import oracle

STATIC = [form for form in FORMS if form.startswith(("q", "16-bit", "fp8"))]
UNQUANTIZED = [form for form in FORMS if form.startswith("fp16")]
PROTO = small.transformer(2, width=32)
FEEDS = small.samples(PROTO, 8, seed=2)


@pytest.fixture(scope="module", params=FORMS)
def made(request, tmp_path_factory):
    if request.param.startswith("int4"):
        pytest.importorskip("onnx_ir", reason="onnxruntime's INT4 quantizer needs it")
    folder = tmp_path_factory.mktemp(request.param)
    onnx.save(PROTO, folder / "model.onnx")
    calibration = small.samples(PROTO, 16, seed=1)
    FORMS[request.param](folder / "model.onnx", folder / "twin.onnx", calibration)
    return request.param, folder


@pytest.fixture
def form(made):
    """The form's name, with its two files in the current folder."""
    for name in ("model.onnx", "twin.onnx"):
        shutil.copy(made[1] / name, name)
    return made[0]


def error(twin, feeds=FEEDS, literal=False):
    """1 - cosine, by the oracle."""
    half = onnx.load(twin).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    fed = [{"x": feed["x"].astype(np.float16 if half else np.float32)} for feed in feeds]
    exact = [oracle.run("model.onnx", feed)["y"] for feed in feeds]
    found = [oracle.run(twin, feed, literal=literal)["y"] for feed in fed]
    return 1 - np.mean([oracle.cosines(a, b) for a, b in zip(exact, found, strict=True)])


def plant_fault():
    """Reverses the rows of the last MLP's first layer, as another checkpoint might."""
    model = onnx.load("twin.onnx")
    sizes = (
        {2048, 1024} if any(t.dims[:] == [64, 2, 8] for t in model.graph.initializer) else {2048}
    )
    shaped = (t for t in model.graph.initializer if np.prod(t.dims) in sizes and 64 in t.dims[:2])
    tensor = max((t for t in shaped if t.dims[-1] != 32), key=number_in)
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values[::-1].copy(), tensor.name))
    onnx.save(model, "twin.onnx")


def number_in(tensor):
    return int(tensor.name.split("_")[1].split(".")[0])


def test_trace_has_every_block_and_the_files_own_error(form):
    found = qb.trace("model.onnx", "twin.onnx", data=FEEDS)
    assert [p.label for p in found.probes] == ["L0_attn", "L0_mlp", "L1_attn", "L1_mlp", "FINAL"]
    assert 1 - found.probes[-1].cosine == pytest.approx(error("twin.onnx"), rel=0.1, abs=1e-6)


def test_trace_diagnose_and_gate_find_a_planted_fault(form):
    before = qb.trace("model.onnx", "twin.onnx", data=FEEDS).probes
    plant_fault()
    after = qb.trace("model.onnx", "twin.onnx", data=FEEDS).probes
    assert after[:3] == before[:3]
    assert after[3].cosine < before[3].cosine - 0.02
    findings = qb.diagnose("model.onnx", "twin.onnx", data=FEEDS).findings
    assert "L1_mlp" in [block for finding in findings for block in finding.blocks]
    assert not qb.gate("model.onnx", "twin.onnx", data=FEEDS).passed


def test_diagnose_and_gate_agree_with_the_oracle(form):
    healthy = error("twin.onnx") < 0.02
    assert qb.gate("model.onnx", "twin.onnx", data=FEEDS).passed == healthy
    causes = [f.cause for f in qb.diagnose("model.onnx", "twin.onnx", data=FEEDS).findings]
    assert bool(causes) != healthy
    assert ("runtime-mismatch" in causes) == (error("twin.onnx", literal=True) < 0.02 > healthy)


def test_fix_takes_the_twin_alone_or_beside_its_model(form):
    both = qb.fix("model.onnx", "twin.onnx", data=FEEDS)
    assert error(both.output) < 0.002
    alone = qb.fix("twin.onnx", data=FEEDS)
    assert error(alone.output) < error("twin.onnx", literal=True) + 0.002
    assert alone.integer.weights > 0.9


def test_fix_minimal(form):
    run = lambda: qb.fix("model.onnx", "twin.onnx", data=FEEDS, minimal=True, min_cosine=0.9998)  # noqa: E731
    if form in UNQUANTIZED:
        with pytest.raises(qb.InputError, match="no quantizer to edit"):
            run()
    else:
        assert error(run().output) < max(0.0005, 0.8 * error("twin.onnx"))


def test_recalibrate(form):
    run = lambda: qb.recalibrate("model.onnx", "twin.onnx", data=FEEDS, evaluations=0)  # noqa: E731
    if form in STATIC:
        assert error(run().output) < 1.1 * error("twin.onnx")
    else:
        with pytest.raises(qb.InputError, match="`qbisect fix` makes a static model"):
            run()


def test_split(form):
    found = qb.split("model.onnx", "twin.onnx", data=FEEDS[:2], at="L0_mlp")
    carried = oracle.run(found.head, {"x": FEEDS[0]["x"].astype(read(found.head).inputs[0].dtype)})
    whole = oracle.run("model.onnx", FEEDS[0])["y"]
    cosine = oracle.cosines(whole, oracle.run(found.tail, carried)["y"]).mean()
    assert 1 - cosine < 1.5 * error("twin.onnx", FEEDS[:1]) + 1e-6


def test_an_empty_recipe_gives_the_same_nodes_back(form, tmp_path):
    write(read(tmp_path / "twin.onnx"), UNCHANGED, tmp_path / "copy.onnx")
    before, after = (onnx.load(name).graph for name in ("twin.onnx", "copy.onnx"))
    assert sorted(map(str, before.node)) == sorted(map(str, after.node))
    assert before.initializer == after.initializer
