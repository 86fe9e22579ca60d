import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, quantize_dynamic

from fixtures import mutations, small
from quant_bisect import InputError, gate, split, trace
from tests import oracle


def halves(result, feed):
    return oracle.run(result.tail, oracle.run(result.head, feed))


def plain_cosine(result, feeds, axis=-1):
    """Of the worst output, without padding."""
    cosines = {}
    for feed in feeds:
        expected, actual = oracle.run(result.subject.model, feed), halves(result, feed)
        assert list(actual) == list(expected)
        for name in expected:
            each = oracle.cosines(expected[name], actual[name], axis)
            cosines.setdefault(name, []).extend(each[feed["mask"] == 1] if "mask" in feed else each)
    return min(np.mean(each) for each in cosines.values())


@pytest.fixture
def broken(quantized):
    """The stream leaves L1_mlp through a range that is far too wide."""
    proto = small.transformer()
    files = quantized(proto)
    files.edit_twin(mutations.rescale, mutations.residual_sums(proto)[3], 60)
    return files


@pytest.mark.parametrize(
    "make",
    [
        small.transformer,
        lambda: small.transformer(2, positions=True, parallel=True),
        small.text_encoder,
        lambda: small.text_encoder(where=True),
        small.decoder,
        small.resnet,
        lambda: small.plain_cnn(relu6=True),
        small.detector,
    ],
)
def test_every_row_is_what_its_two_files_give(make, quantized):
    files = quantized(make(), samples=3)
    rows = split(files.model).cuts
    assert [row.label for row in rows[:-1]] == [
        probe.label for probe in trace(files.model).probes if probe.layer != "FINAL"
    ]
    assert rows[-1].npu_share == 1
    for row in rows:
        result = split(files.model, at=row.label)
        found = plain_cosine(result, files.feeds, 1 if make is small.detector else -1)
        assert result.chosen.cosine == pytest.approx(found, abs=1e-6)
        assert 1 - row.cosine == pytest.approx(1 - found, rel=0.2, abs=1e-5)
        for path in (result.head, result.tail):
            onnx.checker.check_model(path, full_check=True)
        assert not any("uantize" in node.op_type for node in onnx.load(result.tail).graph.node)


def test_the_default_is_the_longest_head_that_passes(broken, cli):
    assert "◀ cut" in cli("split", "model.onnx", "-o", "npu", "--json", "split.json").out
    result = json.loads(Path("split.json").read_text())
    assert result["cut"] == "L1_attn"
    assert sorted(path.name for path in Path("npu").iterdir()) == ["head.onnx", "tail.onnx"]
    head, whole = 8 * 16 + 2 * 4 * 16 * 16 + 2 * 16 * 32, 8 * 16 + 3 * (4 * 16 * 16 + 2 * 16 * 32)
    assert result["cuts"][2]["npu_share"] == pytest.approx(head / whole)
    assert result["cuts"][-1]["passed"] is gate(broken.model).passed is False


def test_a_threshold_follows_the_trace(broken):
    probes = trace(broken.model).probes
    first = next(place for place, probe in enumerate(probes) if probe.cosine < 0.95)
    result = split(broken.model, threshold=0.95)
    assert result.cut == probes[first - 1].label == "L1_mlp"
    assert not result.chosen.passed


def test_a_healthy_model_goes_whole(quantized):
    assert split(quantized(small.transformer()).model).cut == "FINAL"


def test_no_passing_cut_exits_1(quantized, cli):
    quantized(small.transformer()).edit_twin(mutations.rescale, "x", 100)
    assert "No cut passes" in cli("split", "model.onnx", code=1).out


def test_dynamic_axes_stay_dynamic(quantized):
    files = quantized(small.text_encoder())
    result = split(files.model, at="l0")
    other = {"ids": np.arange(40).reshape(2, 20), "mask": np.int64(np.arange(20) < [[20], [5]])}
    assert result.cut == "L0_mlp"
    assert plain_cosine(result, [other]) > 0.99


def test_rescaled_channels_are_restored_at_the_cut():
    proto = small.plain_cnn()
    onnx.save(proto, "model.onnx")
    gains = np.geomspace(0.1, 10, 8, dtype=np.float32)
    factors = {"conv_1.1": gains[:, None, None, None], "conv_1.2": gains}
    factors["conv_3.1"] = 1 / gains[:, None, None]
    for tensor in proto.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor) * factors.get(tensor.name, np.float32(1))
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(proto, "equalized.onnx")
    feeds = small.samples(proto, 2)
    result = split("model.onnx", "equalized.onnx", data=feeds, at="L0")
    assert plain_cosine(result, feeds) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("twin", ["none", "itself", "dynamic", "qoperator"])
def test_other_twins(twin, quantized):
    form = QuantFormat.QOperator if twin == "qoperator" else QuantFormat.QDQ
    files = quantized(small.transformer(2), quant_format=form)
    if twin == "none":
        files.twin.unlink()
    elif twin == "dynamic":
        quantize_dynamic(files.model, files.twin)
    at = None if twin == "qoperator" else "L0"
    result = split(files.twin if twin == "itself" else files.model, at=at)
    expected, actual = oracle.run(files.model, files.feeds[0]), halves(result, files.feeds[0])
    assert 0.99 < oracle.cosines(expected["y"], actual["y"]).mean() < 1


def test_unscored_outputs_are_still_given(quantized):
    files = quantized(small.detector())
    assert list(halves(split(files.model, outputs=["boxes"]), files.feeds[0])) == [
        "boxes",
        "scores",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "L9"}, "Choose from: L0_attn"),
        ({"at": "L0", "threshold": 0.9}, "Give one"),
        ({"threshold": 95}, "from 0 to 1"),
        ({"output": "model.onnx"}, "not a folder"),
        ({"quantized": "head.onnx", "output": "."}, "never overwritten"),
    ],
)
def test_bad_input_writes_nothing(options, message, broken):
    Path("head.onnx").write_bytes(broken.twin.read_bytes())
    before = set(Path().iterdir())
    with pytest.raises(InputError, match=message):
        split(broken.model, **options)
    assert set(Path().iterdir()) == before
