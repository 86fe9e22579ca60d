"""`qbisect split`, and then its head and tail in plain onnxruntime: do the figures agree?"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.timing import qbisect
from quant_bisect.data.sources import open_samples
from quant_bisect.graph.reading import read


def chained(paths, feeds):
    """The first output of the last file, each file being fed by the one before."""
    for session in map(ort.InferenceSession, paths):
        names = [output.name for output in session.get_outputs()]
        feeds = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    return np.concatenate([feed[names[0]] for feed in feeds]).astype(np.float64)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to split.")
    parser.add_argument("folder", type=Path, help="as `python -m fixtures` writes it")
    parser.add_argument("--twin", default="model.int8.onnx")
    parser.add_argument("--samples", type=int, default=10)
    args, options = parser.parse_known_args()
    model, twin = (args.folder.resolve() / name for name in ("model.onnx", args.twin))
    feeds = list(
        open_samples(model.with_suffix(".samples"), read(model).inputs).first(args.samples)
    )
    with tempfile.TemporaryDirectory() as scratch:
        words = ["split", model, twin, "--samples", args.samples, "-o", ".", "--json", "split.json"]
        cost = qbisect(*words, *options, cwd=scratch, codes=(0, 1))
        result = json.loads(Path(scratch, "split.json").read_text())
        b = chained([Path(scratch, name) for name in ("head.onnx", "tail.onnx")], feeds)
    a = chained([model], feeds)
    row = next(row for row in result["cuts"] if row["label"] == result["cut"])
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    print(f"{cost.stdout}\nsplit took {cost}")
    print(f"cosine: {row['cosine']:.6f} reported, {cosines.mean():.6f} in plain onnxruntime")
    if row["top1"] is not None:
        print(f"top-1: {row['top1']:.4f} reported, {np.mean(a.argmax(-1) == b.argmax(-1)):.4f}")


if __name__ == "__main__":
    main()
