import numpy as np
import onnx
import pytest

from fixtures import small
from quant_bisect import InputError
from quant_bisect.graph import storage
from quant_bisect.graph.lowering import write
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from tests import oracle


def save_external(folder):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(
        small.resnet(), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    return path


def assert_same_weights(path):
    found = oracle.initializers(path)
    for tensor in small.resnet().graph.initializer:
        np.testing.assert_array_equal(found[tensor.name], onnx.numpy_helper.to_array(tensor))


def test_an_empty_recipe_writes_the_same_bytes(quantized, tmp_path):
    proto = small.resnet()
    onnx.helper.set_model_props(proto, {"owner": "누구"})
    files = quantized(proto)
    write(read(files.twin), UNCHANGED, tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == files.twin.read_bytes()


@pytest.mark.parametrize("width", [24, 200])
def test_streamed_weights_give_the_bytes_that_protobuf_would(width, tmp_path):
    proto = small.transformer(1, width=width)
    for tensor in proto.graph.initializer:
        tensor.doc_string = "a field after the data"
    proto.graph.doc_string = "a field after the initializers"
    onnx.save(proto, tmp_path / "model.onnx")
    storage.save(*storage.load(tmp_path / "model.onnx"), tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == proto.SerializeToString()


def test_external_data_through_a_hub_cache(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"hash-{name}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/hash-{name}")
    write(read(tmp_path / "snapshot" / "model.onnx"), UNCHANGED, tmp_path / "copy.onnx")
    assert_same_weights(tmp_path / "copy.onnx")


def test_a_model_too_large_for_one_file_gets_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SINGLE_FILE_BYTES", 0)
    write(read(save_external(tmp_path / "in")), UNCHANGED, tmp_path / "big.onnx")
    assert (tmp_path / "big.onnx.data").exists()
    assert_same_weights(tmp_path / "big.onnx")


def test_weights_outside_the_folder_are_not_read(tmp_path):
    path = save_external(tmp_path / "in")
    (tmp_path / "in" / "weights").rename(tmp_path / "secret")
    with pytest.raises(InputError, match="needs the weights file"):
        read(path)
    (tmp_path / "in" / "weights").symlink_to(tmp_path / "secret")
    with pytest.raises(InputError, match="outside its own folder"):
        read(path)


@pytest.mark.parametrize("location", ["a\0b", "../secret", "/elsewhere/weights"])
def test_the_default_of_a_function_cannot_lead_outside_either(location, tmp_path):
    model, tensor = small.resnet(), onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    model.functions.add(attribute_proto=[onnx.helper.make_attribute("value", tensor)])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"outside its own folder|as no file is"):
        read(tmp_path / "model.onnx")


def test_every_truncation_is_refused(tmp_path):
    whole = small.plain_cnn().SerializeToString()
    for length in [0, *np.random.default_rng(0).integers(len(whole), size=60)]:
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read(tmp_path / "cut.onnx")
