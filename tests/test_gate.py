import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from fixtures import faults, mutations, regressions, small
from fixtures.peer import quantize_with_ort
from quant_bisect import InputError, assert_gate, gate, recalibrate
from quant_bisect.metrics.embedding import neighbour_overlap
from quant_bisect.metrics.paired import paired_test
from tests import oracle


def failed(result):
    return {check.name for check in result.failures}


def value(result, name):
    return next(check.value for check in result.checks if check.name == name)


def head(path, finish):
    """A float classifier whose last steps are up to the caller."""
    net = small.Builder(0)
    x = net.input("x", [1, 16])
    onnx.save(net.finish(logits=finish(net, x, net.linear(x, 16, 10))), path)
    return path


def noise(net, x, size):
    return net.op(
        "Mul",
        net.op("Sin", net.op("Slice", x, np.array([0]), np.array([10]), np.array([1]))),
        np.float32(size),
    )


@pytest.fixture
def rows():
    return np.random.default_rng(0).standard_normal((60, 16), np.float32)


@pytest.mark.parametrize("seed", range(5))
def test_healthy_twins_pass(seed, tmp_path):
    trial = regressions.Trial(seed, tmp_path)
    assert assert_gate(trial.model, trial.twin, data=trial.feeds).samples == 32


@pytest.mark.parametrize("seed", range(4))
def test_zeroed_scores_beside_boxes_fail(seed, tmp_path):
    planted = faults.plant("mixed-ranges", seed, tmp_path)
    assert "small values' cosine" in failed(gate(planted.model, planted.broken, data=planted.feeds))
    assert gate(planted.model, planted.healthy, data=planted.feeds).passed


def test_a_shrunk_output_fails(rows):
    model = head("a.onnx", lambda net, x, y: y)
    shrunk = head("b.onnx", lambda net, x, y: net.op("Mul", y, np.float32(0.9)))
    assert failed(gate(model, shrunk, data=rows)) == {"norm error"}


def test_a_common_offset_hides_nothing(rows):
    model = head("a.onnx", lambda net, x, y: net.op("Add", y, np.float32(100)))
    noisy = head(
        "b.onnx",
        lambda net, x, y: net.op("Add", net.op("Add", y, np.float32(100)), noise(net, x, 1)),
    )
    result = gate(model, noisy, data=rows)
    assert value(result, "cosine") > 0.9999
    assert failed(result) == {"centred cosine", "top-1 agreement"}
    assert gate(model, noisy, data=rows, task="features").passed


@pytest.mark.parametrize(
    ("fill", "check"),
    [(0, "worst sample's loss"), (np.nan, "samples not finite"), (np.inf, "samples not finite")],
)
def test_one_ruined_sample_fails(fill, check, rows):
    def ruin(net, x, y):
        return net.op(
            "Where", net.op("Equal", net.op("ReduceMax", x), rows[17].max()), np.float32(fill), y
        )

    result = gate(head("a.onnx", lambda net, x, y: y), head("b.onnx", ruin), data=rows)
    assert failed(result) == {check, "worst sample's loss"}
    assert result.failures[0].detail.endswith("sample 17")


def test_an_empty_comparison_is_an_error(rows):
    model = head("a.onnx", lambda net, x, y: y)
    with pytest.raises(InputError, match="no samples"):
        gate(model, model, data=[])
    with pytest.raises(InputError, match="--data"):
        gate(model, model)
    empty = head("b.onnx", lambda net, x, y: net.op("Slice", y, np.array([0]), np.array([0])))
    with pytest.raises(InputError, match="nothing was compared"):
        gate(empty, empty, data=rows)


def test_labels_and_a_metric(rows):
    model = head("a.onnx", lambda net, x, y: y)
    noisy = head("b.onnx", lambda net, x, y: net.op("Add", y, noise(net, x, 1)))
    labels, chosen = (
        [oracle.run(p, {"x": row[None]})["logits"].argmax() for row in rows] for p in (model, noisy)
    )
    np.savez("d.npz", x=rows, labels=labels)
    drop = 100 * np.not_equal(labels, chosen).mean()
    assert value(gate(model, noisy, data="d.npz"), "drop in accuracy") == pytest.approx(drop)
    Path("m.py").write_text("def hit(outputs, label): return outputs['logits'].argmax() == label")
    result = gate(model, noisy, data="d.npz", metric="m.py:hit")
    assert value(result, "drop in the metric") == pytest.approx(drop)
    assert "drop in the metric" in failed(result)


@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_embeddings(pool, quantized):
    files = quantized(small.text_encoder(), samples=24)
    sides = []
    for path in (files.model, files.twin):
        tokens = [oracle.run(path, feed)["hidden"][feed["mask"] == 1] for feed in files.feeds]
        sides.append(np.stack([t.mean(axis=0) if pool == "mean" else t[0] for t in tokens]))
    result = gate(files.model, task="embedding", pool=pool)
    assert value(result, "pooled cosine") == pytest.approx(oracle.cosines(*sides).mean(), abs=1e-5)
    near = [[set(np.argsort(-oracle.cosines(v[None], side))[1:7]) for v in side] for side in sides]
    overlap = np.mean([len(a & b) / 6 for a, b in zip(*near, strict=True)])
    assert value(result, "neighbour overlap") == pytest.approx(overlap)
    assert neighbour_overlap(sides[0], 3 * sides[0], 6) == 1


def test_limits_per_output_and_per_block(cli, quantized):
    quantized(small.detector())
    cli("gate", "model.onnx")
    cli("gate", "model.onnx", "--min-cosine", "0.999999", code=1)
    settings = Path("qbisect.toml")
    settings.write_text("[gate.outputs.boxes]\nmin-cosine = 0.999999")
    assert "diagnose" in cli("gate", "model.onnx", code=1).out
    settings.write_text("[gate.blocks.L2]\nmin-cosine = 0.999999")
    assert "damage starts at L2_conv" in cli("gate", "model.onnx", code=1).out
    for text, message in (
        ("[gate.outputs.box]\nmin-cosine = 0.9", "Did you mean boxes?"),
        ("[gate]\nmin-cosin = 0.9", "Did you mean min-cosine?"),
        ("[gate]\nmin-top1 = 95", "not a percentage"),
        ("[gate.blocks.L9]\nmin-cosine = 0.9", "matches no block"),
        ("min-cosine = 0.9", "under [gate]"),
        ("[gate.outputs.boxes]\nmax-drop = 1", "Put it under [gate]"),
    ):
        settings.write_text(text)
        assert message in cli("gate", "model.onnx", code=2).err


def test_samples_that_were_fitted_on_are_left_out(quantized):
    proto = small.transformer()
    files = quantized(proto, samples=16)
    files.edit_twin(mutations.rescale, mutations.residual_sums(proto)[1], 60)
    with pytest.raises(AssertionError, match=r"(?s)cosine.*starts at L1_attn.*qbisect diagnose"):
        assert_gate(files.model)
    repaired = recalibrate(files.model, evaluations=0).output
    result = gate(files.model, repaired)
    assert (result.passed, result.samples, result.left_out) == (True, 4, 12)
    everything = recalibrate(
        files.model, eval_data=small.samples(proto, 2, 9), evaluations=0
    ).output
    with pytest.raises(InputError, match="fitted on all 16"):
        gate(files.model, everything)


@pytest.mark.parametrize("seed", range(5))
def test_a_baseline_ignores_ties_and_catches_a_doubled_error(seed, tmp_path):
    trial = regressions.Trial(seed, tmp_path)
    gate(trial.model, trial.twin, data=trial.feeds, save_baseline="base.json")
    stored = Path("base.json").read_bytes()
    options = {"data": trial.feeds[::-1], "baseline": "base.json"}
    assert gate(trial.model, trial.reshuffled(), **options).passed
    assert "loss" in failed(
        gate(trial.model, trial.regressed(), save_baseline="base.json", **options)
    )
    assert Path("base.json").read_bytes() == stored
    assert len(stored) < 3000


@pytest.fixture
def baselined(quantized):
    files = quantized(small.transformer(), samples=16)
    assert gate(files.model, save_baseline="base.json").passed
    return files


def test_new_damage_is_placed_even_in_a_renamed_twin(baselined):
    baselined.edit_twin(
        mutations.rescale, mutations.residual_sums(onnx.load(baselined.model))[3], 6
    )
    baselined.edit_twin(mutations.scramble)
    result = gate(baselined.model, baseline="base.json")
    assert (failed(result), result.damage_starts) == ({"loss"}, "L2_attn")
    assert (result.changed_models, result.changed_environment) == (("quantized",), ())


def test_a_retrained_model_passes(baselined):
    proto, rng = onnx.load(baselined.model), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        if len(tensor.dims) == 2:
            weight = onnx.numpy_helper.to_array(tensor) * rng.normal(1, 0.05, tensor.dims).astype(
                "f"
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    onnx.save(proto, baselined.model)
    quantize_with_ort(baselined.model, baselined.twin, small.samples(proto, 16, seed=1))
    result = gate(baselined.model, baseline="base.json")
    assert (result.passed, result.changed_models) == (True, ("float", "quantized"))


def test_losing_integer_kernels_is_a_regression(quantized):
    files = quantized(small.plain_cnn(), samples=32, activation_type=faults.QuantType.QUInt8)
    gate(files.model, save_baseline="base.json")
    assert json.loads(Path("base.json").read_text())["integer_share"] == 1
    quantize_with_ort(
        files.model,
        files.twin,
        files.feeds,
        op_types_to_quantize=["Gemm"],
        activation_type=faults.QuantType.QUInt8,
    )
    result = gate(files.model, baseline="base.json")
    assert failed(result) == {"weights in integer kernels"}
    assert value(result, "weights in integer kernels") == pytest.approx(80 / 2024, abs=1e-3)


def test_another_environment_is_reported_apart(baselined, cli):
    stored = json.loads(Path("base.json").read_text())
    stored["environment"]["onnxruntime"] = "1.0"
    Path("base.json").write_text(json.dumps(stored))
    output = " ".join(cli("gate", "model.onnx", "--baseline", "base.json").out.split())
    assert "onnxruntime was 1.0" in output
    assert "The models are the same" in output


def test_a_baseline_that_cannot_answer_is_an_error(baselined, cli):
    words = ["gate", "model.onnx", "--baseline", "base.json"]
    assert "other data" in cli(*words, "--samples", "9", code=2).err
    assert "same --task" in cli(*words, "--task", "embedding", code=2).err
    assert "never overwritten" in cli(*words, "--json", "base.json", code=2).err
    cli("gate", "model.onnx", "--samples", "2", "--save-baseline", "base.json")
    assert "that takes about" in cli(*words, "--samples", "2", code=2).err
    for text in ("[1]", "{", '{"format": 1}'):
        Path("base.json").write_text(text)
        assert "not a qbisect baseline" in cli(*words, code=2).err


def test_a_stored_baseline_of_format_1_still_opens():
    from quant_bisect.analysis.gate.baseline import Baseline

    stored = Path(__file__).with_name("baseline-format-1.json")
    Baseline.load(stored).save(Path("again.json"))
    assert json.loads(Path("again.json").read_text()) == json.loads(stored.read_text())


@pytest.mark.parametrize("spread", [0.1, 0.6])
def test_the_number_of_samples_that_is_asked_for_is_enough(spread):
    rng = np.random.default_rng(0)

    def run(count, factor):
        before, after = rng.lognormal(-5, spread, (2, count))
        return paired_test(before, factor * after, 2)

    needed = run(2000, 1).needed
    assert np.mean([run(needed, 2).regressed for _ in range(300)]) > 0.85
    assert np.mean([run(max(needed, 16), 1).regressed for _ in range(300)]) < 0.02
