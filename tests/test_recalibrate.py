from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from fixtures import mutations, small
from quant_bisect import InputError, Interrupted, Progress, recalibrate
from tests import oracle


@pytest.fixture
def broken(quantized):
    """A transformer with a range 60 times too wide between the two blocks of L1."""
    proto = small.transformer()
    files = quantized(proto, samples=16)
    files.sums = mutations.residual_sums(proto)
    files.edit_twin(mutations.rescale, files.sums[2], 60)
    return files


class Listener(Progress):
    def __init__(self, interrupt_in=None):
        self.events, self.interrupt_in = [], interrupt_in

    def stage(self, title, total=None):
        self.events.append(title)

    def notice(self, text):
        self.events.append(text)

    def advance(self, steps=1):
        if self.interrupt_in and self.interrupt_in in self.events[-1]:
            raise KeyboardInterrupt


def test_a_bad_range_is_cured_and_only_numbers_change(broken):
    before = broken.twin.read_bytes()
    result = recalibrate(broken.model, layers="L1", evaluations=22)
    fresh = small.samples(onnx.load(broken.model), 8, seed=9)
    assert oracle.output_cosine(broken.model, broken.twin, fresh) < 0.9
    assert oracle.output_cosine(broken.model, result.output, fresh) > 0.995
    assert [stage.step.value for stage in result.stages] == ["before", "mse", "cma-es"]
    assert result.healthy
    assert result.changes[0].tensor == broken.sums[2]
    assert broken.twin.read_bytes() == before

    old, new = (onnx.load(path).graph.node for path in (broken.twin, result.output))
    assert [(n.op_type, n.name, n.output) for n in old] == [
        (n.op_type, n.name, n.output) for n in new
    ]
    order = [node.output[0] for node in onnx.load(broken.model).graph.node]
    inside = order[order.index(broken.sums[1]) : order.index(broken.sums[3]) + 1]
    scales = oracle.scales(result.output)
    assert {n for n, scale in oracle.scales(broken.twin).items() if scales[n] != scale} <= set(
        inside
    )


def test_figures_come_from_the_saved_file_on_unseen_samples(broken):
    fresh = small.samples(onnx.load(broken.model), 5, seed=9)
    result = recalibrate(broken.model, eval_data=fresh, evaluations=0)
    assert result.held_out == 5
    for stage, path in ((result.stages[0], broken.twin), (result.saved, result.output)):
        assert stage.cosine == pytest.approx(
            oracle.output_cosine(broken.model, path, fresh), abs=1e-5
        )


@pytest.mark.parametrize("factor", [0.03, 40, 0, np.nan])
@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_absorbed_relus_survive(factor, activations, quantized):
    files = quantized(small.plain_cnn(), samples=16, activation_type=activations)
    files.edit_twin(mutations.rescale, "relu_2", factor)
    result = recalibrate(files.model, evaluations=0)
    assert oracle.output_cosine(files.model, result.output, files.feeds) > 0.999
    assert len(onnx.load(result.output).graph.node) == len(onnx.load(files.twin).graph.node)


def test_damage_elsewhere_is_said_first_and_the_old_scales_stay(broken):
    listener = Listener()
    result = recalibrate(broken.model, layers="softmax_*", evaluations=11, progress=listener)
    said = next(i for i, event in enumerate(listener.events) if "damage lies outside" in event)
    assert said < listener.events.index("Fitting scales to their layers")
    assert not result.healthy
    assert result.output.read_bytes() == broken.twin.read_bytes()


def test_ctrl_c_keeps_the_best_and_a_rerun_resumes(broken):
    whole = recalibrate(broken.model, output="whole.onnx", evaluations=33)
    with pytest.raises(Interrupted) as caught:
        recalibrate(broken.model, evaluations=33, progress=Listener("CMA-ES"))
    assert caught.value.result.evaluations == 11
    assert oracle.output_cosine(broken.model, caught.value.result.output, broken.feeds) > 0.99

    listener = Listener()
    resumed = recalibrate(broken.model, evaluations=33, threads=1, progress=listener)
    assert "Fitting scales to their layers" not in listener.events
    assert resumed.stages == whole.stages
    assert resumed.output.read_bytes() == whole.output.read_bytes()
    assert not list(Path(".qbisect").glob("search-*"))


def test_ctrl_c_before_any_gain_writes_nothing(broken):
    with pytest.raises(KeyboardInterrupt):
        recalibrate(broken.model, progress=Listener("Fitting"))
    assert not Path("model.recal.onnx").exists()


def test_one_sample_is_labelled_in_sample(broken):
    assert recalibrate(broken.model, samples=1, evaluations=0).in_sample
    assert not recalibrate(broken.model, samples=2, evaluations=0).in_sample


def test_inputs_are_never_overwritten(broken):
    Path("link.onnx").symlink_to(broken.twin)
    for output in (broken.model, "link.onnx", "model.data.npz"):
        with pytest.raises(InputError, match="never overwritten"):
            recalibrate(broken.model, output=output)
    first = recalibrate(broken.model, evaluations=0).output
    assert recalibrate(broken.model, first, evaluations=0).output.name == "model.recal2.onnx"


def test_samples_of_different_lengths(quantized):
    proto = small.transformer(tokens="tokens")
    files = quantized(proto)
    files.edit_twin(mutations.rescale, mutations.residual_sums(proto)[1], 60)
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal((1, length, 8), np.float32)} for length in range(5, 90, 7)]
    result = recalibrate(files.model, data=feeds, evaluations=0)
    assert oracle.output_cosine(files.model, result.output, feeds) > 0.99


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", ["ort", "tensorrt"])
def test_few_samples_do_not_spoil_a_healthy_classifier(seed, target, quantized):
    net = small.Builder(seed)
    x = net.mlp(net.mlp(net.input("x", [1, 16]), 16, 1.5), 16, 1.5)
    proto = net.finish(logits=net.linear(x, 16, 10))
    files, fresh = quantized(proto, samples=7), small.samples(proto, 60, seed=9)
    repaired = recalibrate(files.model, target=target, evaluations=11).output
    exact, old, new = (
        np.concatenate([oracle.run(path, feed)["logits"] for feed in fresh])
        for path in (files.model, files.twin, repaired)
    )
    assert np.linalg.norm(new - exact) < 1.5 * np.linalg.norm(old - exact)


def test_a_run_with_no_gain_leaves_an_earlier_repair(broken):
    repair = recalibrate(broken.model, layers="L1", evaluations=0).output.read_bytes()
    assert recalibrate(broken.model, layers="softmax_*", evaluations=0).output == broken.twin
    assert Path("model.recal.onnx").read_bytes() == repair
