"""`fix --minimal`, and `fix` for TensorRT and for an NPU."""

import importlib.util
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import quant_bisect as qb
from fixtures import faults, small
from tests import oracle

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs RTX")
MODELS = [small.transformer, small.text_encoder, small.conformer, small.resnet, small.detector]
Q, DQ = "QuantizeLinear", "DequantizeLinear"


def literal_error(model, path, feeds):
    runs = (
        [next(iter(oracle.run(p, x, literal=True).values())) for p in (model, path)] for x in feeds
    )
    return 1 - np.mean([oracle.cosines(a, b).mean() for a, b in runs])


def layers(path):
    return Counter(n.op_type for n in onnx.load(path).graph.node if n.op_type in ("Conv", "MatMul"))


@pytest.mark.parametrize(
    "cause",
    ["activation-outliers", "softmax-underflow", "mask-constant", "clipping", "weight-granularity"],
)
def test_minimal_cures_a_planted_fault_with_few_edits(cause, tmp_path):
    planted = faults.plant(cause, 0, tmp_path)
    result = qb.fix(planted.model, planted.broken, data=planted.feeds, minimal=True)
    nodes = onnx.load(planted.broken).graph.node
    assert not qb.gate(planted.model, planted.broken, data=planted.feeds).passed
    assert result.met
    assert {item.tensor for item in result.spared} & set(planted.guilty)
    assert len(result.spared) < sum(node.op_type == DQ for node in nodes) / 2
    assert layers(result.output) == layers(planted.broken)


def test_minimal_edits_nothing_in_a_healthy_file(quantized):
    files = quantized(small.transformer(1), samples=24)
    result = qb.fix(files.model, minimal=True)
    assert (result.met, result.spared) == (True, ())
    assert onnx.load(result.output).graph.node == onnx.load(files.twin).graph.node


@pytest.mark.parametrize("build", MODELS)
def test_tensorrt_gets_symmetric_int8_on_layers_inputs(quantized, build):
    files = quantized(proto := build(), samples=32)
    result = qb.fix(files.model, target="tensorrt")
    values, nodes = oracle.initializers(result.output), onnx.load(result.output).graph.node
    zero_points = [values[node.input[2]] for node in nodes if node.op_type in (Q, DQ)]
    assert all(x.dtype == np.int8 and not x.any() for x in zero_points)
    assert (result.met, result.simulated, result.latency) == (True, True, None)
    assert literal_error(files.model, result.output, small.samples(proto, 8, seed=9)) < 0.003
    assert qb.check_build(result.output).passed


def test_the_shortcut_of_a_convolutions_sum_is_quantized_and_its_branch_is_not(quantized):
    result = qb.fix(quantized(small.resnet(), 32).model, target="tensorrt", min_cosine=0.9)
    nodes = onnx.load(result.output).graph.node
    maker = {name: node.op_type for node in nodes for name in node.output}
    sums = [sorted(maker[name] for name in node.input) for node in nodes if node.op_type == "Add"]
    assert sums == [["Conv", DQ]] * 4


@needs_rtx
@pytest.mark.parametrize("fp16", [False, True])
def test_its_layers_compile_as_int8(quantized, fp16):
    for build in (small.transformer, small.resnet):
        model = quantized(build(), samples=16).model
        built = qb.build(qb.fix(model, target="tensorrt", fp16=fp16).output, backend="rtx")
        assert built.int8_share >= 0.9


def test_fp16_keeps_in_fp32_what_would_overflow(quantized):
    net = small.ConvBuilder(0)
    x = net.linear(net.input("x", [1, 12, 8]), 8, 16)
    large = net.op("Pow", net.op("Mul", x, np.float32(300)), np.float32(2))
    small_again = net.op("Div", net.op("Sqrt", large), np.float32(300))
    files = quantized(proto := net.finish(y=net.mlp(small_again, 16)), samples=16)
    result = qb.fix(files.model, target="tensorrt", fp16=True)
    assert np.float16 in {x.dtype.type for x in oracle.initializers(result.output).values()}
    assert literal_error(files.model, result.output, small.samples(proto, 8, seed=9)) < 0.003


@needs_rtx
def test_build_converts_a_file_that_it_would_refuse(quantized, cli):
    files = quantized(small.resnet(), samples=16)
    assert "--float model.onnx" in cli("build", "model.int8.onnx", code=2).err
    said = cli("build", "model.int8.onnx", "--float", "model.onnx", "--json", "b.json").out
    cosine = oracle.output_cosine(files.model, "model.int8.trt.onnx", files.feeds)
    assert "converted" in said
    assert cosine > 0.99
    assert Path("model.int8.engine").stat().st_size


def npu_operators(path):
    """Each operator on floats, with the types of the quantizers before and after it."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, stored = model.graph, oracle.initializers(path)
    floats = {
        v.name
        for v in (*graph.value_info, *graph.input, *graph.output)
        if v.type.tensor_type.elem_type == 1
    }
    floats |= {name for name, value in stored.items() if value.dtype == np.float32}
    maker = {name: node for node in graph.node for name in node.output}

    def after(name):
        for reader in (node for node in graph.node if name in node.input):
            if reader.op_type in ("Relu", "Clip"):
                yield from after(reader.output[0])
            else:
                yield stored[reader.input[2]].dtype.name if reader.op_type == Q else "float"

    for node in (n for n in graph.node if n.op_type not in (Q, DQ, "Relu", "Clip", "Resize")):
        made = [(maker.get(name), name) for name in node.input if name in floats]
        before = [
            stored[m.input[2]].dtype.name if m and m.op_type == DQ else "float" for m, _ in made
        ]
        varying = [
            kind
            for kind, (m, _) in zip(before, made, strict=True)
            if m and m.input[0] not in stored
        ]
        results = [
            kind for name in node.output if name in floats for kind in [*after(name)] or ["float"]
        ]
        yield node, before, varying + results


def without_biases():
    net = small.ConvBuilder(0)
    x = net.op("MatMul", net.norm(net.input("x", [1, 12, 8]), 8), net.random(8, 16))
    return net.finish(y=net.op("MatMul", net.op("Tanh", x), net.random(16, 16)))


@pytest.mark.parametrize("build", [*MODELS, without_biases])
def test_an_npu_graph_has_no_float_island_and_one_width_for_each_operator(quantized, build):
    files = quantized(proto := build(), samples=32)
    result = qb.fix(
        files.model, target="npu", shapes="*:1x12" if build is small.text_encoder else None
    )
    for node, operands, activations in npu_operators(result.output):
        assert "float" not in operands + activations, node.name
        assert len(set(activations)) <= 1, node.name
    stored, saved = oracle.initializers(result.output), onnx.load(result.output)
    widths = [stored[n.input[2]].dtype.itemsize for n in saved.graph.node if n.op_type == Q]
    assert result.wide_quantizers == (widths.count(2), len(widths))
    assert widths.count(2) <= len(widths) / 4
    assert all(d.dim_value for v in saved.graph.input for d in v.type.tensor_type.shape.dim)
    assert (result.met, result.unsupported) == (True, ())
    assert literal_error(files.model, result.output, small.samples(proto, 8, seed=9)) < 0.003


def test_an_npu_widens_the_tensors_that_carry_an_outlier(tmp_path):
    planted = faults.plant("activation-outliers", 0, tmp_path)
    result = qb.fix(planted.model, data=planted.feeds, target="npu")
    assert result.met
    assert {item.remedy for item in result.spared} == {"16-bit"}
    assert {item.tensor for item in result.spared} & set(planted.guilty)


def test_an_npu_gets_a_float_tail_where_16_bits_are_too_coarse(quantized):
    net = small.ConvBuilder(0)
    x = net.unit(net.input("image", [1, 3, 8, 8]), 3, 8)
    boxes = net.op("Mul", net.op("Sigmoid", net.conv(x, 8, 4)), np.float32(4096))
    scores = net.op("Sigmoid", net.op("Sub", net.conv(x, 8, 12), np.float32(3)))
    joined = net.op("Reshape", net.op("Concat", boxes, scores, axis=1), np.array([1, 16, 64]))
    files = quantized(net.finish(y=joined), samples=32)
    result = qb.fix(files.model, target="npu")
    a, b = (oracle.run(path, files.feeds[0])["y"][:, 4:] for path in (files.model, result.output))
    assert any("left float" in notice for notice in result.notices)
    assert np.linalg.norm(a - b) < 0.05 * np.linalg.norm(a)


def test_an_npu_needs_shapes_and_lists_what_it_cannot_take(quantized, cli):
    quantized(small.text_encoder())
    assert "--shapes ids:" in cli("fix", "model.onnx", "--target", "npu", code=2).err
    net = small.ConvBuilder(0)
    files = quantized(
        net.finish(y=net.op("Softsign", net.linear(net.input("x", [1, 12, 8]), 8, 8)))
    )
    assert qb.fix(files.model, target="npu").unsupported == ("node_softsign_3",)
