import json
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from fixtures import mutations, small
from quant_bisect import InputError, trace
from quant_bisect.runtime.sessions import Runtime
from tests import oracle


def on_device(files, tensors, sample=0, faulty=()):
    """Another implementation of the twin, whose `faulty` nodes lose a channel."""
    model = onnx.load(files.twin)
    model = onnx.version_converter.convert_version(model, 21)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if (name := node.output[0]) in faulty:
            node.output[0] = f"{name}.sound"
            nodes.append(onnx.helper.make_node("Mul", [node.output[0], "lossy"], [name]))
    graph = onnx.helper.make_graph(nodes, "device", model.graph.input, [], model.graph.initializer)
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(np.arange(16) > 1), "lossy"))
    model.graph.CopyFrom(graph)
    return dict(
        zip(tensors, ReferenceEvaluator(model).run(tensors, files.feeds[sample]), strict=True)
    )


def save(tensors, folder="dump", manifest=None):
    for name, values in tensors.items():
        path = Path(folder, name if name.endswith(".raw") else f"{name}.npy")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".raw"):
            values.tofile(path)
        else:
            np.save(path, values)
    if manifest:
        Path(folder, "manifest.json").write_text(json.dumps(manifest))


def faults(files):
    return [row.tensor for row in trace(files.model, dump="dump").device.tensors if row.fault]


def test_bad_quantization_is_not_blamed_on_the_device(quantized):
    proto = small.transformer()
    files, sums = quantized(proto), mutations.residual_sums(proto)
    files.edit_twin(mutations.rescale, sums[2], 60)
    save(dumped := on_device(files, [*sums, "y"]))
    device = trace(files.model, dump="dump").device
    assert device.first_fault is None
    exact = oracle.run(files.model, files.feeds[0], sums)
    for row in device.tensors:
        expected = oracle.cosines(exact[row.tensor], dumped[row.tensor]).mean()
        assert row.device_to_float == pytest.approx(expected, abs=1e-5)
    assert device.tensors[-1].device_to_float < 0.95 < device.tensors[-1].device_to_simulation


@pytest.mark.parametrize("places", [(0,), (3,), (1, 4)])
def test_planted_faults_are_found_and_what_follows_is_not_blamed(places, quantized, cli):
    proto = small.transformer()
    files, sums = quantized(proto), mutations.residual_sums(proto)
    planted = [sums[place] for place in places]
    for sample in (0, 2):
        save(on_device(files, [*sums, "y"], sample, planted), f"dump/Result_{sample}")
    assert faults(files) == planted
    shown = cli("trace", "model.onnx", "--dump", "dump", "--json", "t.json", "--html", "t.html").out
    assert f"Device fault at {planted[0]}" in shown
    assert json.loads(Path("t.json").read_text())["device"]["first_fault"] == planted[0]
    assert "Device fault" in Path("t.html").read_text()


def test_a_device_that_rounds_otherwise_is_sound(quantized):
    proto = small.text_encoder()
    files, sums = quantized(proto), mutations.residual_sums(proto)
    sound = files.twin.read_bytes()
    for tensor in oracle.scales(files.twin):
        files.edit_twin(mutations.rescale, tensor, 1.02)
    save(on_device(files, sums))
    files.twin.write_bytes(sound)
    assert faults(files) == []


@pytest.mark.parametrize("form", ["nhwc", "float raw", "codes", "uint8 raw"])
def test_every_form_of_a_dump_gives_the_same_figures(form, quantized):
    files = quantized(small.resnet())
    codes, values = "relu_2_QuantizeLinear_Output", "relu_2_DequantizeLinear_Output"
    dumped, constants = on_device(files, [codes, values]), oracle.initializers(files.twin)
    save({"relu_2": dumped[values]}, "plain")
    last = {name: array.transpose(0, 2, 3, 1) for name, array in dumped.items()}
    entry = {"file": "0.raw", "type": "uint8", "layout": "NHWC"}
    entry |= {"scale": float(constants["relu_2_scale"])}
    entry |= {"zero_point": int(constants["relu_2_zero_point"]) + 128}
    tensors, manifest = {
        "nhwc": ({"relu_2": last[values][0]}, None),
        "float raw": ({"relu_2.raw": dumped[values]}, {"*": {"type": "float32"}}),
        "codes": ({codes: dumped[codes]}, None),
        "uint8 raw": ({"0.raw": np.uint8(np.int32(last[codes]) + 128)}, {"relu_2": entry}),
    }[form]
    save(tensors, manifest=manifest)
    rows = [trace(files.model, dump=folder).device.tensors for folder in ("plain", "dump")]
    assert rows[0] == rows[1]
    assert rows[0][0].device_to_simulation > 0.9999


@pytest.mark.parametrize("file", ["net/layer.0/out_0", "_net_layer_0_out_0", "quoted"])
def test_names_with_slashes(file, quantized):
    proto, name = small.transformer(1), "/net/layer.0/out:0"
    old = mutations.residual_sums(proto)[0]
    del proto.graph.value_info[:]
    for names in (side for node in proto.graph.node for side in (node.input, node.output)):
        names[:] = [name if each == old else each for each in names]
    files = quantized(proto)
    values = on_device(files, [name])[name]
    save({quote(name, "") if file == "quoted" else file: values, "stray": values})
    result = trace(files.model, dump="dump")
    assert [(row.tensor, row.fault) for row in result.device.tensors] == [(name, False)]
    assert "stray.npy" in result.notices[-1]


@pytest.mark.parametrize(
    ("file", "manifest", "message"),
    [
        ("other", None, "named after a tensor"),
        ("Result_8/relu_2", None, "the data has only 8"),
        ("relu_2.raw", None, "does not say its type"),
        ("relu_2.raw", {"*": {"type": "float32"}}, "channels last"),
        ("relu_2.raw", {"*": {"type": "float16"}}, "but the tensor is"),
        ("relu_2.raw", {"*": {"type": "int32"}}, "Give its scale"),
        ("relu_2", {"*": {"offset": 1}}, "no key 'offset'"),
        ("relu_2", {"*": {"scale": "0,5"}}, "positive number"),
        ("relu_2", {"relu2": {}}, "Did you mean relu_2"),
        ("relu_2", {"relu_4": {"file": "../model.data.npz"}}, "no such file"),
        ("relu_2", ["relu_2"], "not a manifest"),
    ],
)
def test_bad_dumps_are_explained(file, manifest, message, quantized):
    files = quantized(small.resnet(1))
    save({file: on_device(files, ["relu_2"])["relu_2"].transpose(0, 2, 3, 1)}, manifest=manifest)
    with pytest.raises(InputError, match=message):
        trace(files.model, dump="dump")


def test_a_dump_is_never_unpickled(quantized):
    files = quantized(small.resnet(1))
    save({"relu_2": np.array([{}])})
    with pytest.raises(InputError, match="not a NumPy array of numbers"):
        trace(files.model, dump="dump")


def test_providers_are_named_freely(quantized):
    files = quantized(small.plain_cnn())
    assert trace(files.model, provider="cpu") == trace(files.model, provider="CPUExecutionProvider")
    with pytest.raises(InputError, match=r"no provider 'abacus'.*cpu"):
        trace(files.model, provider="abacus")
    with pytest.raises(InputError, match="key=value"):
        trace(files.model, provider="cpu:fast")


@pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(),
    reason="needs a provider that takes no standard operator",
)
def test_falling_back_to_the_cpu_is_an_error(quantized):
    files = quantized(small.plain_cnn())
    with pytest.raises(InputError, match=r"model\.int8\.onnx: it would fall back to the CPU"):
        trace(files.model, provider="azure")
    with Runtime(provider="azure") as runtime, pytest.raises(InputError, match="fall back"):
        runtime.open_file(files.twin)
