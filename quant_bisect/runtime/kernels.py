"""What onnxruntime really runs, and on what."""

import importlib
import platform
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Node
from quant_bisect.graph.reading import read
from quant_bisect.graph.storage import Storage
from quant_bisect.runtime.sessions import Runtime, runtime_version

_INSTRUCTIONS = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMD", "ASIMDDP", "SVE")


def integer_nodes(runtime: Runtime, flow: Flow) -> list[Node]:
    """The layers and products that integer kernels compute once the file is optimised at default
    settings. The number of Q/DQ nodes does not tell.

    The optimiser renames nodes, so a layer is known by its weight's name, or else by its size.
    """
    with tempfile.TemporaryDirectory() as folder:
        runtime.save_optimised(flow.graph.path, path := Path(folder, "optimised.onnx"))
        kernels = [
            (name, size)
            for node, name, size in _products(Flow(read(path, lifted=False)))
            if ops.is_integer(node.op) and node.op != "MatMulNBits"
        ]
    names, sizes, found = {name for name, _ in kernels}, Counter(n for _, n in kernels), []
    for node, _, size in sorted(_products(flow), key=lambda product: product[1] not in names):
        if sizes[size] > 0:
            sizes[size] -= 1
            found.append(node)
    return found


def integer_share(runtime: Runtime, flow: Flow) -> float:
    """Of the layers' weights, by count."""
    sizes = {node: size for node, _, size in _products(flow)}
    return sum(sizes[node] for node in integer_nodes(runtime, flow)) / max(sum(sizes.values()), 1)


def _products(flow: Flow) -> Iterator[tuple[Node, str, int]]:
    """Each with the name and the size of its weight, if it has one."""
    for node in flow.operands:
        name = flow.graph.source(flow.weights.get(node, ""))
        if (weight := flow.graph.constant(name)) is not None and node.op != "Gather":
            yield node, name, weight.size
        elif node.op in ops.PRODUCTS:
            yield node, "", 0


def saturates(runtime: Runtime) -> bool:
    """Whether this CPU adds two products of 8-bit numbers in 16 bits, as x86 does without VNNI."""
    size = 64
    weight = numpy_helper.from_array(np.full((size, size), 127, np.int8), "weight")
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, [size, size])
    y = helper.make_tensor_value_info("y", TensorProto.INT32, None)
    product = helper.make_node("MatMulInteger", ["x", "weight"], ["y"])
    body = helper.make_graph([product], "product", [x], [y], [weight])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    session = runtime.open(model, Storage(Path("product"), Path(), ()))
    return bool((session({"x": np.full((size, size), 255, np.uint8)})[0] != size * 255 * 127).any())


def cpu_flags() -> list[str]:
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return [name for name, present in features.items() if present]


def environment(runtime: Runtime) -> dict[str, str]:
    """What can change a quantized model's numbers without the model changing."""
    flags = [flag for flag in cpu_flags() if flag in _INSTRUCTIONS]
    found = {"onnxruntime": runtime_version(), "cpu": " ".join([platform.machine(), *flags])}
    return found if runtime.provider.is_cpu else found | {"provider": runtime.provider.name}
