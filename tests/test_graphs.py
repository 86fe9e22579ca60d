"""Graphs as users have them: branches, loops, functions, fused and custom operators, old opsets."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import quant_bisect as qb
from fixtures import forms, large, nested, small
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
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "model.onnx"
    ort.InferenceSession("plain.onnx", options)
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
