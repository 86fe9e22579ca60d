"""A generated model of over 3 GB through each command, and a graph of 50,000 nodes."""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import cost, qbisect
from fixtures.large import NODES_IN_BLOCK, TOKENS, residual_stack

BLOCKS, WIDTH, SAMPLES = 96, 2048, 8
LOADS = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


def pair(folder, blocks, width):
    folder.mkdir(parents=True, exist_ok=True)
    samples = np.random.default_rng(0).standard_normal((SAMPLES, TOKENS, width), np.float32)
    np.savez(folder / "model.data.npz", x=samples)
    paths = {False: folder / "model.onnx", True: folder / "model.int8.onnx"}
    return [
        path if path.exists() else residual_stack(path, blocks, width, twin=twin)
        for twin, path in paths.items()
    ]


def heavy(work):
    """From another folder than the model's."""
    models = pair(work / "heavy", BLOCKS, WIDTH)
    sizes = [Path(f"{model}.data").stat().st_size / 2**20 for model in models]
    print(f"The files hold {sizes[0]:.0f} MB and {sizes[1]:.0f} MB.")
    for command, saved, key in [
        ("trace", [], "cliff"),
        ("diagnose", ["-o", "cured.onnx"], "after"),
        ("fix", ["-o", "fixed.onnx"], "after"),
    ]:
        spent = qbisect(command, *models, *saved, "--json", "result.json", cwd=work)
        found = json.loads((work / "result.json").read_text())[key]
        print(f"{command:10}{spent}  {spent.megabytes / sum(sizes):.2f} of the files  {found}")
        if saved:
            cost(sys.executable, "-c", LOADS, work / saved[1])


def long(work):
    from quant_bisect.graph.groups import find_groups
    from quant_bisect.graph.pair import pair_up
    from quant_bisect.graph.reading import read
    from quant_bisect.graph.segments import cut

    for nodes in (5_000, 50_000):
        models = pair(work / f"long{nodes}", nodes // NODES_IN_BLOCK, 8)
        start = time.perf_counter()
        found = pair_up(*map(read, models))
        find_groups(found.twin)
        cut(found.twin, [probe.twin for probe in found.probes], [()] * len(found.probes))
        print(
            f"{nodes} nodes, and {len(found.twin.nodes)} in the twin: read, matched and cut at "
            f"{len(found.probes)} probes in {time.perf_counter() - start:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=["heavy", "long"])
    args = parser.parse_args()
    for measure in (heavy, long):
        if args.only in (None, measure.__name__):
            measure(args.work.resolve())


if __name__ == "__main__":
    main()
