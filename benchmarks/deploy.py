"""`fix` for TensorRT, through to an engine, and for an NPU. Run `benchmarks.fix` first."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx

from benchmarks import scoring
from benchmarks.models import MODELS, labels, shuffled
from benchmarks.timing import qbisect


def fixed(folder, target):
    words = ["model.onnx", "--data", "fit", "--eval-data", "report", "--target", target]
    spent = qbisect(
        "fix", *words, "-o", f"{target}.onnx", "--json", f"{target}.json", cwd=folder, codes=(0, 1)
    )
    return folder / f"{target}.onnx", spent


def scored(name, folder, count):
    files = shuffled(folder)[MODELS[name].fit :][: min(count, MODELS[name].score)]
    return (
        files,
        scoring.load_feeds(files),
        list(np.load(folder / "expected.npz").values())[: len(files)],
    )


def tensorrt(name, args):
    folder = args.work / name
    path, spent = fixed(folder, "tensorrt")
    qbisect("build", path.name, "--data", "fit", "--json", "build.json", cwd=folder)
    built = json.loads((folder / "build.json").read_text())
    _, feeds, expected = scored(name, folder, args.samples)
    own, other = (
        1 - scoring.cosine(expected, scoring.outputs(file, feeds, literal=file is path))
        for file in (path, folder / "fix.onnx")
    )
    print(
        f"{name:14} {built['int8_share']:6.1%} INT8, {built['fused_attentions']} fused attentions; "
        f"1 - cos {own:.5f}, for ort {other:.5f} ({own / other:.1f}x); {spent}",
        flush=True,
    )


def npu(name, args):
    folder, model = args.work / name, MODELS[name]
    path, spent = fixed(folder, "npu")
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    widths = [types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    islands = [
        node
        for node in graph.node
        if not node.op_type.endswith("uantizeLinear")
        and not all(name in types for name in node.input)
        and not (dequantized.intersection(node.input) and node.output[0] in quantized)
    ]
    files, feeds, expected = scored(name, folder, args.samples)
    found, known = scoring.outputs(path, feeds, literal=True), labels(name, args.data)
    marks = scoring.marker(model.task, model.hub)(found, [known[file.stem] for file in files])
    exact = np.array(json.loads((folder / "fix.json").read_text())["float marks"])[: len(marks)]
    low, high = scoring.interval(exact, marks)
    print(
        f"{name}: {widths.count(onnx.TensorProto.UINT16)} of {len(widths)} quantizers at 16 bits; "
        f"float operators: {[(node.op_type, *node.input) for node in islands[:5]]}; "
        f"cosine {scoring.cosine(expected, found):.4f}; task error {scoring.rate(exact):.2f}% in "
        f"FP32 and {scoring.rate(marks):.2f}%, a rise of {low:+.2f} to {high:+.2f}; {spent}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/, images/ and text/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--tensorrt", nargs="*", choices=MODELS, default=list(MODELS)[:6])
    parser.add_argument("--npu", nargs="*", choices=MODELS, default=["whisper-small"])
    parser.add_argument("--samples", type=int, default=1000, help="to score, at most")
    args = parser.parse_args()
    for name in args.tensorrt:
        tensorrt(name, args)
    for name in args.npu:
        npu(name, args)


if __name__ == "__main__":
    main()
