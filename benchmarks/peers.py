"""Quantize a model with the peers, on its last samples. Needs NNCF, in its own environment."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("NNCF_CI", "1")

from fixtures.peer import quantize_with_ort  # isort: skip

import nncf
import onnx

from benchmarks.scoring import load_feeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures` writes it")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--cnn", action="store_true")
    args = parser.parse_args()
    model = args.folder / "model.onnx"
    feeds = load_feeds(sorted((args.folder / "model.samples").iterdir())[-args.samples :])
    layers = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm", "Conv"]}
    quantize_with_ort(model, args.folder / "mm.onnx", feeds, **layers)
    kind = None if args.cnn else nncf.ModelType.TRANSFORMER
    twin = nncf.quantize(
        onnx.load(model), nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds)
    )
    onnx.save(twin, args.folder / "nncf.onnx")


if __name__ == "__main__":
    main()
