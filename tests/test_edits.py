"""Properties of recipes, on every topology and in both of onnxruntime's usual configurations."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType

from fixtures import small
from fixtures.forms import FORMS
from fixtures.tangles import tangle
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.lowering import write
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED, SetEncoding
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime
from tests import oracle
from tests.test_blocks import TOPOLOGIES

STYLES = {"int8": {}, "uint8": {"activation_type": QuantType.QUInt8, "per_channel": True}}
EXACT_FORMS = [form for form in FORMS if form.startswith(("q", "dynamic", "16-bit"))]
"""Those that hold all that the float model does."""


def random_recipe(graph, rng, share):
    recipe = UNCHANGED
    for group in find_groups(graph):
        if rng.random() < share and group.members[0].encoding.tunable:
            old = group.members[0].encoding
            recipe = recipe.then(group.set_to(old.with_scale(old.scale * rng.uniform(0.5, 2))))
    return recipe.switching_off(q for q in graph.quantizers.values() if rng.random() < share / 3)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("topology", [*TOPOLOGIES, "relu6"])
def test_all_quantizers_off_is_the_float_model(topology, style, quantized, tmp_path):
    proto = small.plain_cnn(relu6=True) if topology == "relu6" else TOPOLOGIES[topology][0]()
    files = quantized(proto, **STYLES[style])
    twin = pair_up(read(files.model), read(files.twin)).twin
    write(twin, UNCHANGED.switching_off(twin.quantizers.values()), tmp_path / "off.onnx")
    found = oracle.run(tmp_path / "off.onnx", files.feeds[0])
    for name, expected in oracle.run(files.model, files.feeds[0]).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_evaluator_agrees_with_the_saved_file(topology, style, quantized, tmp_path):
    files = quantized(TOPOLOGIES[topology][0](), samples=1, **STYLES[style])
    pair, rng = pair_up(read(files.model), read(files.twin)), np.random.default_rng(0)
    with Runtime() as runtime:
        (case,) = Answers(runtime, pair).cases(files.feeds)
        evaluator = Evaluator(runtime, pair, pair.objective)
        for share in (0, 0.05, 0.05, 0.5):
            recipe = random_recipe(pair.twin, rng, share)
            write(pair.twin, recipe, tmp_path / "edited.onnx")
            onnx.checker.check_model(tmp_path / "edited.onnx")
            saved = oracle.run(tmp_path / "edited.onnx", case.feed).values()
            for found, expected in zip(evaluator.outputs(recipe, case), saved, strict=True):
                assert np.linalg.norm(found - expected) <= 0.03 * np.linalg.norm(expected)
            evaluator.rebase(recipe if rng.random() < 0.5 else UNCHANGED)


@pytest.mark.parametrize("seed", range(40))
def test_recipes_on_a_random_graph(seed, tmp_path):
    """An empty one changes nothing, all off is the float model, and the evaluator gives what the
    saved file does. The forms take turns."""
    model, twin, edited = (tmp_path / f"{name}.onnx" for name in ("model", "twin", "edited"))
    onnx.save(proto := tangle(seed), model)
    feed, *calibration = small.samples(proto, 9, seed)
    FORMS[EXACT_FORMS[seed % len(EXACT_FORMS)]](model, twin, calibration)
    pair, rng = pair_up(read(model), read(twin)), np.random.default_rng(seed)

    def saved(recipe):
        write(pair.twin, recipe, edited)
        return list(oracle.run(edited, feed).values())

    np.testing.assert_array_equal(saved(UNCHANGED), list(oracle.run(twin, feed).values()))
    exact = ReferenceEvaluator(proto).run(None, feed)
    off = UNCHANGED.switching_off(pair.twin.quantizers.values())
    np.testing.assert_allclose(saved(off), exact, atol=1e-4, rtol=1e-4)
    with Runtime() as runtime:
        (case,) = Answers(runtime, pair).cases([feed])
        evaluator = Evaluator(runtime, pair, pair.objective)
        for recipe in (UNCHANGED, random_recipe(pair.twin, rng, 0.3), off):
            for found, expected in zip(evaluator.outputs(recipe, case), saved(recipe), strict=True):
                assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(("memory", "runs"), [(2**30, 2), (0, 7)])
def test_a_trial_runs_from_its_first_edit(memory, runs, quantized, monkeypatch):
    from quant_bisect.runtime.chain import Step

    files = quantized(small.transformer(), samples=1)
    pair = pair_up(read(files.model), read(files.twin))
    relu = [q for q in pair.twin.activations if q.name.startswith("relu")][-1]
    with Runtime() as runtime:
        cases = list(Answers(runtime, pair).cases(files.feeds))
        evaluator, recipe = (
            Evaluator(runtime, pair, pair.objective, memory),
            UNCHANGED.switching_off([relu]),
        )
        first, ran, run = evaluator.losses([recipe], cases), [], Step.run
        monkeypatch.setattr(Step, "run", lambda step, live: ran.append(step) or run(step, live))
        assert evaluator.losses([recipe], cases) == first
    assert len(ran) == runs


def test_a_shared_scale_is_separated(quantized, tmp_path):
    twin = read(quantized(small.transformer()).twin)
    member = next(group for group in find_groups(twin) if len(group.members) > 1).members[1]
    edit = SetEncoding(member.name, member.encoding.with_scale(0.5))
    write(twin, UNCHANGED.then([edit]), tmp_path / "edited.onnx")
    assert oracle.scales(tmp_path / "edited.onnx") == oracle.scales(twin.path) | {member.name: 0.5}


@pytest.mark.parametrize("style", STYLES)
def test_biases_follow_their_input_scale(style, quantized, tmp_path):
    files = quantized(small.resnet(), **STYLES[style])
    twin = pair_up(read(files.model), read(files.twin)).twin
    grids = [(g, g.members[0].encoding) for g in find_groups(twin)]
    edits = [edit for g, old in grids for edit in g.set_to(old.with_scale(old.scale * 0.37))]
    write(twin, UNCHANGED.then(edits), tmp_path / "edited.onnx")
    nodes = onnx.load(tmp_path / "edited.onnx").graph.node
    values, floats = oracle.initializers(tmp_path / "edited.onnx"), oracle.initializers(files.model)
    producer = {node.output[0]: node for node in nodes}
    for layer in (node for node in nodes if node.op_type in ("Conv", "Gemm")):
        data, weight, bias = (values[producer[name].input[1]] for name in layer.input)
        np.testing.assert_allclose(bias.ravel(), (data * weight).ravel(), rtol=1e-6)
        codes = values[producer[layer.input[2]].input[0]]
        assert (np.abs(codes * bias - floats[layer.input[2]]) <= 0.51 * bias).all()
