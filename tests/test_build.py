import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from fixtures import small
from quant_bisect import InputError, build, recalibrate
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
    with pytest.raises(InputError, match="--target tensorrt") as caught:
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
