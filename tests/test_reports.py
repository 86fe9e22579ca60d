"""Every output format, with names that try to be markup. Pages are opened in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import yaml
from markdown_it import MarkdownIt

from fixtures import mutations, small

NAME = "<script>x</script>[red]|\"'*값*&amp;"
ROOT = Path(__file__).parents[1]


@pytest.fixture
def hostile(quantized):
    """A broken pair whose output and guilty tensor have hostile names."""
    net = small.Builder(0)
    x = net.input("x", [1, 12, 16])
    for block in range(4):
        x = net.op("Add", x, net.mlp(net.norm(x, 16), 16))
        x.name = f"{NAME}1" if block == 1 else x.name
    y = net.norm(x, 16)
    files = quantized(net.finish(**{NAME: y, "other": net.op("Tanh", y)}), samples=16)
    files.edit_twin(mutations.rescale, f"{NAME}1", 80)
    return files


def rendered(page):
    """The page's body once its scripts have run."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--user-data-dir=browser",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--enable-logging=stderr", "--dump-dom", page.resolve().as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert "CONSOLE" not in done.stderr
    return done.stdout.rpartition("<body>")[2]


@pytest.mark.parametrize(
    ("command", "figures"),
    [("trace", 2), ("diagnose", 5), ("recalibrate --evaluations 11", 4), ("gate", 2)],
)
def test_pages_draw_offline_and_names_stay_text(command, figures, hostile, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    words = [*command.split(), "model.onnx", "--html", "page.html", "--json", "result.json"]
    assert NAME in cli(*words, code=int(command == "gate")).out
    assert json.dumps(NAME, ensure_ascii=False)[1:-1] in Path("result.json").read_text("utf-8")
    source = Path("page.html").read_text("utf-8")
    assert "<script>x" not in source
    assert not re.search(r"<(script|link|img)[^>]* (src|href)=", source.rpartition("<body>")[2])

    body = re.sub(r"(?s)<script.*?</script>", "", rendered(Path("page.html")))
    assert body.count('class="plot-container plotly"') == figures
    ticks = [html.unescape(text) for text in re.findall(r">([^<]*)</text>", body)]
    assert f"FINAL:{NAME}" in ticks


def test_markdown_and_junit(hostile, cli):
    cli("gate", "model.onnx", "--markdown", "gate.md", "--junit", "gate.xml", code=1)
    page = MarkdownIt("commonmark").enable("table").render(Path("gate.md").read_text("utf-8"))
    assert NAME in [html.unescape(cell) for cell in re.findall(r"<td>([^<]*)</td>", page)]
    assert "qbisect diagnose model.onnx" in page
    suite = ElementTree.parse("gate.xml").find("testsuite")
    assert len(suite.findall("testcase/failure")) == int(suite.get("failures")) > 0
    assert NAME in {case.get("classname") for case in suite}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("broken", [False, True])
def test_the_action_runs_the_gate(broken, quantized):
    proto = small.transformer()
    files = quantized(proto)
    files.edit_twin(mutations.rescale, mutations.residual_sums(proto)[0], 80 if broken else 1)
    files.twin.rename("-it's $(a) twin.onnx")
    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]
    inputs = {
        "PYTHON": sys.executable,
        "MODEL": "model.onnx",
        "QUANTIZED": "-it's $(a) twin.onnx",
        "DATA": "model.data.npz",
        "BASELINE": "",
        "REPORTS": "reports",
    }
    assert inputs.keys() == step["env"].keys()
    environment = os.environ | inputs | {"GITHUB_STEP_SUMMARY": "summary.md"}
    assert subprocess.run(["bash", "-e", "-c", step["run"]], env=environment).returncode == broken
    assert ("FAILED" in Path("summary.md").read_text()) == broken


def test_the_hook_runs_the_gate_from_the_settings(cli, quantized):
    quantized(small.plain_cnn())
    Path("model.onnx").rename("mine.onnx")
    settings = 'model = "mine.onnx"\nquantized = "model.int8.onnx"\ndata = "model.data.npz"'
    Path("qbisect.toml").write_text(settings)
    onnx.save(small.transformer(), "other.onnx")
    np.savez("other.data.npz", x=np.ones((2, 12, 8), np.float32))
    cli("trace", "other.onnx", "--data", "other.data.npz")
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert "PASSED: model.int8.onnx against mine.onnx" in cli(*hook["entry"].split()[1:]).out
