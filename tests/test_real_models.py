"""Third-party files, and the main job on Whisper-tiny."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.scoring import integer_weights
from quant_bisect import InputError, trace
from tests import oracle


def test_a_pair_from_other_converters(shared):
    models = [shared / "models" / f"mlperf_vww_mobilenet_{end}.onnx" for end in ("fp32", "q")]
    images = np.random.default_rng(0).random((4, 3, 96, 96), np.float32)
    result = trace(*models, data=images)
    feeds = [{"input_1": image[None]} for image in images]
    assert len(result.probes) == 28
    assert result.probes[0].cosine > 0.99
    assert result.probes[-1].cosine == pytest.approx(oracle.output_cosine(*models, feeds), abs=0.01)


@pytest.mark.parametrize(
    ("name", "rows"), [("yunet_n_320_fp32", 59), ("mnist_cntk_fp32", 3), ("mlperf_kws_q", 10)]
)
def test_third_party_files_trace_with_nothing_else_given(name, rows, shared):
    assert len(trace(shared / "models" / f"{name}.onnx").probes) == rows


def test_a_custom_operator_is_a_clear_error(shared):
    with pytest.raises(InputError, match="cannot load"):
        trace(shared / "models" / "brevitas_tfc_2w2a_q.onnx")


@pytest.mark.skipif(not os.environ.get("QBISECT_REAL_MODELS"), reason="set QBISECT_REAL_MODELS=1")
def test_whisper_tiny_from_trace_to_engine(cli, shared, tmp_path):
    export = [
        "fixtures",
        "openai/whisper-tiny",
        shared / "speech",
        "-o",
        tmp_path,
        "--calibrate",
        "10",
    ]
    subprocess.run([sys.executable, "-m", *export], check=True, cwd=Path(__file__).parents[1])
    files = sorted(Path("model.samples").iterdir())
    feeds = [dict(np.load(file)) for file in files[-4:]]

    cli("trace", "model.onnx", "--samples", "4", "--json", "trace.json")
    probes = json.loads(Path("trace.json").read_text())["probes"]
    labels = [f"L{layer}_{kind}" for layer in range(4) for kind in ("attn", "mlp")]
    assert [probe["label"] for probe in probes] == [*labels, "FINAL"]
    before = oracle.output_cosine("model.onnx", "model.int8.onnx", feeds)
    assert probes[-1]["cosine"] == pytest.approx(before, abs=0.03)

    cli("recalibrate", "--samples", "28")
    assert before < 0.55
    assert oracle.output_cosine("model.onnx", "model.recal.onnx", feeds) >= 0.80

    assert importlib.util.find_spec("tensorrt_rtx"), "install the rtx extra"
    cli("build", "model.int8.onnx", code=2)
    cli("build", "model.int8.onnx", "--float", "model.onnx", "--samples", "8")
    assert Path("model.int8.engine").stat().st_size > 8e6

    cli("fix", "--samples", "16")
    assert oracle.output_cosine("model.onnx", "model.fixed.onnx", feeds) >= 0.995
    assert integer_weights("model.onnx", "model.fixed.onnx") >= 0.9
    cli("gate", "model.onnx", "model.fixed.onnx", "--samples", "20")
    cli("fix", "--samples", "16", "--target", "tensorrt", "-o", "trt.onnx")
    cli("build", "trt.onnx", "--json", "build.json")
    assert json.loads(Path("build.json").read_text())["int8_share"] >= 0.9
