import json
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from fixtures import small
from quant_bisect import InputError
from quant_bisect.commands.criterion import Criterion
from quant_bisect.data import LABELS
from quant_bisect.data.inputs import Input
from quant_bisect.data.processor import Processor
from quant_bisect.data.sentences import sentences
from quant_bisect.data.sources import open_samples
from tests.test_cli import next_command

NUMBER = Input("x", np.dtype("float32"), (1, 1))
SENTENCES = ["Good, café", 'So "so"', "bad"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def feeds(data, processor, *inputs):
    return list(open_samples(data, inputs or [NUMBER], Processor.of(processor)))


def handed_over(data):
    """What a processor is called with."""
    items = []
    feeds(data, lambda item: items.append(item) or np.zeros(1))
    return items


def test_recordings_are_found_at_any_depth_and_what_lies_beside_them_is_not():
    clips = ["d/a/2.WAV", "d/a/10.flac", "d/b/1.wav"]
    litter = ["d/a/._2.WAV", "d/__MACOSX/x.wav", "d/Thumbs.db", "d/cover.jpg", "d/b/1.trans.txt"]
    write(dict.fromkeys(litter + clips, ""))
    assert handed_over("d") == list(map(Path, clips))


def test_a_function_takes_files_of_any_type():
    write(dict.fromkeys(["d/1.dcm", "d/2.dcm", "d/README.txt", "d/notes.md"], "x"))
    assert handed_over("d") == [Path("d/1.dcm"), Path("d/2.dcm")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.txt", '\ufeffGood, café \r\n\r\nSo "so"\r\nbad'),
        ("s.tsv", 'sentence\tlabel\nGood, café\t1\nSo "so"\t0\nbad\t0\n'),
        ("s.csv", 'id,Text\n1,"Good, café"\n2,"So ""so"""\n3,bad\n'),
        ("s.csv", 'Reviews;\r\n;\r\ntext;label\r\nGood, café;1\r\n"So ""so""";0\r\nbad;0\r\n;\r\n'),
        ("s.csv", 'text\n"Good, café"\n"So ""so"""\nbad\n'),
        ("s.csv", 'text\nGood, café\n"So ""so"""\nbad\n'),
    ],
)
def test_every_text_file_gives_the_same_sentences(name, text):
    write({f"d/{name}": text, "d/LICENSE.txt": "Free", "d/splits.csv": "a,b\n1,2"})
    assert handed_over(f"d/{name}") == handed_over("d") == SENTENCES


def test_the_pieces_of_a_file_share_its_label():
    write({"d/a.wav": "12", "d/b.wav": "3", "labels.csv": "b.wav,8\na.wav,7"})
    digits = Processor.of(lambda path: (np.float32([digit]) for digit in path.read_text()))
    samples = Criterion.of(labels="labels.csv").samples("d", [NUMBER], digits)
    assert [(f["x"].item(), f[LABELS].item()) for f in samples] == [(1, 7), (2, 7), (3, 8)]


def test_files_are_prepared_only_as_they_are_needed():
    write({"d/1.wav": "1", "d/2.wav": "broken"})
    samples = open_samples("d", [NUMBER], Processor.of(lambda p: np.float32([p.read_text()])))
    assert [feed["x"].item() for feed in samples.first(1)] == [1]


@pytest.mark.parametrize(
    ("data", "processor", "message"),
    [
        ("d", None, "holds audio, and how this model wants that prepared cannot be guessed"),
        ("d", "p.py", "names no function"),
        ("d", "p.py:absent", "no function 'absent'"),
        ("d", "p.py:fails", r"p.py, line 1 raised ZeroDivisionError on d.a.wav"),
        ("d", "p.py:forgets", "returned None for d.a.wav"),
        ("d", lambda _: np.float32([np.nan]), "a.wav: x holds NaN"),
        ("d", lambda _: np.uint8([200]), "cannot safely"),
        ("p.py:fails", "p.py:fails", "Leave out --processor"),
        ("x.npy", "some/name", "takes audio, images or text"),
        ("t.csv", "p.py:fails", "ZeroDivisionError on t.csv"),
        ("t.csv", "some/name", "no column called text or sentence"),
        ("gap.csv", "p.py:fails", "row 2 below the header has no text"),
    ],
)
def test_a_processor_that_does_not_fit_is_refused(data, processor, message):
    script = "def fails(path): 1 / 0\ndef forgets(path): pass"
    write({"d/a.wav": "", "x.npy": "", "p.py": script})
    write({"t.csv": "a,b\n1,2", "gap.csv": "text,label\nso,1\n,0"})
    with pytest.raises(InputError, match=message):
        feeds(data, processor)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    write({"s.txt": "good"})
    with pytest.raises(InputError, match="pip install transformers"):
        feeds("s.txt", "some/name")


@pytest.fixture
def pictures(quantized):
    """The model's samples again, doubled, with a function that halves them."""
    Path("d").mkdir()
    for index, feed in enumerate(quantized(small.plain_cnn()).feeds):
        (2 * feed["image"]).tofile(f"d/{index}.png")
    body = "np.fromfile(path, np.float32).reshape(3, 16, 16) / 2"
    write({"p.py": f"import numpy as np\ndef halve(path): return {body}"})


def test_the_processor_is_remembered_and_printed(cli, pictures):
    plain = cli("trace", "model.onnx").out
    table = cli("trace", "model.onnx", "--data", "d/", "--processor", "p.py:halve").out
    assert table.split("Next")[0] == plain.split("Next")[0]
    words = next_command(cli("diagnose").out + cli("recalibrate", "--evaluations", "0").out)
    assert words[words.index("--processor") + 1] == "p.py:halve"
    cli(*words)


def test_arrays_do_without_the_processor_that_was_named_for_recordings(cli, pictures):
    write({"qbisect.toml": 'model = "model.onnx"\ndata = "d"\nprocessor = "p.py:halve"'})
    np.save("other.npy", np.load("model.data.npz")["image"][:3] / 2)
    assert "3 held-out" in cli("quantize", "--eval-data", "other.npy", "-o", "q.onnx").out
    assert "3 samples" in cli("trace", "model.onnx", "--data", "other.npy").out
    assert "3 samples" in cli("trace").out


def test_a_processor_that_was_named_for_arrays_is_kept_for_other_arrays(cli, pictures):
    write({"qbisect.toml": 'model = "model.onnx"\ndata = "a.npy"\nprocessor = "q.py:stop"'})
    write({"a.npy": "", "q.py": "def stop(path): raise KeyError"})
    assert "KeyError on model.data.npz" in cli("trace", "--data", "model.data.npz", code=2).err


@pytest.fixture
def saved():
    """Writes a processor's folder, as `save_pretrained` would."""
    for module in ("transformers", "soundfile", "soxr", "PIL"):
        pytest.importorskip(module)

    def save(file="preprocessor_config.json", **settings):
        write({f"processor/{file}": json.dumps(settings)})
        return "processor"

    return save


def write_tone(rate, seconds=0.1):
    """440 Hz, on the left channel only."""
    left = np.rint(2**14 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate))
    with wave.open("a.wav", "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(np.stack([left, 0 * left], axis=1).astype("<i2").tobytes())
    return "a.wav"


@pytest.mark.parametrize("rate", [16000, 44100])
def test_audio_is_mixed_down_resampled_and_normalised(saved, rate):
    name = saved(feature_extractor_type="Wav2Vec2FeatureExtractor", do_normalize=True)
    (feed,) = feeds(write_tone(rate), name, Input("audio", np.dtype("float32"), (None, None)))
    tone = 2**0.5 * np.sin(2 * np.pi * 440 * np.arange(1600) / 16000)
    np.testing.assert_allclose(feed["audio"][0, 50:-50], tone[50:-50], atol=0.01)


def test_audio_is_padded_to_a_fixed_length(saved):
    name = saved(feature_extractor_type="Wav2Vec2FeatureExtractor")
    values = Input("input_values", np.dtype("float32"), (1, 2000))
    mask = Input("attention_mask", np.dtype("int64"), (1, 2000))
    (feed,) = feeds(write_tone(16000), name, values, mask)
    assert feed["attention_mask"].tolist() == [[1] * 1600 + [0] * 400]
    write({"b.wav": "not sound"})
    with pytest.raises(InputError, match=r"b\.wav is not audio"):
        feeds("b.wav", name, values)


@pytest.mark.parametrize("shape", [(None, 3, 4, 4), (1, 4, 4, 3)])
@pytest.mark.parametrize(
    ("mode", "colour", "rgb"),
    [
        ("RGB", (255, 51, 0), (1, 0.2, 0)),
        ("RGBA", (255, 51, 0, 255), (1, 0.2, 0)),
        ("L", 51, (0.2, 0.2, 0.2)),
        ("I;16", 51 * 257, (0.2, 0.2, 0.2)),
    ],
)
def test_images_get_the_processors_size_and_normalisation(saved, shape, mode, colour, rgb):
    from PIL import Image

    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 0.2]
    name = saved(image_processor_type="ViTImageProcessor", size=4, image_mean=mean, image_std=std)
    Image.new(mode, (9, 7), colour).save("a.png")
    (feed,) = feeds("a.png", name, Input("image", np.dtype("float32"), shape))
    pixels = np.moveaxis(feed["image"], shape.index(3), -1)
    expected = np.broadcast_to(np.subtract(rgb, mean) / std, (1, 4, 4, 3))
    np.testing.assert_allclose(pixels, expected, atol=1e-5)
    with pytest.raises(InputError, match=r"gives pixel_values \[1, 3, 4, 4\], but the model"):
        feeds("a.png", name, Input("image", np.dtype("float32"), (1, 3, 8, 8)))


@pytest.mark.parametrize(
    ("length", "ids"),
    [(None, [[2, 5, 3], [2, 6, 5, 6, 3]]), (4, [[2, 5, 3, 0], [2, 6, 5, 3]])],
)
def test_text_is_padded_and_cut_only_for_a_fixed_length(saved, length, ids):
    name = saved("tokenizer_config.json", tokenizer_class="BertTokenizer")
    write({"processor/vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\n"})
    write({"s.txt": "Good\nbad good bad"})
    inputs = (Input(key, np.dtype("int32"), (1, length)) for key in ("tokens", "attention_mask"))
    found = feeds("s.txt", name, *inputs)
    assert [feed["tokens"][0].tolist() for feed in found] == ids
    assert all((feed["attention_mask"] == (feed["tokens"] > 0)).all() for feed in found)


def test_a_repositorys_code_is_never_run(saved):
    name = saved(feature_extractor_type="Own", auto_map={"AutoFeatureExtractor": "own.Own"})
    write({"processor/own.py": "open('ran', 'w').close()\nclass Own: pass"})
    with pytest.raises(InputError, match="cannot be loaded for audio"):
        feeds(write_tone(16000), name)
    assert not Path("ran").exists()


def test_quotes_in_a_tsv_file_do_not_swallow_rows():
    Path("s.tsv").write_text('sentence\tlabel\n"I told him.\t1\nHe sat.\t0\nHe left."\t1\n')
    assert list(sentences(Path("s.tsv"))) == ['"I told him.', "He sat.", 'He left."']


def test_a_table_of_numbers_goes_whole_to_the_users_function():
    Path("tables").mkdir()
    for number in range(2):
        np.savetxt(f"tables/{number}.csv", np.full((2, 3), number), delimiter=",")
    processor = Processor(lambda path: np.loadtxt(path, delimiter=","))
    feeds = open_samples("tables", [Input("x", np.dtype("f4"), (2, 3))], processor)
    assert [feed["x"].sum() for feed in feeds] == [0, 6]
