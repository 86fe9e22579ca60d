"""Expected values, computed without the product."""

import numpy as np
import onnx
import onnxruntime as ort


def run(path, feed, extra=(), literal=False):
    """Every output by name, with the `extra` tensors exposed."""
    model = onnx.load(path)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in extra if n not in known)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if literal:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def cosines(a, b, axis=-1):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(axis) / (np.linalg.norm(a, axis=axis) * np.linalg.norm(b, axis=axis))


def output_cosine(model, twin, feeds):
    outputs = ([next(iter(run(path, feed).values())) for path in (model, twin)] for feed in feeds)
    return float(np.mean([cosines(a, b).mean() for a, b in outputs]))


def initializers(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def scales(path):
    """The scale of each QuantizeLinear, by the tensor that it reads."""
    values, nodes = initializers(path), onnx.load(path).graph.node
    return {n.input[0]: float(values[n.input[1]]) for n in nodes if n.op_type == "QuantizeLinear"}
