import struct
from pathlib import Path

import numpy as np
import pytest

from fixtures import small
from quant_bisect import InputError
from quant_bisect.commands.criterion import Criterion
from quant_bisect.data import LABELS
from quant_bisect.data.inputs import Input
from quant_bisect.data.sources import open_samples

X = Input("x", np.dtype("float32"), (None, 2))
IDS = Input("ids", np.dtype("int32"), (1, None))


def pack(name, form, *values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(struct.pack(f"<{len(values)}{form}", *values))


@pytest.fixture(autouse=True)
def raw_files(in_own_folder):
    for folder in ("set/raw", "set/my raw"):
        pack(f"{folder}/x2.raw", "f", 0.5, 1.5)
        pack(f"{folder}/x10.raw", "f", 2.5, 3.5)
    pack("set/a.raw", "i", 7)
    pack("set/b.raw", "i", 8, 9)


def listed(text):
    Path("set/list.txt").write_bytes(text.encode())
    return "set/list.txt"


def read(data, *inputs):
    return [{name: x.tolist() for name, x in feed.items()} for feed in open_samples(data, inputs)]


@pytest.mark.parametrize(
    "text",
    [
        "raw/x2.raw\nraw/x10.raw",
        "set/raw/x2.raw\nset/raw/x10.raw\n",
        "\ufeff#logits\r\n%y\r\nraw\\x2.raw \r\n\r\n.\\raw\\x10.raw\r\n",
        'my raw/x2.raw\n"my raw/x10.raw"',
        "x:=raw/x2.raw\nx := my raw/x10.raw",
    ],
)
def test_every_list_of_one_input_gives_the_same_samples(text):
    assert read(listed(text), X) == [{"x": [[0.5, 1.5]]}, {"x": [[2.5, 3.5]]}]


def test_a_folder_needs_no_list():
    assert read("set/raw", X) == [{"x": [[0.5, 1.5]]}, {"x": [[2.5, 3.5]]}]
    with pytest.raises(InputError, match="holds one input, but the model takes x"):
        read("set/raw", X, IDS)


@pytest.mark.parametrize(
    "text",
    [
        "raw/x2.raw a.raw\nraw/x10.raw\tb.raw",
        "raw/x2.raw,a.raw\nraw/x10.raw;b.raw",
        'ids:=a.raw x:=raw/x2.raw\nx:="my raw/x10.raw" ids:=b.raw',
    ],
)
def test_several_inputs_go_by_order_or_by_name_and_lengths_may_differ(text):
    expected = [{"x": [[0.5, 1.5]], "ids": [[7]]}, {"x": [[2.5, 3.5]], "ids": [[8, 9]]}]
    assert read(listed(text), X, IDS) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raw/x2.raw a.raw\nraw/x3.raw a.raw", "line 2: there is no file raw/x3.raw"),
        ("x:=raw/x2.raw idz:=a.raw", "Did you mean ids?"),
        ("x:=raw/x2.raw", "does not give one file for each"),
        ("x:=raw/x2.raw x:=raw/x2.raw ids:=a.raw", "does not give one file for each"),
        ("a.raw a.raw", "has 4 bytes, and the input x .* takes 8"),
        ("raw/x2.raw floats.raw", "looks like float32"),
        ("nan.raw a.raw", "nan.raw: x holds NaN"),
        ("raw/x2.raw b.raw", "both beside the list and in the current folder"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(text, message):
    pack("set/floats.raw", "f", 101, 2023)
    pack("set/nan.raw", "f", 1, float("nan"))
    pack("b.raw", "i", 1)
    with pytest.raises(InputError, match=message):
        read(listed(text), X, IDS)


def test_a_shape_is_not_guessed():
    with pytest.raises(InputError, match="its size does not give the shape"):
        read("set/raw", Input("x", np.dtype("float32"), (1, None, None)))


def test_a_sentence_that_mentions_a_file_makes_no_list():
    with pytest.raises(InputError, match="holds text"):
        read(listed("Open raw/x2.raw first.\nThen close it.\nThat is all."), X)


def test_labels_go_by_the_names_of_the_files():
    Path("labels.csv").write_text("x10.jpg,4\nx2.jpg,3")
    samples = Criterion.of(labels="labels.csv").samples(listed("raw/x2.raw\nraw/x10.raw"), [X])
    assert [feed[LABELS].item() for feed in samples] == [3, 4]


def test_a_trace_of_a_list_is_that_of_its_arrays(cli, quantized):
    for index, feed in enumerate(quantized(small.plain_cnn(), samples=3).feeds):
        feed["image"].tofile(f"set/{index}.raw")
    table = cli("trace", "model.onnx", "--data", listed("0.raw\n1.raw\n2.raw")).out
    assert table.split("Next")[0] == cli("trace", "model.onnx").out.split("Next")[0]
