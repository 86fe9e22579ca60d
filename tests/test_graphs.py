"""Graphs as users have them: branches, loops, functions, fused and custom operators, old opsets."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import quant_bisect as qb
from fixtures import forms, large, nested, small
from fixtures.forms import fuse
from fixtures.peer import quantize_with_ort
from tests import oracle

BLOCKS = [f"L{layer}_{kind}" for layer in range(3) for kind in ("attn", "mlp")]


def labels(result):
    return [probe.label for probe in result.probes]


@pytest.fixture
def decoder():
    """The samples of a merged decoder, which is saved with its dynamic INT8 twin."""
    onnx.save(model := nested.merged_decoder(), "model.onnx")
    options = {"extra_options": {"EnableSubgraph": True}, "weight_type": forms.QuantType.QUInt8}
    forms.dynamic("model.onnx", "model.int8.onnx", [], **options)
    return nested.decoder_samples(model, 12)


def test_both_branches_of_a_decoder_are_traced_and_its_cache_is_not_scored(decoder):
    found = qb.trace("model.onnx", data=decoder)
    blocks = [f"L{layer}_{kind}" for layer in range(3) for kind in ("attn", "cross", "mlp")]
    assert labels(found) == [*blocks, *(f"{block}:else" for block in blocks), "FINAL"]
    exact, rounded = (
        np.concatenate([oracle.run(path, feed)["logits_out"] for feed in decoder], axis=1)
        for path in ("model.onnx", "model.int8.onnx")
    )
    assert 1 - found.probes[-1].cosine == pytest.approx(
        1 - oracle.cosines(exact, rounded).mean(), rel=0.05
    )
    assert (
        labels(qb.trace("model.onnx", data=decoder, outputs=["present_keys0_out"]))[-1] == "FINAL"
    )


def test_a_branch_that_no_sample_takes_is_named(decoder):
    found = qb.trace("model.onnx", data=decoder[1:3])
    assert not any(label.endswith(":else") for label in labels(found))
    assert any("no sample takes their branch: L0_attn:else" in text for text in found.notices)


@pytest.mark.parametrize("target", ["ort", "tensorrt"])
def test_fix_quantizes_inside_both_branches(target, decoder):
    found = qb.fix("model.onnx", data=decoder, target=target)
    onnx.checker.check_model(found.output, full_check=True)
    (choice,) = (node for node in onnx.load(found.output).graph.node if node.op_type == "If")
    for branch in choice.attribute:
        assert sum(node.op_type == "QuantizeLinear" for node in branch.g.node) > 10
    for feed in nested.decoder_samples(onnx.load("model.onnx"), 3, seed=5):
        exact, rounded = (oracle.run(path, feed) for path in ("model.onnx", found.output))
        assert all(oracle.cosines(exact[n], rounded[n]).mean() > 0.995 for n in exact)


def test_a_fault_inside_a_branch_is_diagnosed(decoder):
    model = onnx.load(qb.quantize("model.onnx", data=decoder, symmetric=True).output)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    first = helper.get_node_attr_value(choice, "else_branch")
    node = [n for n in first.node if n.op_type == "QuantizeLinear"][-1]
    scale = next(t for t in model.graph.initializer if t.name == node.input[1])
    scale.CopyFrom(onnx.numpy_helper.from_array(np.array(4, np.float32), scale.name))
    onnx.save(model, "model.int8.onnx")
    found = qb.diagnose("model.onnx", data=nested.decoder_samples(model, 36))
    assert [finding.blocks for finding in found.findings] == [("FINAL",)]
    assert found.before.cosine < 0.9 < 0.99 < found.after.cosine


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_a_body_is_said_to_be_left_out_and_is_kept(op):
    onnx.save(model := nested.recurrent(op), "model.onnx")
    feeds = small.samples(model, 8)
    fixed = qb.fix("model.onnx", data=feeds)
    for command in (qb.trace, qb.diagnose, qb.gate):
        notices = command("model.onnx", fixed.output, data=feeds).notices
        assert any(f"recurrence ({op}) were left out" in text for text in notices)
    assert any(f"recurrence ({op})" in text for text in fixed.notices)
    assert onnx.load(fixed.output).graph.node[-1].attribute == model.graph.node[-1].attribute
    assert oracle.output_cosine("model.onnx", fixed.output, feeds) > 0.995


def test_local_functions_are_seen_into(quantized):
    files = quantized(small.transformer())
    expected = qb.trace(files.model)
    onnx.save(nested.in_functions(onnx.load(files.model)), files.model)
    onnx.save(nested.in_functions(onnx.load(files.twin), 11), files.twin)
    found = qb.trace(files.model)
    assert labels(found) == [*BLOCKS, "FINAL"]
    assert found.probes[-1].cosine == pytest.approx(expected.probes[-1].cosine, abs=1e-4)
    assert qb.diagnose(files.model).findings == ()
    fixed = qb.fix(files.model)
    assert fixed.integer.weights > 0.9
    assert oracle.output_cosine(files.model, fixed.output, files.feeds) > 0.998


def test_fused_operators_keep_their_blocks(tmp_path):
    onnx.save(model := small.transformer(post_norm=True), "plain.onnx")
    fuse("plain.onnx", "model.onnx")
    assert "SkipLayerNormalization" in {node.op_type for node in onnx.load("model.onnx").graph.node}
    fixed = qb.fix("model.onnx", data=(feeds := small.samples(model, 8)))
    assert labels(qb.trace("model.onnx", fixed.output, data=feeds)) == [*BLOCKS, "FINAL"]
    assert oracle.output_cosine("plain.onnx", fixed.output, feeds) > 0.998


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_an_old_opset(opset):
    model = small.resnet()
    model.opset_import[0].version, model.ir_version = opset, 4
    onnx.save(model, "model.onnx")
    feeds = small.samples(model, 8)
    assert len(qb.trace("model.onnx", data=feeds).probes) == 5
    assert (
        oracle.output_cosine("model.onnx", qb.fix("model.onnx", data=feeds).output, feeds) > 0.998
    )


def test_a_library_of_custom_operators(cli):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = small.transformer()
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    model.graph.node.append(helper.make_node("NegPos", ["y"], ["n", "z"], domain="ai.onnx.contrib"))
    model.graph.output[0].name = "z"
    onnx.save(model, "model.onnx")
    np.savez("model.data.npz", x=np.concatenate([f["x"] for f in small.samples(model, 8)]))
    assert "--custom-ops" in cli("trace", "model.onnx", code=2).err
    assert "cannot be loaded" in cli("trace", "--custom-ops", "model.onnx", code=2).err
    assert "L2_mlp" in cli("trace", "model.onnx", "--custom-ops", library).out
    assert "--custom-ops" in cli("fix").out
    cli("gate", "model.onnx", "model.fixed.onnx", "--custom-ops", library)
    assert "NegPos" in {node.op_type for node in onnx.load("model.fixed.onnx").graph.node}


def parsed(text, opset=17, **shapes):
    """A model in ONNX's text, saved with random weights of these shapes; and samples for it."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model, rng = onnx.parser.parse_model(f"{header} g {text}"), np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "model.onnx")
    return small.samples(model, 8)


SQUARE = dict.fromkeys("ABC", (16, 16))
CALLS = """(float[1,6,16] x) => (float[1,6,16] y) {{
    a = local.F(x, A)  b = local.F(a, B)  y = MatMul(b, C) }}
<domain: "local", opset_import: ["" : {}]>
F <slope: float = 0.5> (v, w) => (o) {{
    m = MatMul(v, w)  o = LeakyRelu<alpha: float = @slope>(m) }}"""


@pytest.mark.parametrize("bits", [8, 16])
def test_a_functions_default_attribute_holds(bits):
    """16 bits raise the opset, which inlines by another path."""
    feeds = parsed(CALLS.format(17), **SQUARE)
    saved = qb.quantize("model.onnx", data=feeds, activation_bits=bits).output
    assert oracle.output_cosine("model.onnx", saved, feeds) > 0.999


def test_a_function_of_another_opset_is_said_to_be_left_out():
    feeds = parsed(CALLS.format(16), **SQUARE)
    assert any("(F) were left out" in text for text in qb.fix("model.onnx", data=feeds).notices)


CHOICE = """(float[1,6,16] x) => (float[1,6,16] y) {{
    a = MatMul(x, A)
    {}
    c = If(test) <then_branch = t () => (float[1,6,16] r) {{ [layer] r = MatMul(a, B) }},
                  else_branch = e () => (float[1,6,16] r) {{ [layer] r = MatMul(a, C) }}>
    y = MatMul(c, A)
}}"""
BY_SIGN = (
    "s = ReduceMean<keepdims = 0>({})  z = Constant<value_float = 0.0>()  test = Greater(s, z)"
)


def test_branches_that_read_one_tensor_are_recalibrated_and_split():
    feeds = parsed(CHOICE.format(BY_SIGN.format("x")), **SQUARE)
    feeds = [{"x": f["x"] + (1 if n % 3 else -1)} for n, f in enumerate(feeds * 2)][3:]
    twin = qb.quantize("model.onnx", data=feeds).output
    saved = qb.recalibrate("model.onnx", twin, data=feeds, evaluations=0).output
    assert oracle.output_cosine("model.onnx", saved, feeds) > 0.99
    found = qb.split("model.onnx", data=feeds)
    halves = oracle.run(found.tail, oracle.run(found.head, feeds[0]))["y"]
    assert oracle.cosines(halves, oracle.run("model.onnx", feeds[0])["y"]).mean() > 0.99


def test_a_twin_that_takes_another_branch_is_pointed_out():
    parsed(CHOICE.format(BY_SIGN.format("x").replace("0.0", "9.0")), **SQUARE)
    twin = qb.quantize("model.onnx", data=small.samples(onnx.load("model.onnx"), 8)).output
    feeds = parsed(CHOICE.format(BY_SIGN.format("x").replace("0.0", "-9.0")), **SQUARE)
    assert "takes another branch" in " ".join(qb.diagnose("model.onnx", twin, data=feeds).notices)


def test_a_branch_that_cannot_run_does_not_count_against_the_goal():
    feeds = parsed(CHOICE.format("test = Constant<value = bool {1}>()"), **SQUARE)
    assert qb.fix("model.onnx", data=feeds).integer.weights == 1


def test_the_tail_of_a_decoder_gives_its_cache_too():
    feeds = parsed(
        """(float[1,1,16] x, float[1,3,16] past) => (float[1,1,16] y, float[1,4,16] present) {
        k = MatMul(x, A)  present = Concat<axis = 1>(past, k)
        t = Transpose<perm = [0,2,1]>(present)
        s = MatMul(x, t)  p = Softmax(s)  c = MatMul(p, present)  y = MatMul(c, B) }""",
        **SQUARE,
    )
    found = qb.split("model.onnx", data=feeds, at="FINAL")
    assert list(oracle.run(found.tail, oracle.run(found.head, feeds[0]))) == ["y", "present"]


def test_a_convolution_that_is_fused_with_any_activation():
    feeds = parsed(
        """(float[1,8,4,4] x) => (float[1,8,4,4] y) <float low = {0}, float high = {1}> {
        a = Conv(x, A)  b = LeakyRelu<alpha = 0.3>(a)  c = Conv(b, B)  d = Clip(c, low, high)
        e = Conv(d, C)  f = HardSigmoid<alpha = 2.0>(e)  y = Conv(f, D) }""",
        **dict.fromkeys("ABCD", (8, 8, 1, 1)),
    )
    quantize_with_ort("model.onnx", "twin.onnx", feeds)
    fuse("model.onnx", "fused.onnx")
    assert [node.op_type for node in onnx.load("fused.onnx").graph.node].count("FusedConv") == 3
    assert min(p.cosine for p in qb.trace("fused.onnx", "twin.onnx", data=feeds).probes) > 0.99
    fixed = qb.fix("fused.onnx", data=feeds)
    assert oracle.output_cosine("model.onnx", fixed.output, feeds) > 0.999
    assert fixed.integer.weights > 0.9


def test_dynamic_recurrent_layers_are_matched_and_said_to_be_left_out():
    feeds = parsed(
        """(float[6,1,16] x) => (float[6,1,16] y) <int64[1] one = {1}> {
        a = LSTM<hidden_size = 16>(x, A, B)  b = Squeeze(a, one)
        c = LSTM<hidden_size = 16>(b, C, D)  d = Squeeze(c, one)  y = MatMul(d, E) }""",
        **dict.fromkeys("ABCD", (1, 64, 16)),
        E=(16, 16),
    )
    forms.dynamic("model.onnx", "model.int8.onnx", [])
    found = qb.trace("model.onnx", data=feeds)
    expected = oracle.output_cosine("model.onnx", "model.int8.onnx", feeds)
    assert found.probes[-1].cosine == pytest.approx(expected, abs=1e-4)
    assert "DynamicQuantizeLSTM" in found.notices[0]


def test_an_fp16_overflow_that_the_cpu_hides():
    feeds = parsed(
        """(float[1,6,16] x) => (float[1,6,16] y) <float gain = {900}> {
        a = MatMul(x, A)  b = Mul(a, gain)  square = Mul(b, b)  m = ReduceMean<axes = [-1]>(square)
        s = Sqrt(m)  c = Div(b, s)  y = MatMul(c, B) }""",
        **SQUARE,
    )
    forms.half("model.onnx", "model.int8.onnx", [])
    assert oracle.run("model.onnx", feeds[0], ["m"])["m"].max() > np.finfo(np.float16).max
    assert oracle.output_cosine("model.onnx", "model.int8.onnx", feeds) > 0.999
    assert "holds square in FP16" in qb.trace("model.onnx", data=feeds).notices[0]
    assert qb.diagnose("model.onnx", data=feeds).findings[0].tensors == ("square", "m")
    assert [c.name for c in qb.gate("model.onnx", data=feeds).failures] == ["tensors beyond FP16"]


def test_an_fp16_model_for_an_npu():
    onnx.save(model := small.resnet(2), "model.onnx")
    forms.half("model.onnx", "half.onnx", [], keep_io_types=False)
    feeds = small.samples(model, 8)
    saved = qb.fix("half.onnx", data=feeds, target="npu").output
    found = oracle.run(saved, {"image": feeds[0]["image"].astype(np.float16)})["logits"]
    assert oracle.cosines(found, oracle.run("model.onnx", feeds[0])["logits"]) > 0.995


@pytest.mark.parametrize("change", ["opset", "fp16"])
def test_a_change_to_the_whole_graph_keeps_its_notes(change):
    text = "(float[1,6,16] x) => (float[1,6,16] y) { a = MatMul(x, A)  b = Tanh(a)  y = Mul(b, B) }"
    feeds = parsed(text, 11 if change == "opset" else 17, A=(16, 16), B=(16,))
    if change == "fp16":
        forms.half("model.onnx", "model.onnx", [])
    model = annotated(onnx.shape_inference.infer_shapes(onnx.load("model.onnx")))
    for part in (*model.graph.initializer, *model.graph.value_info):
        part.doc_string = part.name
    onnx.save(model, "model.onnx")
    graph = onnx.load(qb.fix("model.onnx", data=feeds).output).graph
    assert {"B", "b"} <= {part.doc_string for part in (*graph.initializer, *graph.value_info)}
    assert next(node for node in graph.node if node.op_type == "Tanh").metadata_props


def annotated(model):
    model.doc_string, model.graph.doc_string, model.model_version = "a model", "a graph", 7
    helper.set_model_props(model, {"owner": "누구"})
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.metadata_props.add(key="source", value=part.name)
    for node in model.graph.node:
        node.doc_string = f"about {node.name}"
    return model


@pytest.mark.parametrize("command", ["fix", "minimal", "quantize", "recalibrate", "diagnose"])
def test_an_edit_keeps_metadata(command, tmp_path):
    onnx.save(model := annotated(small.transformer(2)), "model.onnx")
    feeds = small.samples(model, 8)
    quantize_with_ort("model.onnx", "model.int8.onnx", [{"x": 0.05 * feeds[0]["x"]}])
    twin = onnx.load("model.int8.onnx")
    options = {"minimal": {"minimal": True}, "recalibrate": {"evaluations": 0}}.get(command, {})
    getattr(qb, command, qb.fix)("model.onnx", data=feeds, output="out.onnx", **options)
    before, after = model if command in ("fix", "quantize") else twin, onnx.load("out.onnx")
    assert after != before
    assert (after.doc_string, after.graph.doc_string) == ("a model", "a graph")
    assert after.model_version == 7
    assert all(entry in after.metadata_props for entry in before.metadata_props)
    assert after.graph.metadata_props == before.graph.metadata_props
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    kept = {node.name: node for node in after.graph.node}
    for node in (node for node in before.graph.node if node.doc_string):
        assert kept[node.name].doc_string == node.doc_string
        assert kept[node.name].metadata_props == node.metadata_props


def test_a_graph_deeper_than_the_recursion_limit(tmp_path):
    from quant_bisect.graph.groups import find_groups
    from quant_bisect.graph.pair import pair_up
    from quant_bisect.graph.reading import read

    blocks = sys.getrecursionlimit() + 100
    paths = (large.residual_stack(tmp_path / f"{t}.onnx", blocks, 4, twin=t) for t in (False, True))
    pair = pair_up(*map(read, paths))
    assert [probe.label for probe in pair.probes[:-1]] == [f"L{n}_mlp" for n in range(blocks)]
    assert len(find_groups(pair.twin)) == 2 * blocks


def test_external_data_goes_through_every_step_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("quant_bisect.graph.storage.SINGLE_FILE_BYTES", 0)
    (tmp_path / "far").mkdir()
    paths = [large.residual_stack(tmp_path / f"far/{t}.onnx", 6, 64, twin=t) for t in (False, True)]
    samples = np.random.default_rng(0).standard_normal((8, large.TOKENS, 64), np.float32)
    assert qb.trace(*paths, data=samples).cliff.label == "L3_mlp"
    (finding,) = qb.diagnose(*paths, data=samples, output="cured.onnx").findings
    assert finding.blocks == ("L3_mlp",)
    qb.fix(*paths, data=samples, output="fixed.onnx")
    for name in ("cured.onnx", "fixed.onnx"):
        assert (tmp_path / f"{name}.data").exists()
        assert oracle.output_cosine(paths[0], name, [{"x": samples[:1]}]) > 0.999
