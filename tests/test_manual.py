"""The manual's examples run as they are written, and it names every option and no other."""

import importlib.util
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import quant_bisect as qb
from fixtures import small
from fixtures.peer import quantize_with_ort
from quant_bisect.cli import _parser, main
from quant_bisect.cli.settings import read_settings
from quant_bisect.graph.builder import Builder

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
RUN_ELSEWHERE = {
    "--provider": "needs another build of onnxruntime",
    "--scheduler": "test_cluster.py starts the scheduler",
    "walkthrough": "benchmarks/walkthrough.py runs it",
}


def blocks(language, holding=""):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page, whole in sorted(PAGES.items())
        for number, text in enumerate(re.findall(rf"```{language}\n(.*?)```", whole, re.S))
        if re.search(holding, text, re.M)
    ]


def save_pair(proto, count=40):
    onnx.save(proto, "model.onnx")
    feeds = small.samples(proto, count)
    quantize_with_ort("model.onnx", "model.int8.onnx", feeds, per_channel=True)
    shutil.copy("model.int8.onnx", "quant.onnx")
    stacks = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    for name in ("model.data.npz", "samples.npz"):
        np.savez(name, **stacks)
    np.savez("labelled.npz", labels=np.arange(count) % 10, **stacks)
    return feeds


def lay_out(example, request):
    """The files that an example names, with a small model of the kind that it needs."""
    if "L7" in example:
        qb.demo(".")
    elif "vad.onnx" in example or "speech/" in example:
        speech(example, request.getfixturevalue("shared"))
    elif "bert.onnx" in example:
        names = {"ids": "input_ids", "mask": "attention_mask"}
        model = small.text_encoder(1)
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        for value in model.graph.input:
            value.name = names[value.name]
        onnx.save(model, "bert.onnx")
    else:
        feeds = save_pair(small.decoder(1) if "wer" in example else small.resnet(2))
        Path("labels.csv").write_text("label\n" + "3\n" * len(feeds))
        Path("transcripts.tsv").write_text("a cab\n" * len(feeds))
        Path("vocab.json").write_text(json.dumps(["<pad>", "|", *map(chr, range(97, 145))]))
        if "--dump" in example:
            Path("dump").mkdir()
            np.save(
                "dump/logits.npy", onnxruntime.InferenceSession("quant.onnx").run(None, feeds[0])[0]
            )
        if "--recipe" in example:
            qb.fix("model.onnx")
        if "quant.engine" in example:
            qb.fix("model.onnx", target="tensorrt", output="quant.onnx")


def speech(example, shared):
    pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    Path("speech").mkdir()
    shutil.copy(min(shared.glob("speech/*.flac"), key=lambda clip: clip.stat().st_size), "speech")
    if "vad.onnx" in example:
        shutil.copytree(ROOT / "examples", "examples")
        for name in ("vad.onnx", "vad.int8.onnx"):
            shutil.copy(shared / "models" / "silero_vad_fp32.onnx", name)
    elif os.environ.get("QBISECT_REAL_MODELS"):
        net = Builder(0)
        onnx.save(net.finish(y=net.linear(net.input("x", [1, 80, 3000]), 3000, 8)), "encoder.onnx")
    else:
        pytest.skip("set QBISECT_REAL_MODELS=1")


@pytest.mark.parametrize("example", blocks("sh", "^qbisect "))
def test_a_shell_example(example, request, capsys):
    for mark, reason in RUN_ELSEWHERE.items():
        if mark in example + request.node.name:
            pytest.skip(reason)
    lay_out(example, request)
    for line in re.split(r"\n|&&", example.replace("\\\n", " ")):
        program, *words = shlex.split(line, comments=True) or [""]
        builds = words[:1] == ["build"] and "--check" not in words
        if program == "qbisect" and (not builds or importlib.util.find_spec("tensorrt_rtx")):
            assert main(words) in (0, 1), capsys.readouterr().err


@pytest.mark.parametrize("example", blocks("python"))
def test_a_python_example(example):
    feed = save_pair(small.resnet(2), 8)[0]
    if "model.split" in example:
        qb.split("model.onnx")
    if "PIL" in example:
        pytest.importorskip("PIL.Image").new("RGB", (9, 5), "red").save("a.png")
    for name in ("a.npy", "b.npy"):
        np.save(name, np.ones(3))
    exec(example, names := {"onnxruntime": onnxruntime, "feed": feed})
    checks = {
        "repair": lambda repair: repair.healthy,
        "outputs": lambda outputs: outputs[0].shape == (1, 10),
        "load": lambda load: len(list(load())) == 2,
        "prepare": lambda prepare: prepare(Path("a.png")).mean((1, 2)).tolist() == [1, 0, 0],
        "hit": lambda hit: qb.gate("model.onnx", data="labelled.npz", objective=hit).task.samples,
        "test_int8": lambda test: test() is None,
    }
    (name,) = names.keys() & checks
    assert checks[name](names[name])


@pytest.mark.parametrize("example", blocks("toml"))
def test_a_settings_example(example):
    Path("qbisect.toml").write_text(example)
    assert read_settings()[1]


def test_the_manual_and_the_commands_have_the_same_options():
    commands = _parser()._subparsers._group_actions[0].choices
    known = {name: set(command._option_string_actions) for name, command in commands.items()}
    text = "\n".join(PAGES.values())
    for name, line in re.findall(r"qbisect (\w+) ([^\n`&#]*)", text):
        assert set(re.findall(r"--[\w-]+", line)) <= known.get(name, set()), line
    flags = {flag for some in known.values() for flag in some} - {"-h", "--help", "--output"}
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
