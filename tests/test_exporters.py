"""Files that other tools made, through trace, diagnose, gate and fix."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import quant_bisect as qb
from fixtures import small
from quant_bisect.graph.reading import read
from tests import oracle

needs_hub = pytest.mark.skipif(
    not os.environ.get("QBISECT_REAL_MODELS"), reason="set QBISECT_REAL_MODELS=1"
)


def check_healthy_pair(model, twin, feeds, blocks):
    traced, cosine = qb.trace(model, twin, data=feeds), oracle.output_cosine(model, twin, feeds)
    assert [probe.label for probe in traced.probes] == [*blocks, "FINAL"]
    assert 1 - traced.probes[-1].cosine == pytest.approx(1 - cosine, rel=0.25)
    assert min(probe.cosine for probe in traced.probes) > 0.95
    causes = {finding.cause for finding in qb.diagnose(model, twin, data=feeds).findings}
    assert causes <= {"runtime-mismatch", "accumulated-rounding"}
    assert qb.gate(model, twin, data=feeds).passed
    for models in ([model, twin], [twin]):
        fixed = qb.fix(*models, data=feeds, output="fixed.onnx")
        assert oracle.output_cosine(model, fixed.output, feeds) > cosine - 0.01


@pytest.mark.skipif(not os.environ.get("QBISECT_PEERS"), reason="set QBISECT_PEERS")
@pytest.mark.parametrize("peer", ["nncf", "onnxsim"])
def test_a_peers_file(peer, tmp_path):
    onnx.save(proto := small.transformer(2, width=32), "model.onnx")
    Path("samples").mkdir()
    for place, feed in enumerate(small.samples(proto, 32, seed=1)):
        np.savez(f"samples/{place}.npz", **feed)
    files = [tmp_path / name for name in ("model.onnx", "samples", "twin.onnx")]
    command = [os.environ["QBISECT_PEERS"], "-m", "benchmarks.peers", peer, *files]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    blocks = ["L0_attn", "L0_mlp", "L1_attn", "L1_mlp"]
    check_healthy_pair("model.onnx", "twin.onnx", small.samples(proto, 8), blocks)


@pytest.mark.parametrize("converted", [False, True])
def test_a_pytorch_qat_export(converted, tmp_path):
    pytest.importorskip("torch")
    from fixtures import qat

    qat.export(tmp_path / "model.onnx", tmp_path / "twin.onnx", converted=converted)
    feeds = small.samples(onnx.load("model.onnx"), 16)
    check_healthy_pair("model.onnx", "twin.onnx", feeds, ["L0_conv", "L1_conv", "L2_conv"])


@needs_hub
def test_a_dynamic_pair_from_the_hub_cache(shared):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    models = [hf_hub_download(name, f"onnx/model{end}.onnx") for end in ("", "_quantized")]
    lines = (shared / "text" / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:9]
    tokenizer = AutoTokenizer.from_pretrained(name)
    feeds = [dict(tokenizer(line.split("\t")[0], return_tensors="np")) for line in lines]
    blocks = [f"L{layer}_{kind}" for layer in range(6) for kind in ("attn", "mlp")]
    check_healthy_pair(*models, feeds, blocks)


@pytest.mark.parametrize(
    "name", ["mlperf_kws_q", "mlperf_vww_mobilenet_q", "tract_qlstm_q", "tract_qtdnn_q"]
)
def test_a_quantized_file_alone(name, shared):
    path, rng = shared / "models" / f"{name}.onnx", np.random.default_rng(0)
    feeds = [
        {
            spec.name: rng.random([n or 8 for n in spec.shape]).astype(spec.dtype)
            for spec in read(path).inputs
        }
        for _ in range(4)
    ]
    traced, gated = qb.trace(path, data=feeds), qb.gate(path, data=feeds)
    assert traced.probes[-1].label == "FINAL"
    assert gated.samples == 4
    assert ("Scan" in " ".join(traced.notices)) == ("lstm" in name)
    assert qb.diagnose(path, data=feeds).before.cosine > 0.5
