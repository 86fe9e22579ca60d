"""YuNet through `diagnose` and `fix --target npu`, scored by its final boxes against FP32's."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import scoring
from benchmarks.timing import qbisect
from fixtures.peer import quantize_with_ort

SIDE, STRIDES, FIT = 320, (8, 16, 32), 64
SURE, SEEN, SAME_BOX, SUPPRESSED = 0.7, 0.6, 0.7, 0.3


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def faces(session, feed):
    """Scores and corners, after non-maximum suppression."""
    named = dict(
        zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True)
    )
    found, kept = [], []
    for stride in STRIDES:
        scores = np.sqrt((named[f"cls_{stride}"] * named[f"obj_{stride}"]).clip(0, 1)).ravel()
        for place in np.flatnonzero(scores > SEEN):
            box = named[f"bbox_{stride}"][0, place]
            centre = (box[:2] + divmod(place, SIDE // stride)[::-1]) * stride
            half = np.exp(box[2:]) * stride / 2
            found.append((scores[place], np.concatenate([centre - half, centre + half])))
    for score, box in sorted(found, key=lambda face: -face[0]):
        if all(overlap(box, other) < SUPPRESSED for _, other in kept):
            kept.append((score, box))
    return kept


def overlaps(these, those):
    """For each face that one model is sure of, its best overlap with one that the other sees."""
    return [
        max((overlap(box, other) for _, other in theirs), default=0)
        for ours, theirs in zip(these, those, strict=True)
        for score, box in ours
        if score > SURE
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds images/ and models/yunet_n_320_fp32.onnx")
    parser.add_argument("work", type=Path)
    parser.add_argument("--with-faces", type=int, default=32, help="of the 64 images that fit")
    args = parser.parse_args()
    (folder := args.work / "yunet").mkdir(parents=True, exist_ok=True)
    model = shutil.copyfile(args.data / "models/yunet_n_320_fp32.onnx", folder / "model.onnx")
    images = [
        Image.open(f).convert("RGB").resize((SIDE, SIDE))
        for f in sorted(args.data.glob("images/*.jpg"))
    ]
    pixels = np.stack(images)[np.random.default_rng(0).permutation(len(images)), ..., ::-1]
    feeds = [{"input": x.transpose(2, 0, 1)[None].astype(np.float32, "C")} for x in pixels]
    session = scoring.ort.InferenceSession(str(model))
    showing = [place for place, feed in enumerate(feeds) if faces(session, feed)][: args.with_faces]
    feeds = [feeds[place] for place in sorted(range(len(feeds)), key=lambda p: p not in showing)]
    np.savez(folder / "model.data.npz", input=np.concatenate([f["input"] for f in feeds[:FIT]]))
    quantize_with_ort(model, folder / "model.int8.onnx", feeds[:FIT])
    print(qbisect("diagnose", "model.onnx", cwd=folder).stdout)
    print(qbisect("fix", "model.onnx", "--target", "npu", cwd=folder, codes=(0, 1)).stdout)

    paths = [model, folder / "model.int8.onnx", folder / "model.fixed.onnx"]
    sessions = (scoring.ort.InferenceSession(str(path)) for path in paths)
    exact, *others = ([faces(session, feed) for feed in feeds[FIT:]] for session in sessions)
    for path, found in zip(paths[1:], others, strict=True):
        kept, real = np.array(overlaps(exact, found)), np.array(overlaps(found, exact))
        print(
            f"{path.name}: {(kept > SAME_BOX).sum()} of FP32's {len(kept)} faces found, mean IoU "
            f"{kept.mean():.3f}; {(real > SAME_BOX).sum()} of its own {len(real)} are FP32's"
        )


if __name__ == "__main__":
    main()
