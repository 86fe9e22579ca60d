"""Compensated rounding against AdaRound (arXiv 2004.10568), on a model's layers. Needs torch."""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.scoring import load_feeds, ort
from quant_bisect.calib.rounding import compensated, nearest

ROWS = 2560


def adaround(steps, rows, largest, iterations):
    """The paper's rectified sigmoid, annealed regulariser and Adam, on batches of rows."""
    steps, rows = torch.from_numpy(steps), torch.from_numpy(rows)
    floor = steps.floor()
    logits = torch.logit((steps - floor + 0.1) / 1.2).requires_grad_()
    optimiser, plain = (
        torch.optim.Adam([logits], 0.02),
        (rows @ (steps.round() - steps)).square().mean(),
    )
    for step in range(iterations):
        share = (1.2 * logits.sigmoid() - 0.1).clamp(0, 1)
        batch = rows[torch.randint(len(rows), (256,))]
        loss = (batch @ ((floor + share).clamp(-largest, largest) - steps)).square().mean() / plain
        if (late := (step / iterations - 0.2) / 0.8) > 0:
            loss = loss + 2 * (1 - (2 * share - 1).abs() ** (20 - 18 * late)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return (floor + (logits > 0)).clamp(-largest, largest).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures` writes it")
    parser.add_argument("--every", type=int, default=4, help="take every so many layers")
    parser.add_argument("--iterations", type=int, default=1000)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = onnx.load(args.folder / "model.onnx")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in stored]
    layers = layers[:: args.every]
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in {x.input[0] for x in layers})
    session, rng = ort.InferenceSession(model.SerializeToString()), np.random.default_rng(0)
    feeds = load_feeds(sorted((args.folder / "model.samples").iterdir())[::16][:16])
    runs = [session.run([layer.input[0] for layer in layers], feed) for feed in feeds]

    print("4-bit weights: the error on other samples against the nearest codes', and the seconds")
    for layer, values in zip(layers, zip(*runs, strict=True), strict=True):
        fit, other = (
            rng.permutation(np.concatenate([x.reshape(-1, x.shape[-1]) for x in half]))[:ROWS]
            for half in (values[::2], values[1::2])
        )
        fit, other = fit - fit.mean(0), other - fit.mean(0)  # Bias correction takes the mean.
        weight = onnx.numpy_helper.to_array(stored[layer.input[1]])
        steps = weight / np.abs(weight).max(0) * 7
        start, ours = time.perf_counter(), compensated(steps[None], fit[None], 7)[0][0]
        middle, theirs = time.perf_counter(), adaround(steps, fit, 7, args.iterations)
        end = time.perf_counter()
        plain, a, b = (
            np.square(other @ (x - steps)).sum() for x in (nearest(steps, 7), ours, theirs)
        )
        print(
            f"{weight.shape!s:14} ours {a / plain:.2f} in {middle - start:.2f}"
            f"   AdaRound {b / plain:.2f} in {end - middle:.1f}"
        )


if __name__ == "__main__":
    main()
