import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from fixtures import faults, mutations, small
from fixtures.peer import quantize_with_ort
from quant_bisect import diagnose
from quant_bisect.analysis.diagnosis.bisection import Bisection
from quant_bisect.analysis.diagnosis.conviction import accused
from quant_bisect.analysis.diagnosis.saturation import kernels_at_risk
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.metrics.slices import small_slices
from quant_bisect.metrics.spread import Spread
from tests import oracle


def save_data(feeds):
    np.savez(
        "model.data.npz", **{name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]}
    )


def only_on(path, tensor):
    """The file with every other activation quantizer bypassed, by plain editing."""
    model = onnx.load(path)
    source = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "QuantizeLinear"}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and source.get(node.input[0], tensor) != tensor:
            name = source[node.input[0]]
            op = "Relu" if name.startswith("relu") else "Identity"
            node.CopyFrom(onnx.helper.make_node(op, [name], node.output))
    onnx.save(model, "one.onnx")
    return "one.onnx"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cause", faults.PLANTERS)
def test_every_cause_is_named_and_healthy_twins_are_not(cause, seed, tmp_path, cli):
    planted = faults.plant(cause, seed, tmp_path)
    result = diagnose(planted.model, planted.broken, data=planted.feeds)
    assert faults.mistake(cause, planted, result.findings) is None
    assert diagnose(planted.healthy_model, planted.healthy, data=planted.feeds).findings == ()
    save_data(planted.feeds)
    assert f"1. {cause}" in cli("diagnose", "model.onnx", "broken.onnx", "--json", "d.json").out
    assert json.loads(Path("d.json").read_text())["findings"][0]["cause"] == cause


@pytest.mark.parametrize(
    "cause",
    [
        "activation-outliers",
        "softmax-underflow",
        "mask-constant",
        "clipping",
        "data-mismatch",
        "weight-granularity",
    ],
)
def test_the_printed_command_cures_it(cause, tmp_path, cli):
    planted = faults.plant(cause, 3, tmp_path)
    save_data(planted.feeds)
    cli(*shlex.split(diagnose("model.onnx", "broken.onnx").findings[0].command)[1:])
    (cured,) = Path().glob("model.*.onnx")
    feed = planted.feeds[0]
    keep = feed["mask"] == 1 if "mask" in feed else ...
    exact, old, new = (
        next(iter(oracle.run(p, feed).values()))[keep] for p in ("model.onnx", "broken.onnx", cured)
    )
    assert np.linalg.norm(new - exact) < 0.3 * np.linalg.norm(old - exact)


@pytest.mark.parametrize("seed", [1, 3])
def test_the_guilty_are_those_that_brute_force_finds(seed, tmp_path):
    planted = faults.plant("activation-outliers", seed, tmp_path)
    none_on = Path(only_on(planted.broken, None)).rename("none.onnx")
    damage = {
        tensor: 1
        - oracle.output_cosine(none_on, only_on(planted.broken, tensor), planted.feeds[:3])
        for tensor in oracle.scales(planted.broken)
    }
    (finding,) = diagnose(planted.model, planted.broken, data=planted.feeds).findings
    assert {t for t, d in damage.items() if d > 0.01} <= set(finding.tensors)
    assert all(damage[tensor] > 0.001 for tensor in finding.tensors if tensor in damage)


def test_outliers_are_placed_and_a_smaller_fault_is_not_masked(quantized):
    net = small.Builder(0)
    spike = np.zeros((12, 16), np.float32)
    spike[5, 3] = 500
    x = net.input("x", [1, 12, 16])
    normed = []
    for block in range(8):
        normed.append(net.norm(x, 16))
        y = (net.mlp if block % 2 else net.attention)(normed[-1], 16)
        x = net.op("Add", x, net.op("Add", y, spike) if block == 5 else y)
    clipped = normed[1].name
    files = quantized(net.finish(y=net.norm(x, 16)), samples=16)
    files.edit_twin(mutations.rescale, clipped, 0.15)
    first, second = diagnose(files.model).findings
    assert (first.cause, second.cause, second.tensors) == (
        "activation-outliers",
        "clipping",
        (clipped,),
    )
    evidence = first.evidence
    assert (evidence["born_in"], evidence["channels"], evidence["tokens"]) == ("L2_mlp", [3], [5])
    assert evidence["residual_sums"] == 3
    assert evidence["codes_left"] <= 5


def test_figures_and_exclusions_hold_outside_the_product(tmp_path):
    planted = faults.plant("activation-outliers", 1, tmp_path)
    result = diagnose(planted.model, planted.broken, data=planted.feeds, output="cured.onnx")
    again = quantize_with_ort(
        planted.model, "again.onnx", planted.feeds, nodes_to_exclude=list(result.excluded_nodes)
    )
    assert oracle.output_cosine(planted.model, planted.broken, planted.feeds) < 0.95
    assert oracle.output_cosine(planted.model, again, planted.feeds) > 0.99
    cured = oracle.output_cosine(planted.model, "cured.onnx", planted.feeds)
    assert result.after.cosine == pytest.approx(cured, abs=2e-3)
    assert all(
        r.cdf[-1] == pytest.approx(1) and list(r.cdf) == sorted(r.cdf) for r in result.ranges
    )


def test_findings_use_the_float_models_names(tmp_path):
    planted = faults.plant("weight-granularity", 0, tmp_path)
    onnx.save(mutations.scramble(onnx.load(planted.broken)), planted.broken)
    findings = diagnose(planted.model, planted.broken, data=planted.feeds).findings
    assert faults.mistake("weight-granularity", planted, findings) is None


def test_without_data_only_the_parameters_are_checked(tmp_path):
    planted = faults.plant("degenerate-parameter", 0, tmp_path)
    result = diagnose(planted.model, planted.broken)
    assert faults.mistake("degenerate-parameter", planted, result.findings) is None
    assert (result.before, result.trials) == (None, 0)
    assert "--data" in result.next_command


def test_another_checkpoint_is_a_graph_mismatch(quantized):
    files = quantized(small.transformer(seed=1))
    onnx.save(small.transformer(seed=2), files.model)
    assert [finding.cause for finding in diagnose(files.model).findings] == ["graph-mismatch"]


@pytest.mark.parametrize("seed", range(4))
def test_saturation_equals_pairwise_int16_arithmetic(seed, tmp_path):
    planted = faults.plant("runtime-mismatch", seed, tmp_path)
    kernel = list(kernels_at_risk(pair_up(read(planted.model), read(planted.broken))))[-1]
    name, encoding = kernel.layer.inputs[0], kernel.data.encoding
    found = oracle.run(planted.broken, planted.feeds[0], [name, kernel.layer.output], literal=True)
    emulated = kernel.saturated(found[name], found[kernel.layer.output])

    zero = int(encoding.zero_point) - encoding.limits[0]
    codes = np.rint(found[name] / encoding.scale).astype(int) + zero
    weight = oracle.initializers(planted.broken)[kernel.weight.tensor].astype(int)
    if kernel.layer.op == "Conv":
        row, weight, value = (
            codes[0, :, :3, :3].transpose(1, 2, 0),
            weight[0].transpose(1, 2, 0),
            emulated[0, 0, 0, 0],
        )
    else:
        row, weight, value = codes[0, 0], weight[:, 0], emulated[0, 0, 0]
    pairs = (row * weight).reshape(-1, 2).sum(axis=1).clip(-32768, 32767)
    step = encoding.scale * kernel.weight.encoding.scale
    assert value == pytest.approx((pairs.sum() - zero * weight.sum()) * step, rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_spread_keeps_the_extremes_and_the_shares(seed):
    rng = np.random.default_rng(seed)
    tensor = rng.standard_normal((1, 3000, 32), np.float32)
    tensor[0, rng.integers(3000, size=2), 7] = 500, -90
    spread = Spread.draw(tensor, -1, 4096, rng)
    assert spread.extremes == (-90, 500)
    assert spread.share(np.abs(spread.values) > 1) == pytest.approx(
        (np.abs(tensor) > 1).mean(), abs=0.05
    )


def test_slices_are_kinds_of_value_and_not_peaks():
    rng = np.random.default_rng(0)
    detections = rng.random((1, 84, 50)) * np.where(np.arange(84) < 4, 640, 1)[:, None]
    for tensor, axis in (
        (detections, -2),
        (detections.transpose(0, 2, 1), -1),
        (detections[0], -2),
    ):
        assert [(s.axis, s.indices) for s in small_slices([tensor])] == [
            (axis, tuple(range(4, 84)))
        ]
    poses = rng.uniform(0.3, 1, (8, 1, 51)) * np.tile([640, 12, 1], 17)
    assert small_slices(list(poses))[-1].indices == tuple(range(2, 51, 3))
    heat = 0.01 * rng.random((1, 1, 20, 20))
    heat[0, 0, 4, 9] = 10
    assert small_slices([heat]) == small_slices(list(rng.standard_normal((8, 1, 1000)))) == ()


@pytest.mark.parametrize("place", range(4))
def test_a_fault_in_one_sample_is_found_wherever_it_falls(place, tmp_path):
    planted = faults.plant("clipping", 0, tmp_path)
    quiet = [{"x": feed["x"].clip(0, 0.1) * 3} for feed in planted.feeds[:7]]
    result = diagnose(planted.model, planted.broken, data=[*quiet, planted.feeds[7 + place]])
    assert faults.mistake("clipping", planted, result.findings) is None


def test_a_set_whose_halves_harm_only_together_is_charged():
    class Plain:
        symptom, family, notable, error = None, None, False, 0.01

    suspects = [Plain() for _ in range(8)]
    pair = set(suspects[:2])
    bisection = Bisection(suspects, thorough=True)
    while sets := bisection.ask():
        bisection.tell([0.3 * (pair <= set(chosen)) for chosen in sets])
    (charge,) = accused(bisection.parts)
    assert (set(charge.suspects), charge.damage) == (pair, pytest.approx(0.3))


def test_the_damage_of_wiped_out_channels_is_measured(quantized):
    net = small.Builder(0)
    weight = net.random(16, 32) * np.where(np.arange(32) % 2, 1, 1e-3).astype("f")
    files = quantized(net.finish(y=net.op("MatMul", net.input("x", [1, 12, 16]), weight)))
    (finding,) = diagnose(files.model).findings
    assert (finding.cause, finding.evidence["rounding_error"] > 0.4) == ("weight-granularity", True)
    assert (
        0 < finding.damage < 1 - oracle.output_cosine(files.model, files.twin, files.feeds) + 1e-3
    )
