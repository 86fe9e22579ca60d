import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from fixtures import mutations, small
from fixtures.peer import quantize_with_ort
from quant_bisect import InputError, trace
from tests.test_blocks import TOPOLOGIES


def cosines(result):
    return {
        probe.label.replace(probe.tensor, "") + probe.tensor: probe.cosine
        for probe in result.probes
    }


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_every_tensor_is_found_in_a_scrambled_twin(topology, quantized):
    files = quantized(TOPOLOGIES[topology][0](), samples=2)
    by_name = cosines(trace(files.model, layers="all"))
    files.edit_twin(mutations.scramble)
    assert cosines(trace(files.model, layers="all")) == pytest.approx(by_name, abs=2e-3)


@pytest.mark.parametrize("relu6", [False, True])
def test_an_absorbed_clamp_is_applied_before_comparing(relu6, quantized):
    files = quantized(small.plain_cnn(relu6=relu6))
    assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(files.twin).graph.node}
    result = trace(files.model, layers="all")
    assert {"Relu", "Clip"} & {probe.op for probe in result.probes}
    assert min(probe.cosine for probe in result.probes) > 0.99


def test_a_folded_batch_norm(tmp_path):
    def build(folded):
        net = small.ConvBuilder(0)
        x = net.input("image", [1, 4, 8, 8])
        for _ in range(3):
            weight, gain, shift = net.random(4, 4, 3, 3, scale=0.2), net.random(4), net.random(4)
            if folded:
                x = net.op("Conv", x, weight * gain[:, None, None, None], shift, pads=[1] * 4)
            else:
                x = net.op("Conv", x, weight, pads=[1] * 4)
                x = net.op("BatchNormalization", x, gain, shift, 0 * gain, 0 * gain + 1)
            x = net.op("Relu", x)
        return net.finish(logits=net.classifier(x, 4))

    onnx.save(build(False), "model.onnx")
    onnx.save(build(True), "folded.onnx")
    feeds = small.samples(build(False), 8)
    result = trace(
        "model.onnx", quantize_with_ort("folded.onnx", tmp_path / "q.onnx", feeds), data=feeds
    )
    assert len(result.probes) == 4
    assert min(probe.cosine for probe in result.probes) > 0.99


def test_a_gemm_that_became_matmul_and_add(tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((3, 8, 8), np.float32)
    biases = 5 * rng.standard_normal((3, 8), np.float32)
    for name in ("gemm", "split"):
        nodes, stored = [], []
        for i in range(3):
            weight = weights[i] if name == "gemm" else weights[i].T
            stored += map(numpy_helper.from_array, (weight, biases[i]), (f"w{i}", f"b{i}"))
            if name == "gemm":
                nodes.append(
                    helper.make_node("Gemm", [f"x{i}", f"w{i}", f"b{i}"], [f"t{i}"], transB=1)
                )
            else:
                nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"t{i}"]))
                nodes.append(helper.make_node("Add", [f"t{i}", f"b{i}"], [f"u{i}"]))
            nodes.append(helper.make_node("Tanh", nodes[-1].output, [f"x{i + 1}"]))
        ends = [
            [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 8])] for x in ("x0", "x3")
        ]
        graph = helper.make_graph(nodes, name, *ends, stored)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            f"{name}.onnx",
        )
    result = trace("gemm.onnx", "split.onnx", layers="all")
    assert [probe.tensor for probe in result.probes] == ["t0", "x1", "t1", "x2", "t2", "x3"]
    assert min(probe.cosine for probe in result.probes) > 0.9999


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (small.resnet, "one takes"),
        (small.text_encoder, "inputs"),
        (lambda: small.transformer(width=24), "layers match"),
        (lambda: small.transformer(seed=5), "other weights"),
    ],
)
def test_unrelated_models_are_refused(other, cause, quantized):
    files = quantized(other())
    onnx.save(small.transformer(), "mine.onnx")
    with pytest.raises(InputError, match=f"not the same model: .*{cause}"):
        trace("mine.onnx", files.twin)


@pytest.mark.parametrize("undone", [True, False])
def test_equalized_channels_are_not_damage_unless_left_in(undone):
    def build(gain):
        net = small.ConvBuilder(0)
        x = net.input("image", [1, 4, 8, 8])
        for scale in (gain[:, None], 1 / gain[None] if undone else 1, 1):
            weight = net.random(4, 4, 3, 3, scale=0.2) * np.float32(scale)[..., None, None]
            x = net.op("Relu", net.op("Conv", x, weight, pads=[1] * 4))
        return net.finish(y=x)

    onnx.save(build(np.ones(4)), "model.onnx")
    onnx.save(build(np.array([0.2, 5, 1, 3])), "twin.onnx")
    assert (trace("model.onnx", "twin.onnx").probes[0].cosine > 0.9999) == undone
