"""What onnxruntime really runs, and on what."""

import importlib
import math
import platform
import tempfile
from pathlib import Path

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.reading import read
from quant_bisect.runtime.sessions import Runtime, runtime_version

_INSTRUCTIONS = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMD", "ASIMDDP", "SVE")


def integer_share(runtime: Runtime, path: Path) -> float:
    """The share of the layers' weights, by count, that integer kernels multiply once the file is
    optimised at default settings. The number of Q/DQ nodes does not tell."""
    with tempfile.TemporaryDirectory() as folder:
        runtime.save_optimised(path, optimised := Path(folder, "optimised.onnx"))
        flow, sizes = Flow(read(optimised)), {True: 0, False: 0}
    for layer, name in flow.weights.items():
        stored = flow.graph.initializers.get(flow.graph.source(name))
        if stored and layer.op != "Gather":
            sizes[ops.is_integer(layer.op) and layer.op != "MatMulNBits"] += math.prod(stored.dims)
    return sizes[True] / max(sum(sizes.values()), 1)


def cpu_flags() -> list[str]:
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, present in features.items() if present]


def environment() -> dict[str, str]:
    """What can change a quantized model's numbers without the model changing."""
    flags = [flag for flag in cpu_flags() if flag in _INSTRUCTIONS]
    return {"onnxruntime": runtime_version(), "cpu": " ".join([platform.machine(), *flags])}
