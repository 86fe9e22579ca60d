import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import quant_bisect as qb
from fixtures import small
from quant_bisect.calib.blending import blended
from quant_bisect.calib.calibrators import Calibrator, Method
from quant_bisect.calib.observer import Watcher
from quant_bisect.calib.statistics import Channels
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.targets.placement import Form
from tests import oracle

DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(size=200_000),
    "heavy": lambda rng: rng.standard_t(3, 200_000),
    "relu": lambda rng: np.maximum(rng.laplace(size=200_000), 0),
    "shifted": lambda rng: rng.gamma(2, size=200_000) - 0.5,
}
FORMS = {
    "int8": Form(TensorProto.INT8, symmetric=True),
    "uint8": Form(TensorProto.UINT8),
    "int4": Form(TensorProto.INT4, symmetric=True),
    "uint4": Form(TensorProto.UINT4),
}


def calibrated(values, method, form, percentile=99.99, parts=7):
    rng = np.random.default_rng(0)
    seen, *rest = (
        Channels.of(x, None, 1, rng, counted=True) for x in np.array_split(values, parts)
    )
    for other in rest:
        seen = seen.merged(other, 0)
    return Calibrator(method, percentile).bounds(seen, form.grid)


def drawn(name):
    return DISTRIBUTIONS[name](np.random.default_rng(1)).astype(np.float32)


def squared_error(values, low, high, bits, symmetric):
    if symmetric:
        step, least = max(-low, high) / (2 ** (bits - 1) - 1), -(2 ** (bits - 1))
    else:
        step = (high - low) / (2**bits - 1)
        least = np.rint(low / step)
    return np.square(np.rint(values / step).clip(least, least + 2**bits - 1) * step - values).mean()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_max_and_percentile_are_those_of_the_raw_values(name):
    values = drawn(name)
    assert calibrated(values, Method.MAX, FORMS["uint8"]) == (values.min(), values.max())
    for percentile in (99, 99.9, 99.99):
        found = calibrated(values, Method.PERCENTILE, FORMS["int8"], percentile)
        beyond = (np.abs(values) > max(-found.low, found.high)).sum()
        assert beyond == pytest.approx(values.size * (1 - percentile / 100), rel=0.02, abs=3)


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_mse_is_as_good_as_a_brute_force_search(name, kind):
    values, form, bits = drawn(name)[:30_000], FORMS[kind], int(kind[-1])
    shares = np.geomspace(0.02, 1, 120 if form.symmetric else 24)
    ends = [(a, a) for a in shares] if form.symmetric else [(a, b) for a in shares for b in shares]
    errors = (
        squared_error(values, a * values.min(), b * values.max(), bits, form.symmetric)
        for a, b in ends
    )
    found = calibrated(values, Method.MSE, form)
    assert squared_error(values, *found, bits, form.symmetric) <= 1.05 * min(errors)


def divergence(sizes, threshold, levels):
    """TensorRT's, written out with loops over a histogram of the raw values."""
    bins = np.histogram(sizes, 2048, (0, sizes.max()))[0].astype(float)
    bins[0], kept = bins[1], round(threshold / sizes.max() * 2048)
    p, q = bins[:kept].copy(), np.zeros(kept)
    p[-1] += bins[kept:].sum()
    for level in range(levels):
        places = [
            i
            for i in range(-(-level * kept // levels), -(-(level + 1) * kept // levels))
            if bins[i]
        ]
        q[places] = bins[places].mean() if places else 0
    p, q = p[p > 0] / p.sum(), q[p > 0] / q.sum()
    return (p * np.log(p / q)).sum() if q.all() else np.inf


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_entropy_agrees_with_a_brute_force_search(name, kind):
    values, levels = drawn(name), {"int8": 127, "int4": 7}[kind]
    sizes, found = np.abs(values), calibrated(values, Method.ENTROPY, FORMS[kind])
    thresholds = sizes.max() * np.arange(128, 2049, 8) / 2048
    best = min(thresholds, key=lambda threshold: divergence(sizes, threshold, levels))
    assert max(-found.low, found.high) == pytest.approx(best, rel=0.2)


@pytest.mark.parametrize("calibrator", ["max", "percentile", "entropy", "mse"])
def test_scales_do_not_depend_on_the_batches_and_lengths_may_differ(calibrator):
    onnx.save(proto := small.text_encoder(), "model.onnx")
    singles = small.samples(proto, 12)
    batches = [
        {n: np.concatenate([f[n] for f in singles[i::3]]) for n in singles[0]} for i in range(3)
    ]
    short = {name: value[:, :5] for name, value in singles[0].items()}
    found = [
        oracle.scales(
            qb.quantize(
                "model.onnx",
                data=[*data, short],
                eval_data=small.samples(proto, 2, 5),
                calibrator=calibrator,
            ).output
        )
        for data in (singles, batches)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_a_second_calibrator_takes_no_second_pass(quantized, monkeypatch):
    model, passes, watch = quantized(small.transformer(1), 16).model, [], Watcher.watch
    monkeypatch.setattr(Watcher, "watch", lambda *args: passes.append(1) or watch(*args))
    first = qb.quantize(model, calibrator="mse", output="first.onnx").output
    qb.quantize(model, calibrator="entropy", bits=4)
    assert len(passes) == 12
    assert qb.quantize(model, calibrator="mse").output.read_bytes() == first.read_bytes()
    for file in Path(".qbisect").glob("statistics-*"):
        file.write_bytes(file.read_bytes()[:500])
    assert qb.quantize(model, calibrator="mse").output.read_bytes() == first.read_bytes()
    onnx.save(small.transformer(1, seed=1), model)
    qb.quantize(model)
    assert len(passes) == 36


@pytest.mark.parametrize("tensors", ["weighted", "all"])
@pytest.mark.parametrize(
    "build",
    [
        small.text_encoder,
        partial(small.transformer, 1),
        small.resnet,
        partial(small.plain_cnn, relu6=True),
    ],
)
@pytest.mark.parametrize(
    ("options", "activations", "weights", "least"),
    [
        ({}, "UINT8", "INT8", 0.995),
        ({"symmetric": True, "per_channel": False}, "INT8", "INT8", 0.99),
        ({"bits": 4}, "UINT4", "INT4", 0.6),
        ({"bits": 4, "symmetric": True}, "INT4", "INT4", 0.5),
        ({"weight_bits": 4, "symmetric": True}, "INT8", "INT4", 0.9),
        ({"activation_bits": 16}, "UINT16", "INT8", 0.999),
    ],
)
def test_every_scheme_has_its_types_and_runs(
    quantized, build, tensors, options, activations, weights, least
):
    files = quantized(build(), samples=16)
    saved = onnx.load(path := qb.quantize(files.model, tensors=tensors, **options).output)
    onnx.checker.check_model(saved, full_check=True)
    stored = {tensor.name: tensor for tensor in saved.graph.initializer}
    quantizers = [n for n in saved.graph.node if n.op_type == "QuantizeLinear"]
    held = [
        n
        for n in saved.graph.node
        if n.input[0] in stored
        and len(stored[n.input[0]].dims) > 1
        and n.op_type == "DequantizeLinear"
    ]
    kinds = {TensorProto.DataType.Name(stored[n.input[2]].data_type) for n in quantizers}
    assert kinds == {activations}
    assert {TensorProto.DataType.Name(stored[n.input[0]].data_type) for n in held} == {weights}
    assert {bool(stored[n.input[1]].dims) for n in held} == {options.get("per_channel", True)}
    assert oracle.output_cosine(files.model, path, files.feeds) > least


def error(files, **options):
    path, feeds = (
        qb.quantize(files.model, **options).output,
        small.samples(onnx.load(files.model), 16, 9),
    )
    return 1 - oracle.output_cosine(files.model, path, feeds)


def test_each_addition_helps_where_it_should(quantized):
    from tests.test_fix import uneven_channels

    uneven = quantized(uneven_channels(), 32)
    assert error(uneven, smoothquant=True) < error(uneven) / 4
    assert error(uneven, smoothquant=True, tensors="all") < error(uneven, tensors="all") / 2
    cnn, plain = quantized(small.plain_cnn(), 32), {"weight_bits": 4}
    assert error(cnn, **plain, bias_correction=True) < error(cnn, **plain) / 2
    narrow = quantized(small.transformer(2, width=32), 32)  # Its 8 features make inputs alike.
    both = error(narrow, **plain, bias_correction=True, rounding=True)
    assert both < 0.7 * error(narrow, **plain, bias_correction=True)


def test_noisyquants_noise_is_taken_out_again(quantized):
    files = quantized(small.transformer(2), 32)
    plain = onnx.load(qb.quantize(files.model, activation_bits=4, output="plain.onnx").output)
    noisy = onnx.load(qb.quantize(files.model, activation_bits=4, noisyquant=True).output)
    assert noisy.graph.initializer != plain.graph.initializer
    for node in noisy.graph.node:
        if node.op_type == "QuantizeLinear":
            reader = next(n for n in noisy.graph.node if node.output[0] in n.input)
            reader.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], reader.output))
    a, b = (ReferenceEvaluator(m).run(None, files.feeds[0])[0] for m in (str(files.model), noisy))
    assert oracle.cosines(a, b).min() > 0.999


def test_esc_beats_the_baselines_at_4_bits_and_repeats_with_its_seed(quantized):
    files, scheme = (
        quantized(small.transformer(2), 48),
        {"bits": 4, "tensors": "all", "symmetric": True},
    )
    baselines = [
        error(files, **scheme, calibrator=name) for name in ("max", "percentile", "entropy")
    ]
    assert error(files, **scheme, calibrator="esc", evaluations=30, output="a.onnx") < min(
        baselines
    )
    qb.quantize(files.model, **scheme, calibrator="esc", evaluations=30, output="b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_each_family_takes_the_grids_that_suit_it(quantized):
    """The planted loss is each grid's distance from the one that is right for its family."""
    groups = find_groups(read(quantized(small.transformer(1)).twin))
    families, right = [groups[:4], groups[4:9], groups[9:]], [2.0, 0.5, 1.0]

    def steps(recipe):
        return [{recipe.encoding(g.members[0]).step for g in family} for family in families]

    def measure(_, recipes, cases):
        errors = [sum(abs(s - x) for (s,), x in zip(steps(r), right, strict=True)) for r in recipes]
        return SimpleNamespace(total=np.outer(errors, np.ones(len(cases))))

    recipes = [
        UNCHANGED.then(e for g in groups for e in g.set_to(g.members[0].encoding.with_scale(step)))
        for step in (0.5, 1.0, 2.0)
    ]
    assert steps(blended(recipes, families, measure, range(6), 0.02)) == [{step} for step in right]


def test_the_papers_recipe_moves_only_the_inputs_of_layers_and_norms(quantized):
    model = quantized(proto := small.decoder(1)).model
    feeds = [
        f | {"labels": oracle.run(model, f)["logits"].argmax(-1)} for f in small.samples(proto, 8)
    ]
    common = {"data": feeds, "bits": 4}
    result = qb.quantize(model, **common, preset="paper", objective="accuracy")
    widest = qb.quantize(
        model, **common, calibrator="max", symmetric=True, tensors="all", output="max.onnx"
    )
    old, new = oracle.scales(widest.output), oracle.scales(result.output)
    weights = {tensor.name for tensor in proto.graph.initializer}
    readers = (n for n in proto.graph.node if n.op_type in ("MatMul", "LayerNormalization"))
    inputs = {node.input[0] for node in readers if node.input[1] in weights}
    moved = {name.removesuffix("_copy") for name in old if old[name] != new[name]}
    assert inputs <= moved
    assert all(name.startswith(("transpose", "matmul")) for name in moved - inputs)
    assert not any(name.startswith(("softmax", "mul")) for name in moved)
    assert abs(result.evaluations - 100) <= 6
    assert result.passes == result.evaluations * 6


@pytest.mark.parametrize("calibrator", ["max", "percentile", "entropy", "mse"])
def test_recalibrate_takes_the_same_calibrators(quantized, cli, calibrator):
    files = quantized(small.transformer(1), 1)
    cli(
        "recalibrate",
        "model.onnx",
        "--calibrator",
        calibrator,
        "--percentile",
        "90",
        "--json",
        "r.json",
    )
    step, values = oracle.scales("model.recal.onnx")["x"], files.feeds[0]["x"]
    size = np.percentile(np.abs(values), 90)
    expected = {"max": np.ptp(values), "percentile": 2 * size}.get(calibrator)
    assert (
        255 * step == pytest.approx(expected, rel=0.05)
        if expected
        else 255 * step <= 1.01 * np.ptp(values)
    )
    assert json.loads(Path("r.json").read_text())["calibrator"] == calibrator


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.int8.onnx"], "already quantized"),
        (["model.onnx", "--preset", "paper"], "--objective"),
        (["model.onnx", "--preset", "paper", "--calibrator", "max"], "Leave them out"),
        (["model.onnx", "--percentile", "0.9999"], "99.99"),
        (["model.onnx", "-o", "model.onnx"], "never overwritten"),
    ],
)
def test_bad_input_is_one_message(quantized, cli, words, message):
    quantized(small.transformer(1))
    assert message in cli("quantize", *words, code=2).err
    assert not Path("model.quant.onnx").exists()


def test_the_command_line_writes_json(quantized, cli):
    quantized(small.transformer(1))
    said = cli("quantize", "model.onnx", "--weight-bits", "4", "--rounding", "--json", "q.json").out
    document = json.loads(Path("q.json").read_text())
    assert "W4A8" in said
    assert (document["scheme"]["weight_bits"], document["additions"]) == (4, ["rounding"])


def test_a_product_that_reads_a_convolution_is_rounded_on_its_own_rows():
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        mixer (float[1, 8, 103] x) => (float[1, 16, 20] y) {
            mixed = Conv(x, kernel)
            y = MatMul(mixed, weight)
        }"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        for name, shape in (("kernel", (16, 8, 3)), ("weight", (101, 20)))
    )
    onnx.save(model, "mixer.onnx")
    feeds = [{"x": rng.standard_normal((1, 8, 103), np.float32).cumsum(-1)} for _ in range(48)]

    plain, rounded = (
        qb.quantize("mixer.onnx", data=feeds[:32], weight_bits=4, rounding=on, output=f"{on}.onnx")
        for on in (False, True)
    )

    before, after = (
        1 - oracle.output_cosine("mixer.onnx", result.output, feeds[32:])
        for result in (plain, rounded)
    )
    assert after < before / 2
