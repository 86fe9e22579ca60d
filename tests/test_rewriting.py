"""The edits and the maths that `fix` and `quantize` are made of."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from fixtures import small
from quant_bisect.calib import rounding
from quant_bisect.calib.design import Design, Gauge
from quant_bisect.calib.smoothing import Member, Smoothing
from quant_bisect.calib.statistics import Channels
from quant_bisect.calib.survey import survey
from quant_bisect.graph import recipe_file
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import find_layers
from quant_bisect.graph.lowering import write
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import AddQuantizer, Recipe, Rescale, SetCodes, SwitchOff
from quant_bisect.graph.shapes import tensor_shapes
from quant_bisect.graph.spans import Spans
from quant_bisect.progress import SILENT
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets.placement import Form, on_layers
from tests import oracle


def loaded(proto):
    onnx.save(proto, "model.onnx")
    flow = Flow(read(Path("model.onnx")))
    return flow, list(find_layers(flow))


def spelled_out_norm():
    net = small.ConvBuilder(0)
    x = net.linear(net.input("x", [1, 12, 8]), 8, 16)
    x = net.op("Add", net.op("Mul", net.op("Tanh", x), 1 + net.random(16) / 9), net.random(16))
    y = net.op("MatMul", x, net.random(16, 16))
    return net.finish(y=net.op("Add", net.op("Tanh", y), net.linear(x, 16, 16)))


def shuffled_channels():
    net = small.ConvBuilder(0)
    x = net.op("Reshape", net.unit(net.input("x", [1, 3, 4, 4]), 3, 8), np.array([1, 2, 4, 4, 4]))
    x = net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1, 3, 4]), np.array([1, 8, 4, 4]))
    return net.finish(y=net.conv(x, 8, 8))


def tokens_as_channels():
    net = small.ConvBuilder(0)
    x = net.op("Transpose", net.norm(net.input("x", [1, 8, 8]), 8), perm=[0, 2, 1])
    return net.finish(y=net.linear(x, 8, 8))


def mean_of_channels():
    net = small.ConvBuilder(0)
    x = net.op("ReduceMean", net.linear(net.input("x", [1, 8, 8]), 8, 8), axes=[2], keepdims=0)
    return net.finish(y=net.linear(x, 8, 8))


def attention_with_a_sink():
    net = small.ConvBuilder(0)
    x = net.input("x", [1, 8, 8])
    weights = net.op("Mul", net.op("Softmax", net.linear(x, 8, 8)), np.float32(0.5))
    return net.finish(y=net.linear(net.op("MatMul", weights, net.linear(x, 8, 8)), 8, 8))


def shared_constants():
    net = small.ConvBuilder(0)
    x = net.norm(net.input("x", [1, 12, 8]), 8)
    proto = net.finish(y=net.linear(net.norm(net.linear(x, 8, 8), 8), 8, 8))
    for op in ("LayerNormalization", "MatMul"):
        first, second = (node for node in proto.graph.node if node.op_type == op)
        second.input[1:] = first.input[1:]
    return proto


@pytest.mark.parametrize(
    ("build", "least"),
    [
        (small.transformer, 12),
        (small.text_encoder, 4),
        (small.decoder, 12),
        (small.conformer, 14),
        (small.resnet, 7),
        (small.plain_cnn, 4),
        (small.detector, 4),
        (spelled_out_norm, 1),
        (shared_constants, 2),
        (shuffled_channels, 0),
        (tokens_as_channels, 0),
        (mean_of_channels, 0),
        (attention_with_a_sink, 1),
    ],
)
def test_any_smoothing_folded_into_its_span_changes_no_output(build, least):
    proto, rng = build(), np.random.default_rng(0)
    flow, layers = loaded(proto)
    shapes = {name: value.shape for name, value in small.samples(proto, 1)[0].items()}
    placement, finder = (
        on_layers(layers, Form()),
        Spans(flow, layers, tensor_shapes(flow.graph, shapes)),
    )
    spans = {span: layer for layer in layers if (span := finder.around(layer))}
    gauges = [
        Gauge(
            Smoothing(rng.uniform(0.3, 3, x.fan_in), rng.normal(size=x.fan_in) * span.shiftable),
            (placement.inputs[x],),
            span,
        )
        for span, x in spans.items()
    ]
    write(
        flow.graph, Recipe(tuple(Design(placement, gauges).constants({}, gauges))), Path("o.onnx")
    )
    feed = small.samples(proto, 1)[0]
    expected, found = (
        ReferenceEvaluator(path).run(None, feed) for path in ("model.onnx", "o.onnx")
    )
    assert len(spans) >= least
    for a, b in zip(expected, found, strict=True):
        np.testing.assert_allclose(b, a, atol=2e-4 * np.abs(a).max())


@pytest.mark.parametrize("seed", range(12))
def test_rows_times_matrices_are_the_convolution(seed):
    rng, net = np.random.default_rng(seed), small.ConvBuilder(seed)
    rank, group, kernel = rng.integers(1, 3), int(rng.choice([1, 2, 4])), int(rng.integers(1, 4))
    options = {
        "strides": rng.integers(1, 3, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, 2, 2 * rank).tolist(),
    }
    weight = net.random(8, 4 // group, *[kernel] * rank)
    proto = net.finish(
        y=net.op("Conv", net.input("x", [2, 4, *[7] * rank]), weight, group=group, **options)
    )
    (layer,), feed = loaded(proto)[1], small.samples(proto, 1)[0]
    rows = layer.rows(feed["x"], 10**6, rng)
    found = np.einsum("rgk,gko->rgo", rows.reshape(len(rows), group, -1), layer.matrices())
    expected = np.moveaxis(ReferenceEvaluator(proto).run(None, feed)[0], 1, -1)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)
    np.testing.assert_array_equal(layer.stored(layer.matrices()), weight)


def test_an_operand_is_quantized_for_its_own_node_only():
    proto = small.transformer(1, post_norm=True)
    flow, layers = loaded(proto)
    layer, coarse = layers[-2], Encoding.unit(TensorProto.INT8).with_scale(0.5)
    write(flow.graph, Recipe((AddQuantizer(layer.name, coarse, 0),)), Path("o.onnx"))
    feed, residual = small.samples(proto, 1)[0], proto.graph.node[-2]
    found = oracle.run(
        "o.onnx", feed, [layer.data, layer.name, *residual.input, *residual.output], True
    )
    rounded = np.rint(found[layer.data] / 0.5) * 0.5
    np.testing.assert_allclose(found[layer.name], rounded @ layer.weight, atol=1e-5)
    assert layer.data in residual.input
    np.testing.assert_allclose(found[residual.output[0]], sum(found[n] for n in residual.input))


def test_a_trial_sees_a_quantizer_on_an_output():
    proto = small.transformer(1)
    graph, feed = loaded(proto)[0].graph, small.samples(proto, 1)[0]
    pair, coarse = pair_up(graph, graph), Encoding.unit(TensorProto.INT8).with_scale(0.5)
    with Runtime() as runtime:
        case, evaluator = (
            Answers(runtime, pair).case(feed),
            Evaluator(runtime, pair, pair.objective),
        )
        (found,) = evaluator.outputs(Recipe((AddQuantizer("y", coarse),)), case)
    np.testing.assert_array_equal(found, np.rint(oracle.run("model.onnx", feed)["y"] * 2) / 2)


@pytest.mark.parametrize("inputs", [48, 1300])
def test_compensated_rounding_beats_the_nearest_on_other_rows(inputs):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((12, inputs), np.float32)
    rows = rng.standard_normal((1, 2400, 12), np.float32) @ mixing
    rows += 0.3 * rng.standard_normal(rows.shape, np.float32)
    steps = rng.uniform(-6, 6, (1, inputs, 10)).astype(np.float32)
    codes, left = rounding.compensated(steps, rows[:, :2000], 7)
    errors = [np.square(rows[:, 2000:] @ (x - steps)).sum() for x in (np.rint(steps), codes)]
    assert (codes == np.rint(codes)).all()
    assert np.abs(codes).max() <= 7
    assert errors[1] < errors[0] / 2
    assert left == pytest.approx(errors[1] / errors[0], rel=0.3)


def test_the_nearest_codes_are_kept_where_inputs_are_independent():
    rng = np.random.default_rng(0)
    steps = rng.uniform(-6, 6, (1, 64, 10)).astype(np.float32)
    codes, left = rounding.compensated(steps, rng.standard_normal((1, 80, 64), np.float32), 7)
    assert left == 1
    np.testing.assert_array_equal(codes, np.rint(steps))


def test_a_range_leaves_room_only_where_unseen_samples_would_reach_further():
    rng = np.random.default_rng(0)

    def reach(draw):
        first, *rest = (
            Channels.of(draw((50, 8)).astype(np.float32), -1, 32, rng) for _ in range(8)
        )
        for fold, other in enumerate(rest, 1):
            first = first.merged(other, fold)
        return Member(first).alone(Form()).bounds.high / first.extremes.high

    assert reach(lambda shape: rng.uniform(0, 1, shape)) < 1.2
    assert reach(lambda shape: rng.pareto(2, shape)) > 1.2


@pytest.mark.parametrize("seed", range(8))
def test_a_survey_finds_planted_culprits_in_few_trials(seed):
    rng = np.random.default_rng(seed)
    truth = rng.uniform(0, 2e-5, 100)
    truth[guilty := rng.choice(100, 2, replace=False)] = 3e-3, 2e-3
    asked = []

    def measure(sets):
        asked.extend(sets)
        return [truth[list(items)].sum() for items in sets]

    found = survey([list(range(100))], dict.fromkeys(range(100), 1.0), measure, 24, SILENT)
    assert set(sorted(found, key=found.get)[-2:]) == set(guilty)
    assert len(asked) <= 26


def test_every_kind_of_edit_survives_json():
    grid = Encoding.unit(TensorProto.INT4).covering(0.0, np.linspace(1, 2, 9), symmetric=True)
    codes = np.arange(-7, 2, dtype=np.int8)
    edits = (
        AddQuantizer("a", Encoding.unit(TensorProto.UINT8).covering(-0.1, 1 / 3, symmetric=False)),
        SwitchOff("b"),
        Rescale("c", 1, np.float32([0.1]), None),
        SetCodes("d", None, grid, codes),
    )
    back = recipe_file.from_json(*recipe_file.to_json(Recipe(edits))).edits
    assert back[:2] == edits[:2]
    assert (back[2].gain.tobytes(), back[2].offset) == (edits[2].gain.tobytes(), None)
    assert (back[3].place, back[3].encoding, back[3].codes.tolist()) == (None, grid, codes.tolist())
