import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quant_bisect as qb
from benchmarks.scoring import integer_weights
from fixtures import small
from tests import oracle


def error(model, path, feeds):
    return 1 - oracle.output_cosine(model, path, feeds)


def other_samples(proto):
    return small.samples(proto, 16, seed=9)


def uneven_channels(seed=0):
    """A few channels of every norm are 40 times the others, and the next weights undo that."""
    proto = small.transformer(3, seed=seed, width=32)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    gain = np.where(np.arange(32) % 11, 1, 40).astype(np.float32)

    def scale(name, factor):
        values = onnx.numpy_helper.to_array(stored[name]) * factor
        stored[name].CopyFrom(onnx.numpy_helper.from_array(values, name))

    for norm in [n for n in proto.graph.node if n.op_type == "LayerNormalization"][:-1]:
        for name in norm.input[1:]:
            scale(name, gain)
        for reader in (n for n in proto.graph.node if norm.output[0] in n.input):
            scale(reader.input[1], 1 / gain[:, None])
    return proto


@pytest.mark.parametrize(
    "build",
    [uneven_channels, small.text_encoder, small.decoder, small.conformer, small.resnet],
)
def test_the_error_is_under_half_of_onnxruntimes_and_the_kernels_are_integer(quantized, build):
    files = quantized(proto := build(), samples=48)
    result, feeds = qb.fix(files.model), other_samples(proto)
    assert result.met
    assert error(files.model, result.output, feeds) < error(files.model, files.twin, feeds) / 2
    assert result.integer.weights >= 0.9
    assert result.integer.weights == pytest.approx(integer_weights(files.model, result.output))
    assert result.after.cosine > result.before.cosine
    onnx.checker.check_model(result.output, full_check=True)
    assert {node.domain for node in onnx.load(result.output).graph.node} == {""}
    assert qb.gate(files.model, result.output).passed
    assert qb.trace(files.model, result.output).verdict is qb.Verdict.HEALTHY


def test_smoothing_is_what_cures_uneven_channels(quantized):
    errors = {
        gain.step: gain.error for gain in qb.fix(quantized(uneven_channels(), 48).model).gains
    }
    assert errors["smoothing"] < errors["per-channel"] / 10


def test_the_reported_cosine_is_the_saved_files(quantized):
    files = quantized(proto := small.transformer(), samples=16)
    result = qb.fix(files.model, eval_data=(feeds := other_samples(proto)))
    assert result.held_out == len(feeds)
    assert 1 - result.after.cosine == pytest.approx(
        error(files.model, result.output, feeds), rel=0.01
    )
    assert 1 - result.before.cosine == pytest.approx(
        error(files.model, files.twin, feeds), rel=0.01
    )


def test_inputs_outputs_axes_and_metadata_are_kept(quantized):
    proto = small.text_encoder()
    onnx.helper.set_model_props(proto, {"author": "someone"})
    proto.doc_string = "about"
    saved = onnx.load(qb.fix(quantized(proto).model).output)
    assert (saved.graph.input, saved.graph.output) == (proto.graph.input, proto.graph.output)
    assert (saved.metadata_props[0].value, saved.doc_string) == ("someone", "about")
    feed = {"ids": np.zeros((3, 5), np.int64), "mask": np.ones((3, 5), np.int64)}
    assert oracle.run("model.fixed.onnx", feed)["hidden"].shape == (3, 5, 16)


@pytest.mark.parametrize(
    "flags",
    [[], ["--minimal"], ["--target", "npu"], ["--target", "tensorrt", "--fp16"], ["--portable"]],
)
def test_a_recipe_replays_to_the_same_bytes_without_data(quantized, cli, flags):
    quantized(uneven_channels(), samples=16)
    cli("fix", "model.onnx", "-o", "first.onnx", *flags)
    Path("model.data.npz").unlink()
    said = cli("fix", "model.onnx", "--recipe", "first.recipe.json", "-o", "again.onnx").out
    assert Path("again.onnx").read_bytes() == Path("first.onnx").read_bytes()
    assert "byte for byte" in said


def test_a_recipe_of_format_1_still_replays():
    net = small.ConvBuilder(0)
    onnx.save(net.finish(y=net.mlp(net.norm(net.input("x", [1, 12, 6]), 6), 6)), "model.onnx")
    recipe = Path(__file__).with_name("format-1.recipe.json")
    stored = json.loads(recipe.read_text())
    arrays = {
        name: np.array(x["values"], x["type"]) for name, x in stored.pop("test_arrays").items()
    }
    np.savez("old.recipe.npz", **arrays)
    hashes = {"source_sha256": "model.onnx", "arrays_sha256": "old.recipe.npz"}
    stored |= {key: qb.files.sha256(Path(name)) for key, name in hashes.items()}
    Path("old.recipe.json").write_text(json.dumps(stored))
    result = qb.replay("model.onnx", recipe="old.recipe.json")
    assert result.edits == len(stored["edits"])
    assert 0 < error("model.onnx", result.output, other_samples(onnx.load("model.onnx"))) < 0.01


def test_a_seed_gives_one_result_on_any_number_of_threads(quantized):
    model = quantized(small.transformer(), samples=24).model
    first, second = (qb.fix(model, output=f"{n}.onnx", threads=n).output for n in (1, 2))
    assert first.read_bytes() == second.read_bytes()


def test_a_higher_goal_leaves_more_float(quantized):
    model, feeds = quantized(proto := small.transformer(), 64).model, other_samples(proto)
    loose = qb.fix(model, min_cosine=0.9, output="loose.onnx")
    goal = 1 - 0.75 * (1 - loose.after.cosine)
    tight = qb.fix(model, min_cosine=goal, output="tight.onnx")
    assert (loose.met, loose.integer.weights, tight.met) == (True, 1, True)
    assert 0.5 <= tight.integer.weights < 1
    assert oracle.output_cosine(model, tight.output, feeds) > goal


def test_a_missed_goal_still_writes_a_quantized_model_and_exits_1(quantized, cli):
    quantized(small.transformer(), samples=16)
    said = cli("fix", "model.onnx", "--min-cosine", "0.99999999", "--json", "r.json", code=1).out
    assert "misses the goal" in said
    assert json.loads(Path("r.json").read_text())["met"] is False
    assert integer_weights("model.onnx", "model.fixed.onnx") >= 0.5


def test_max_drop_is_in_points_of_accuracy(quantized):
    model = quantized(proto := small.resnet()).model
    feeds = small.samples(proto, 48)
    labelled = [feed | {"labels": oracle.run(model, feed)["logits"].argmax(-1)} for feed in feeds]
    result = qb.fix(model, data=labelled[:32], eval_data=labelled[32:], max_drop=10)
    right = [
        oracle.run(result.output, f)["logits"].argmax() == x["labels"]
        for f, x in zip(feeds[32:], labelled[32:], strict=True)
    ]
    assert result.met
    assert result.after.task.drop == pytest.approx(100 - 100 * np.mean(right))


def test_a_time_limit_adds_a_search_that_is_kept_only_if_it_helps(quantized):
    model = quantized(small.transformer(1), samples=32).model
    result = qb.fix(model, time_limit=4)
    before, search = result.gains[-2:]
    assert (search.step, result.met) == ("cma-es", True)
    assert not search.kept or search.error < before.error


def test_portable_weights_cannot_overflow_16_bits(quantized):
    result = qb.fix(quantized(small.resnet()).model, portable=True)
    weights = [x for x in oracle.initializers(result.output).values() if x.dtype == np.int8]
    assert 2 * 255 * max(int(np.abs(x).max()) for x in weights) < 2**15
    assert not any("VNNI" in notice for notice in result.notices)


def test_a_batch_norm_is_folded_and_a_gemm_before_a_relu_runs_in_integers(quantized):
    net = small.ConvBuilder(0)
    x = net.conv(net.input("x", [1, 3, 8, 8]), 3, 8)
    gain, variance = (1 + net.random(8, scale=0.2) for _ in range(2))
    x = net.op(
        "Relu", net.op("BatchNormalization", x, gain, net.random(8), net.random(8), variance)
    )
    x = net.op("Relu", net.classifier(x, 8, 32))
    files = quantized(proto := net.finish(y=net.op("Add", x, net.op("Tanh", x))), samples=64)
    result = qb.fix(files.model)
    assert "BatchNormalization" not in {
        node.op_type for node in onnx.load(result.output).graph.node
    }
    assert integer_weights(files.model, result.output) == 1
    assert error(files.model, result.output, other_samples(proto)) < 1e-3


def test_features_in_unlike_units_are_equalised():
    net, units = small.ConvBuilder(0), np.geomspace(1, 1e5, 8, dtype=np.float32)
    x = net.op("MatMul", net.input("x", [1, 12, 8]), net.random(8, 16) / units[:, None])
    onnx.save(proto := net.finish(y=net.mlp(x, 16)), "model.onnx")
    feeds = [{"x": feed["x"] * units} for feed in small.samples(proto, 48)]
    assert error("model.onnx", qb.fix("model.onnx", data=feeds[:40]).output, feeds[40:]) < 1e-3


def test_one_sample_claims_no_goal(quantized):
    result = qb.fix(quantized(small.transformer(), samples=1).model)
    assert (result.met, result.in_sample) == (None, True)


def test_a_lone_quantized_file_is_quantized_afresh(quantized):
    files = quantized(proto := small.transformer(), samples=24)
    result, feeds = qb.fix(files.twin), other_samples(proto)
    assert result.met
    assert error(files.model, result.output, feeds) < error(files.model, files.twin, feeds)


def test_an_old_opset_is_raised(quantized, shared):
    model = shared / "models" / "mnist_cntk_fp32.onnx"
    feeds = small.samples(onnx.load(model), 24)
    result = qb.fix(model, data=[{"Input3": feed["Input3"]} for feed in feeds], output="o.onnx")
    assert result.met
    assert onnx.load("o.onnx").opset_import[0].version == 13


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fp16"], "--target tensorrt"),
        (["--minimal", "--target", "npu"], "--minimal"),
        (["--min-cosine", "99"], "0.995"),
        (["--max-drop", "1"], "labels"),
        (["--max-drop", "1", "--objective", "mse"], "task metric"),
        (["-o", "model.onnx"], "never overwritten"),
        (["--recipe", "model.data.npz"], "UTF-8"),
        (["--recipe", "none.json"], "Cannot read"),
        (["--shapes", "x:2x12x8"], "does not fit"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(quantized, cli, flags, message):
    quantized(small.transformer(1))
    before = sorted(Path().iterdir())
    assert message in cli("fix", "model.onnx", "--quiet", *flags, code=2).err
    assert sorted(Path().iterdir()) == before


def test_a_recipe_is_refused_for_another_model_or_without_its_arrays(quantized, cli):
    quantized(small.transformer(1))
    cli("fix", "model.onnx")
    onnx.save(small.transformer(1, seed=1), "other.onnx")
    words = ["--recipe", "model.fixed.recipe.json", "-o", "again.onnx"]
    assert "another file" in cli("fix", "other.onnx", *words, code=2).err
    Path("model.fixed.recipe.npz").unlink()
    assert "model.fixed.recipe.npz" in cli("fix", "model.onnx", *words, code=2).err
    assert not Path("again.onnx").exists()
