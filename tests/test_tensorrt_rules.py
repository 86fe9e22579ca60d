"""The rules against TensorRT-RTX's own parser and builder."""

import importlib.util
import re
import sys
from pathlib import Path

import onnx
import pytest

from fixtures import qdq_matrix
from quant_bisect import InputError, build, check_build
from quant_bisect.graph.lowering import write
from quant_bisect.graph.reading import read
from quant_bisect.targets.tensorrt_plan import Plan
from quant_bisect.targets.tensorrt_rules import conversion

CASES = dict(qdq_matrix.cases())


@pytest.fixture(scope="module")
def rtx():
    """Builds a file. Gives the list of compiled layers, or None if it is refused."""
    trt, messages = pytest.importorskip("tensorrt_rtx"), []

    class Log(trt.ILogger):
        def log(self, _, message):
            messages.append(message)

    log = Log()
    builder = trt.Builder(log)

    def compiled(path):
        messages.clear()
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, config = trt.OnnxParser(network, log), builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if parser.parse_from_file(path) and builder.build_serialized_network(network, config):
            return next(message for message in messages if message.startswith("Layers:"))
        return None

    compiled.supports = trt.OnnxParser(builder.create_network(), log).supports_operator
    return compiled


def saved(name):
    onnx.save(qdq_matrix.model(CASES[name]), "case.onnx")
    return "case.onnx"


@pytest.mark.parametrize("name", CASES)
def test_the_rules_agree_with_the_builder(name, rtx):
    effects = {finding.effect for finding in check_build(saved(name)).findings}
    listing = rtx("case.onnx")
    assert ("refused" in effects) == (listing is None)
    if listing is None:
        return
    kernel = re.search(r"LayerType: (?:gemm|correlation), .*", listing)
    operands = kernel[0].partition("Outputs")[0] if kernel else ""
    narrow = len(re.findall("Datatype: (?:Int8|FP8)", operands)) >= 2
    assert ("not INT8" not in effects) == narrow
    assert ("changed" in effects) == bool(re.search("uint8|data-no-zero|-inf|two-scales", name))
    assert "UInt8" not in listing
    layer = next(node for node in read(Path("case.onnx")).nodes if node.name == qdq_matrix.LAYER)
    assert (Plan(listing).precision(layer) in ("int8", "fp8")) == narrow


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith("matmul") and "unk" not in n])
def test_conversion_cures_every_violation(name, rtx):
    graph = read(Path(saved(name)))
    if (recipe := conversion(graph)).edits:
        write(graph, recipe, Path("converted.onnx"))
        assert check_build("converted.onnx").passed
        assert rtx("converted.onnx")


def test_the_missing_operators_are_the_parsers(rtx):
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas()} | {"FusedConv"})
    nodes = [onnx.helper.make_node(op, ["x"] * 4, [op], op) for op in names if op != "Constant"]
    values = [onnx.helper.make_tensor_value_info(name, 1, [1]) for name in ("x", "Abs")]
    graph = onnx.helper.make_graph(nodes, "all", values[:1], values[1:])
    onnx.save(onnx.helper.make_model(graph), "all.onnx")
    refused = {
        n for f in check_build("all.onnx").findings if f.effect == "refused" for n in f.nodes
    }
    assert not [name for name in refused if rtx.supports(name)]
    assert {"Unique", "Det", "FusedConv", "TreeEnsemble", "QLinearConv"} <= refused


@pytest.mark.parametrize(
    ("name", "effect", "code"),
    [
        ("conv-data-zero-point", "refused", 1),
        ("conv-data-uint8", "changed", 1),
        ("conv-wrong-axis", "not INT8", 0),
    ],
)
def test_a_check_needs_no_tensorrt(name, effect, code, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    shown = cli("build", saved(name), "--check", code=code).out
    assert effect in shown
    assert ("QuantizeLinear_0" if code else qdq_matrix.LAYER) in shown
    assert not list(Path().glob("*.engine"))


def test_a_file_whose_numbers_would_change_is_not_built():
    with pytest.raises(InputError, match="reads as int8"):
        build(saved("conv-data-uint8"))
