import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from fixtures import mutations, small
from quant_bisect import InputError, Verdict, trace
from tests import oracle


def test_figures_equal_an_independent_computation(quantized):
    proto = small.transformer()
    files, sums = quantized(proto), mutations.residual_sums(proto)
    files.edit_twin(mutations.rescale, sums[2], 30)
    runs = [
        [oracle.run(path, feed, sums) for feed in files.feeds] for path in (files.model, files.twin)
    ]
    result = trace(files.model)
    assert [probe.tensor for probe in result.probes] == [*sums, "y"]
    for probe in result.probes:
        a, b = (np.stack([run[probe.tensor] for run in side]) for side in runs)
        assert probe.cosine == pytest.approx(oracle.cosines(a, b).mean(), abs=1e-3)
        assert probe.norm_ratio == pytest.approx(np.linalg.norm(b) / np.linalg.norm(a), abs=1e-2)


def test_convolutions_are_compared_over_channels(quantized):
    files = quantized(small.detector(), samples=1)
    a, b = (oracle.run(path, files.feeds[0])["boxes"] for path in (files.model, files.twin))
    by_token, by_channel = (
        trace(files.model, outputs=["boxes"], per=per) for per in ("token", "channel")
    )
    assert by_token.probes[-1].cosine == pytest.approx(oracle.cosines(a, b, 1).mean(), abs=1e-4)
    expected = oracle.cosines(a.reshape(4, -1), b.reshape(4, -1)).mean()
    assert by_channel.probes[-1].cosine == pytest.approx(expected, abs=1e-4)


def test_padding_does_not_count(quantized):
    files = quantized(small.text_encoder())
    each = []
    for feed in files.feeds:
        a, b = (oracle.run(path, feed)["hidden"] for path in (files.model, files.twin))
        each += list(oracle.cosines(a, b)[feed["mask"] == 1])
    result = trace(files.model)
    assert result.probes[-1].cosine == pytest.approx(np.mean(each), abs=1e-3)
    other = [feed | {"ids": np.where(feed["mask"], feed["ids"], 0)} for feed in files.feeds]
    assert trace(files.model, data=other).probes == result.probes


@pytest.mark.parametrize("place", range(5))
def test_a_planted_range_shows_at_the_next_probe(place, quantized):
    proto = small.transformer(seed=place)
    files = quantized(proto)
    assert trace(files.model).verdict is Verdict.HEALTHY
    files.edit_twin(mutations.rescale, mutations.residual_sums(proto)[place], 60)
    result = trace(files.model)
    assert result.cliff.label == result.probes[place + 1].label


def test_even_damage_is_a_gradual_decline(quantized):
    proto = small.transformer(8)
    files = quantized(proto)
    for tensor in mutations.residual_sums(proto):
        files.edit_twin(mutations.rescale, tensor, 12)
    result = trace(files.model)
    assert (result.verdict, result.cliff) == (Verdict.GRADUAL, None)


def test_a_shrunk_output_is_not_healthy(quantized):
    files = quantized(small.transformer())
    twin = onnx.load(files.twin)
    last = twin.graph.node[-1]
    scale = oracle.initializers(files.twin)[last.input[1]]
    twin.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(scale / 2), "half"))
    last.input[1] = "half"
    onnx.save(twin, files.twin)
    result = trace(files.model)
    assert result.probes[-1].cosine > 0.99
    assert result.verdict is not Verdict.HEALTHY


def test_top1_is_for_logits_only(quantized):
    files = quantized(small.decoder())
    files.edit_twin(mutations.rescale, "logits_QuantizeLinear_Input", 30)
    top = [
        [oracle.run(p, f)["logits"].argmax(-1) for f in files.feeds]
        for p in (files.model, files.twin)
    ]
    *inner, final = trace(files.model).probes
    assert final.top1 == pytest.approx(np.equal(*top).mean(), abs=0.03)
    assert all(probe.top1 is None for probe in inner)


@pytest.mark.parametrize("build", [small.transformer, small.text_encoder, small.resnet])
def test_a_model_alone_is_enough(build):
    onnx.save(build(), "model.onnx")
    result = trace("model.onnx")
    assert result.synthetic
    assert len(result.notices) == 2
    assert 0.9 < result.probes[-1].cosine < 1
    onnx.checker.check_model(result.subject.quantized)


def test_a_self_made_twin_is_like_onnxruntimes(quantized):
    files = quantized(small.transformer(), samples=32)
    theirs = oracle.scales(files.twin)
    files.twin.unlink()
    result = trace(files.model)
    ours = oracle.scales(result.subject.quantized)
    assert result.samples == 16
    assert len(ours) == len(theirs)
    assert all(0.5 < ours[name] / theirs[name] < 2 for name in ours.keys() & theirs.keys())


def test_a_quantized_model_alone_is_its_own_reference(quantized):
    proto = small.resnet()
    files = quantized(proto)
    result = trace(files.twin, data=files.feeds)
    assert "weight error cannot be seen" in result.notices[0]
    assert [probe.cosine > 0.99 for probe in result.probes] == [True] * 5


def test_a_float_model_that_gives_nan_is_refused():
    net = small.Builder(0)
    onnx.save(net.finish(y=net.op("Sqrt", net.linear(net.input("x", [1, 8]), 8, 8))), "model.onnx")
    with pytest.raises(InputError, match="itself gives NaN"):
        trace("model.onnx", "model.onnx")


def test_a_dynamic_twin_is_traced_block_by_block():
    proto = small.text_encoder()
    onnx.save(proto, "model.onnx")
    quantize_dynamic("model.onnx", "model.int8.onnx")
    result = trace("model.onnx", data=small.samples(proto, 4))
    assert [0.99 < probe.cosine < 1 for probe in result.probes] == [True] * 5
