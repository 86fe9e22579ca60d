"""What onnxruntime really runs, and on what."""

import importlib
import platform
import tempfile
from pathlib import Path

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.reading import read
from quant_bisect.runtime.sessions import Runtime, runtime_version

_INSTRUCTIONS = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMD", "ASIMDDP", "SVE")


def integer_share(runtime: Runtime, flow: Flow) -> float:
    """The share of the layers' weights, by count, that integer kernels multiply once the file is
    optimised at default settings. The number of Q/DQ nodes does not tell."""
    with tempfile.TemporaryDirectory() as folder:
        runtime.save_optimised(flow.graph.path, path := Path(folder, "optimised.onnx"))
        sizes = _weight_sizes(Flow(read(path)))
    integer = sum(size for op, size in sizes if ops.is_integer(op) and op != "MatMulNBits")
    return min(integer / max(sum(size for _, size in _weight_sizes(flow)), 1), 1.0)


def _weight_sizes(flow: Flow) -> list[tuple[str, int]]:
    graph = flow.graph
    weights = (
        (layer.op, graph.constant(graph.source(name))) for layer, name in flow.weights.items()
    )
    return [(op, weight.size) for op, weight in weights if weight is not None and op != "Gather"]


def cpu_flags() -> list[str]:
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, present in features.items() if present]


def environment() -> dict[str, str]:
    """What can change a quantized model's numbers without the model changing."""
    flags = [flag for flag in cpu_flags() if flag in _INSTRUCTIONS]
    return {"onnxruntime": runtime_version(), "cpu": " ".join([platform.machine(), *flags])}
