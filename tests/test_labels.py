import json
from pathlib import Path

import numpy as np
import pytest

from quant_bisect import InputError
from quant_bisect.commands.criterion import Criterion
from quant_bisect.data import LABELS
from quant_bisect.data.inputs import Input
from quant_bisect.data.split import fingerprint, split
from quant_bisect.data.vocabulary import read_vocabulary

INPUTS = [Input("x", np.dtype("float32"), (1, 2))]
ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)


def folder(*names):
    Path("data").mkdir()
    for name, row in zip(names, ROWS, strict=False):
        np.savez(f"data/{name}.npz", x=row)
    return "data"


def labels(text, data, name="labels.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [feed[LABELS].item() for feed in Criterion.of(labels=name).samples(data, INPUTS)]


@pytest.mark.parametrize(
    "text",
    [
        "c,9\na,7\nb,8\nother,1",
        "file,gold\nc.jpg,9\na.jpg,7\nb.jpg,8\n",
        "\ufeffFile;Label;\r\nC:\\clips\\c.wav;9;\r\nclips/a.wav; 7 ;\r\n;;\r\nb.wav;8.0;\r\n",
        'Our labels\n\nlabel,note,path\n9,"one, two",c\n7,,a\n8,,b',
        "sep=;\nc;9\na;7\nb;8",
        "c\t9\na\t7\nb\t8",
        "7\n8\n9\n",
        "\uff17\n8\n9\n",
        "label\r\n7\r\n8\r\n9\r\n\r\n",
        "sentence,polarity\nso good,7\nso bad,8\nso so,9",
        "so good,7\nso bad,8\nso so,9",
    ],
)
def test_every_form_gives_the_same_labels(text):
    assert labels(text, folder("a", "b", "c")) == [7, 8, 9]


def test_text_keeps_its_commas_and_quotes():
    data = folder("a", "b", "c")
    raw, saved = 'a\t"No, sir\nb\t"Yes" he said\nc\t\n', 'a\t"""No, sir"\nb\t"two\nlines"\nc\t\n'
    assert labels(raw, data, "t.tsv") == ['"No, sir', '"Yes" he said', ""]
    assert labels(saved, data, "t.tsv") == ['"No, sir', "two\nlines", ""]
    assert labels("yes, sir\nno, sir\nwell, sir", data, "t.txt")[0] == "yes, sir"


def test_numbered_samples():
    assert labels("2,5\n1,0\n0,2", folder("000", "001", "002")) == [2, 0, 5]


def test_samples_that_are_numbered_after_the_table_take_those_rows():
    text = "sentence\tlabel\n" + "".join(f"row {n}\t{10 * n}\n" for n in range(6))
    assert labels(text, folder("dev-0002", "dev-0005"), "dev.tsv") == [20, 50]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1\nb,2", "no row for c"),
        ("x.jpg,1\ny.jpg,2\nz.jpg,3", "names x.jpg, y.jpg and 1 more, and the samples are a, b"),
        ("1\n2\n3\n4", "4 labels for 3 samples"),
        ("a,1\nb,2\nc,3\nc,4", "c several labels"),
        ("a,1,2\nb,1,2\nc,1,2", "called `label`"),
        ("a,yes\nb,no, sir\nc,yes", "Put quotes"),
        ("so good,a\nso bad,b\nso so,c", "names where labels should be"),
        ("a 1\nb 2\nc 3", "names where labels should be"),
        ("", "no labels"),
        ("file,label\na,\nb,\nc,", "column of labels is empty"),
        ("label", "only a header"),
        ("a,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        labels(text, folder("a", "b", "c"))


@pytest.mark.parametrize("text", ["1\n2", "1\n2\n3\n4"])
def test_a_stream_is_counted_as_it_is_read(text):
    assert labels("1\n2\n3", iter(ROWS)) == [1, 2, 3]
    with pytest.raises(InputError, match="labels for"):
        labels(text, iter(ROWS))


def test_labels_by_order_are_not_lent_to_other_data():
    Path("labels.csv").write_text("1\n2\n3")
    criterion = Criterion.of("accuracy", "labels.csv")
    with pytest.raises(InputError, match="--eval-labels"):
        criterion.other_samples(folder("a", "b", "c"), INPUTS, None)
    assert criterion.other_samples("data", INPUTS, "labels.csv").count == 3


def test_labels_that_nobody_asked_for_are_no_obstacle():
    for odd in (np.array([{}, {}, {}]), np.arange(4), np.array(["a", "b", "c"])):
        np.savez("d.npz", x=ROWS, labels=odd)
        assert [list(feed) for feed in Criterion().samples("d.npz", INPUTS)] == [["x"]] * 3


def test_labels_change_neither_fingerprints_nor_the_split():
    bare = [{"x": np.array([n])} for n in range(20)]
    labelled = [{**feed, LABELS: -feed["x"]} for feed in bare]
    held = (split(feeds, seed=0).report for feeds in (bare, labelled))
    for a, b in zip(*held, strict=True):
        assert (fingerprint(a), -a["x"]) == (fingerprint(b), b[LABELS])


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("v.json", json.dumps({"|": 1, "<pad>": 0, "a": 2, "b": 3}), {}),
        ("v.json", json.dumps(["[PAD]", " ", "a", "b"]), {}),
        ("v.txt", "\ufeff<blank>\r\n<space>\r\na\r\nb\r\n\r\n", {}),
        ("v.txt", "<blank>\n|\na\nb\n  \n", {}),
        ("v.txt", "<blk> 0\n\u2581 1\nb 3\na 2\n", {}),
        ("v.txt", "-\n_\na\nb", {"blank": "-", "delimiter": "_"}),
        ("v.txt", "-\n \na\nb", {"blank": 0}),
    ],
)
def test_every_vocabulary_spells_the_same(name, text, options):
    Path(name).write_bytes(text.encode())
    vocabulary = read_vocabulary(Path(name), options.get("blank"), options.get("delimiter"))
    assert vocabulary.decode(np.eye(4)[[2, 2, 0, 2, 1, 1, 3, 0]]) == "aa b"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("v.json", "{", "not JSON"),
        ("v.json", '{"eng": {"a": 0}}', "not a vocabulary"),
        ("v.txt", "| 9000\ne 5000", "where 0 was due"),
        ("v.txt", "|\n\na\nb", "line 2 is empty"),
        ("v.txt", "-\n|\na\nb", "--blank"),
        ("v.txt", "<b>\n" + "\n".join("abcdefgh"), "9 tokens, and the model 4 classes"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_vocabulary(Path(name), None, None).decode(np.eye(4))
