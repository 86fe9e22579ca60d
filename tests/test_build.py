import importlib.util
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantFormat, QuantType

from fixtures import nested, small
from quant_bisect import InputError, build, fix, recalibrate
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.reading import read
from quant_bisect.graph.work import layer_work
from quant_bisect.runtime.engines import open_engine, require_gpu
from quant_bisect.targets.half import to_half
from quant_bisect.targets.tensorrt_engine import Backend, build_engine, installed_backends
from tests import oracle

needs_rtx = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx"
)
FILES = {
    "defaults": (small.transformer, {}),
    "uint8": (small.resnet, {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}),
    "relu6": (lambda: small.plain_cnn(relu6=True), {"per_channel": True}),
    "int16": (small.plain_cnn, {"activation_type": QuantType.QInt16}),
}


def offenders(path):
    values = oracle.initializers(path)
    nodes = [node for node in onnx.load(path).graph.node if "uantizeLinear" in node.op_type]
    zeros = {node.name: values[node.input[2]] for node in nodes}
    return [name for name, zero in zeros.items() if zero.any() or zero.dtype != np.int8]


def test_every_offending_node_is_named_at_once(quantized):
    files = quantized(small.transformer())
    with pytest.raises(InputError, match="--float") as caught:
        build(files.twin)
    assert set(offenders(files.twin)) <= set(str(caught.value).replace(",", " ").split())
    assert not list(Path().glob("*.engine"))


def test_qoperator_files_are_refused(quantized):
    with pytest.raises(InputError, match="QOperator"):
        build(quantized(small.plain_cnn(), quant_format=QuantFormat.QOperator).twin)


@pytest.mark.parametrize("kind", FILES)
def test_conversion_keeps_the_model_right(kind, quantized):
    files = quantized(FILES[kind][0](), samples=16, **FILES[kind][1])
    result = recalibrate(files.model, layers="L1", target="tensorrt", evaluations=0)
    assert result.stages[1].step.value == "converted"
    assert offenders(files.twin)
    assert not offenders(result.output)
    assert oracle.output_cosine(files.model, result.output, files.feeds) > 0.995


@needs_rtx
@pytest.mark.parametrize("kind", FILES)
def test_a_converted_file_builds(kind, quantized):
    files = quantized(FILES[kind][0](), **FILES[kind][1])
    converted = recalibrate(files.model, target="tensorrt", evaluations=0).output
    engine = build(converted, backend="rtx").engine
    assert engine.path.name == "model.recal.engine"
    assert engine.path.stat().st_size == engine.size > 1000


@needs_rtx
def test_dynamic_shapes_come_from_the_data():
    onnx.save(small.transformer(1, tokens="tokens"), "model.onnx")
    with pytest.raises(InputError, match="--data"):
        build("model.onnx", backend="rtx")
    feeds = [np.zeros((1, length, 8), np.float32) for length in (9, 4, 9, 30)]
    assert build("model.onnx", data=feeds, backend="rtx").profile == {
        "x": ((1, 4, 8), (1, 9, 8), (1, 30, 8))
    }


@needs_rtx
def test_a_merged_decoder_is_tuned_for_a_step_with_a_past():
    onnx.save(model := nested.merged_decoder(1), "model.onnx")
    feeds = [feed | {"x": feed["x"][:, :1]} for feed in nested.decoder_samples(model, 7)]
    found = build(fix("model.onnx", data=feeds, target="tensorrt").output, data=feeds)
    assert found.profile["past_keys0"] == ((1, 0, 16), (1, 4, 16), (1, 8, 16))
    assert len(found.layers) == 22
    assert all(layer.precision for layer in found.layers)


def lengths(*sizes):
    return [np.zeros((1, size, 8), np.float32) for size in sizes]


@needs_rtx
@pytest.mark.parametrize(
    ("asked", "data", "expected"),
    [
        ({"min_shapes": "x:1x2x8", "opt_shapes": "x:1x5x8", "max_shapes": "x:1x7x8"}, 0, (2, 5, 7)),
        ({"opt_shapes": " 'x' : 1X5X8, "}, 0, (5, 5, 5)),
        ({"min_shapes": "*:1x2x8", "max_shapes": "*:1x7x8"}, 0, (2, 7, 7)),
        ({"max_shapes": "x:1x99x8"}, 1, (4, 9, 99)),
        ({"max_shapes": "x:1x6x8"}, 1, (4, 6, 6)),
        ({"opt_shapes": "x:1x40x8"}, 1, (4, 40, 40)),
    ],
)
def test_shapes_that_are_asked_for_come_first(asked, data, expected):
    onnx.save(small.transformer(1, tokens="tokens"), "model.onnx")
    result = build("model.onnx", data=lengths(9, 4, 9, 30) if data else None, **asked)
    assert tuple(shape[1] for shape in result.profile["x"]) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--opt-shapes 1x12", "Write: ids:1x1,mask:1x1"),
        ("--opt-shapes *:1x0", "is not a name and a shape"),
        ("--opt-shapes id:1x12", "id is not an input"),
        ("--opt-shapes ids:1x12", "leaves out mask"),
        ("--opt-shapes *:12", "does not fit"),
        ("--min-shapes *:1x9 --max-shapes *:1x8", "at least as large"),
        ("--opt-shapes *:1x9 --timing-cache model.onnx", "is an input"),
        ("--opt-shapes *:1x9 --backend tensorrt --compute-capabilities 8.9", "--backend rtx"),
    ],
)
def test_bad_options_are_explained(words, message, cli):
    onnx.save(small.text_encoder(), "model.onnx")
    assert message in cli("build", "model.onnx", *words.split(), code=2).err


def test_work_is_counted_by_hand():
    onnx.save(small.plain_cnn(), "cnn.onnx")
    work = layer_work(Flow(read(Path("cnn.onnx")))).values()
    weights = [8 * 3 * 9, 8 * 8 * 9, 8 * 8 * 9, 8 * 8 * 9, 80]
    assert [layer.weights for layer in work] == weights
    assert [layer.macs for layer in work] == list(np.multiply(weights, [256, 256, 64, 64, 1]))
    onnx.save(small.text_encoder(1), "text.onnx")
    flow = Flow(read(Path("text.onnx")))
    assert {layer.macs for layer in layer_work(flow).values()} == {None}
    work = layer_work(flow, {"ids": (2, 7), "mask": (2, 7)}).values()
    assert [layer.macs for layer in work] == [14 * 16 * 16] * 4 + [14 * 16 * 32] * 2


def for_tensorrt(files):
    return recalibrate(files.model, target="tensorrt", evaluations=0).output


@needs_rtx
def test_the_int8_share_comes_from_the_build_log(quantized, cli):
    files = quantized(small.plain_cnn(), nodes_to_exclude=["node_conv_1"])
    shown = cli("build", for_tensorrt(files), "--json", "build.json", "--backend", "rtx").out
    result = json.loads(Path("build.json").read_text())
    assert [layer["precision"] for layer in result["layers"]] == ["fp32", *["int8"] * 4]
    first, rest = 216 * 256, 576 * (256 + 64 + 64) + 80
    assert result["int8_share"] == pytest.approx(rest / (first + rest))
    assert "Compiled as INT8: 4 of 5 weighted layers, 80.0% of the work." in shown


@needs_rtx
def test_compute_capabilities(cli):
    onnx.save(small.plain_cnn(), "model.onnx")
    assert (
        "on SM86, SM120" in cli("build", "--compute-capabilities", "8.6,sm_120", "model.onnx").out
    )
    assert "8.9" in cli("build", "model.onnx", "--compute-capabilities", "1.0", code=2).err


@needs_rtx
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_timing_cache_is_written_and_another_file_is_spared(monkeypatch):
    onnx.save(small.plain_cnn(), "model.onnx")
    result = build("model.onnx", backend="rtx", timing_cache="new.cache")
    assert "neither read nor written" in result.notices[-1]
    assert not Path("new.cache").exists()
    monkeypatch.setattr(Backend, "module", "tensorrt_rtx")  # It still takes the classic calls.
    build("model.onnx", backend="tensorrt", timing_cache="new.cache")
    assert Path("new.cache").stat().st_size
    Path("notes.txt").write_text("mine" * 100)
    with pytest.raises(InputError, match="not a timing cache"):
        build("model.onnx", backend="tensorrt", timing_cache="notes.txt")
    assert Path("notes.txt").read_text() == "mine" * 100


def has_gpu():
    try:
        require_gpu()
    except InputError:
        return False
    return True


@needs_rtx
def test_timing_without_a_gpu_builds_nothing():
    if has_gpu():
        pytest.skip("needs a machine with no GPU")
    onnx.save(small.plain_cnn(), "model.onnx")
    with pytest.raises(InputError, match="Running an engine needs"):
        build("model.onnx", time=True)
    assert not Path("model.engine").exists()


@needs_rtx
def test_timing_builds_unquantized_twins(quantized, monkeypatch):
    files, models = quantized(small.plain_cnn()), []

    def building(model, *args, **options):
        models.append(onnx.load(model).graph)
        return build_engine(model, *args, **options)

    monkeypatch.setattr("quant_bisect.commands.build.build_engine", building)
    monkeypatch.setattr("quant_bisect.commands.build.require_gpu", lambda: None)
    monkeypatch.setattr("quant_bisect.commands.build.open_engine", lambda *_: nullcontext(list))
    assert list(build(for_tensorrt(files), time=True).latencies_ms) == ["engine", "fp16", "fp32"]
    weights = [{t.data_type for t in graph.initializer if len(t.dims) == 4} for graph in models]
    assert weights == [
        {onnx.TensorProto.INT8},
        {onnx.TensorProto.FLOAT16},
        {onnx.TensorProto.FLOAT},
    ]


def test_an_engine_runs_and_is_timed(quantized):
    if not (has_gpu() and installed_backends()):
        pytest.skip("needs an NVIDIA GPU, TensorRT and Polygraphy")
    files = quantized(small.plain_cnn())
    result = build(for_tensorrt(files), time=True)
    assert list(result.latencies_ms) == ["engine", "fp16", "fp32"]
    with open_engine(result.engine.path, ["logits"]) as session:
        (logits,) = session(files.feeds[0])
    assert oracle.cosines(logits, oracle.run(files.model, files.feeds[0])["logits"]) > 0.99


@pytest.mark.parametrize("make", [small.transformer, small.resnet, small.detector])
def test_half_precision_keeps_the_numbers_and_the_int8_layers(make, quantized):
    files = quantized(make(), per_channel=True)
    to_half(for_tensorrt(files), half := Path("half.onnx"))
    onnx.checker.check_model(half, full_check=True)
    assert np.float32 not in {
        v.dtype.type for v in oracle.initializers(half).values() if v.ndim > 1
    }
    assert {v.dtype for v in oracle.run(half, files.feeds[0]).values()} == {np.dtype(np.float32)}
    assert oracle.output_cosine(files.model, half, files.feeds) > 0.995
    assert onnx.load(half).metadata_props == onnx.load("model.recal.onnx").metadata_props
    if Backend.RTX in installed_backends():
        assert build(half, backend="rtx").int8_share == pytest.approx(1)


def test_nothing_overflows_between_nodes_that_are_kept():
    net, large = small.Builder(0), np.float32(1e6)
    x = net.linear(net.input("x", [1, 8]), 8, 8)
    proto = net.finish(y=net.op("Tanh", net.op("Div", net.op("Mul", x, large), large)))
    onnx.save(proto, model := Path("model.onnx"))
    to_half(model, Path("half.onnx"), keep=["node_mul_3", "node_div_4"])
    (feed,) = small.samples(proto, 1)
    evaluated = ReferenceEvaluator("half.onnx").run(None, feed)[0]
    assert evaluated == pytest.approx(oracle.run(model, feed)["y"], abs=5e-3)
    with pytest.raises(InputError, match="no node typo"):
        to_half(model, Path("half.onnx"), keep=["typo"])
