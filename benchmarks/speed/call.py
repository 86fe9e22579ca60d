"""Time one call of the API, and say how many float and quantized passes it needed. Prints JSON."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import quant_bisect
from quant_bisect.analysis.gate.scoring import TRACED
from quant_bisect.graph import ops, storage
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.reading import read
from quant_bisect.graph.work import product_work, share

SEARCHES = ("diagnose", "recalibrate", "fix")


def count_runs(model, data):
    """From now on, each run of a session adds its float and its quantized part of a whole pass.

    A part is a share of the model's multiply-accumulates. A product is quantized if both operands
    come from a DQ. Runs of a lone operator on some rows count for nothing.
    """
    feed = np.load(min(Path(data).iterdir()))
    work = product_work(Flow(read(Path(model))), {name: feed[name].shape for name in feed})
    shares, runs = {node.name: share(work, [node]) for node in work}, []

    class Counting(ort.InferenceSession):
        def __init__(self, source, *others, **options):
            super().__init__(source, *others, **options)
            self.parts = parts_of(source, shares)

        def run(self, *others, **options):
            runs.append(self.parts)
            return super().run(*others, **options)

    ort.InferenceSession = Counting
    return runs


def parts_of(source, shares):
    stored = not isinstance(source, bytes)
    model = storage.load(Path(source))[0] if stored else onnx.load_from_string(source)
    rounded = {node.output[0] for node in model.graph.node if node.op_type == ops.DEQUANTIZE}
    parts = [0.0, 0.0]
    for node in (node for node in model.graph.node if node.name in shares):
        parts[rounded.issuperset(node.input[:2])] += shares[node.name]
    return parts


def needed(command, result):
    """For the jobs that do not search, however many they ran."""
    if command in ("trace", "gate"):
        traced = min(result.samples, TRACED) * (command == "gate" and not result.passed)
        return [result.samples + traced] * 2
    if command == "quantize":
        return result.fitted + result.held_out, result.held_out
    if command == "split":
        tails, head = sum(1 - cut.npu_share for cut in result.cuts), result.chosen.npu_share
        return result.samples * (1 + tails + 1 - head), result.samples * (1 + head)
    return 0, 0


def named_in_both(trace):
    """For Polygraphy, which matches by name. A sum that absorbed a Relu has the Relu's."""
    flow, theirs = Flow(read(trace.subject.model)), read(trace.subject.quantized).producer
    options = ([p.tensor, *(r.output for r in flow.readers[p.tensor])] for p in trace.probes)
    return [name for names in options for name in [n for n in names if n in theirs][:1]]


def main(job):
    command, models, options = json.loads(job)
    function = getattr(quant_bisect, command)
    runs = count_runs(models[0], options["data"]) if command in SEARCHES else None
    start = time.perf_counter()
    result = function(*models, **options)
    seconds = time.perf_counter() - start
    passes = np.sum(runs, axis=0).tolist() if runs else needed(command, result)
    tensors = named_in_both(result) if command == "trace" else []
    print(json.dumps({"api": seconds, "passes": passes, "tensors": tensors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
