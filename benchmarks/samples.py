"""Each command on 100 samples and on 1,000: time should grow no faster, and memory not at all.

A sample is a 3 x 480 x 480 image of 2.8 MB, so holding 1,000 would take 2.8 GB. So does the file.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from numpy.lib import format as npy

from benchmarks.timing import qbisect
from fixtures import small

SHAPE = (3, 480, 480)
COUNTS = (100, 1000)
COMMANDS = {
    "trace": [],
    "gate": [],
    "diagnose": [],
    "split": [],
    "quantize": [],
    "recalibrate": ["--evaluations", 10],
    "fix": [],
}


def model():
    """It pools first, so that the cost is that of handling the samples."""
    net = small.ConvBuilder(0)
    image = net.input("image", [1, *SHAPE])
    x = net.unit(net.op("AveragePool", image, kernel_shape=[30, 30], strides=[30, 30]), 3, 8)
    for _ in range(3):
        x = net.op("Relu", net.op("Add", x, net.conv(net.unit(x, 8, 8), 8, 8)))
    return net.finish(logits=net.classifier(x, 8))


def write_stack(path, count, seed):
    """A row at a time, since a child's peak memory is never less than its parent's."""
    rng = np.random.default_rng(seed)
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, *SHAPE)}
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        for _ in range(count):
            patches = rng.standard_normal((3, 16, 16), np.float32)
            file.write(patches.repeat(30, axis=1).repeat(30, axis=2).tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(model(), folder / "model.onnx")
        for count in (8, *COUNTS):
            write_stack(folder / f"{count}.npy", count, seed=count)
        twin = ["--data", "8.npy", "--calibrator", "max", "-o", "model.int8.onnx"]
        qbisect("quantize", "model.onnx", *twin, cwd=folder)
        print("| Command | CPU s | Wall s | Peak MB |\n|---|---|---|---|")
        for name in args.commands:
            words = [name, "model.onnx", *COMMANDS[name], "--data"]
            few, many = (qbisect(*words, f"{n}.npy", cwd=folder, codes=(0, 1)) for n in COUNTS)
            print(
                f"| `{name}` | {few.cpu_seconds:.1f} to {many.cpu_seconds:.1f} "
                f"| {few.seconds:.1f} to {many.seconds:.1f} "
                f"| {few.megabytes:.0f} to {many.megabytes:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
