"""Build small float models in code, with seeded random weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from quant_bisect.metrics import Array

Tensor = Any
"""A graphsurgeon tensor, or an array that becomes a constant."""


class Builder:
    """Each method adds a layer and returns its output. Tensors are numbered in order."""

    def __init__(self, seed: int, opset: int = 17) -> None:
        self.rng = np.random.default_rng(seed)
        self._graph = gs.Graph(opset=opset, name="model")
        self._count = 0

    def input(self, name: str, shape: Sequence[int | str], dtype: type = np.float32) -> Tensor:
        self._graph.inputs.append(gs.Variable(name, dtype, shape))
        return self._graph.inputs[-1]

    def op(self, op: str, *inputs: Tensor, **attributes: object) -> Tensor:
        self._count += 1
        name = f"{op.lower()}_{self._count}"
        operands = [
            gs.Constant(f"{name}.{place}", np.asarray(x))
            if isinstance(x, np.ndarray | np.generic)
            else x
            for place, x in enumerate(inputs)
        ]
        output = gs.Variable(name)
        self._graph.nodes.append(gs.Node(op, f"node_{name}", attributes, operands, [output]))
        return output

    def random(self, *shape: int, scale: float = 1.0) -> Array:
        return (scale * self.rng.standard_normal(shape)).astype(np.float32)

    def linear(self, x: Tensor, fan_in: int, fan_out: int, gain: float = 1.0) -> Tensor:
        product = self.op("MatMul", x, self.random(fan_in, fan_out, scale=gain / fan_in**0.5))
        return self.op("Add", product, self.random(fan_out, scale=0.05))

    def norm(self, x: Tensor, width: int) -> Tensor:
        gain, shift = 1 + self.random(width, scale=0.1), self.random(width, scale=0.05)
        return self.op("LayerNormalization", x, gain, shift)

    def mlp(self, x: Tensor, width: int, gain: float = 0.5) -> Tensor:
        return self.linear(
            self.op("Relu", self.linear(x, width, 2 * width)), 2 * width, width, gain
        )

    def attention(
        self,
        x: Tensor,
        width: int,
        heads: int = 2,
        *,
        mask: Callable[[Tensor], Tensor] | None = None,
        memory: Tensor = None,
    ) -> Tensor:
        """`mask` is applied to the scores. Keys and values come from `memory`, if there is one."""

        def project(source: Tensor, order: list[int]) -> Tensor:
            split = np.array([0, 0, heads, width // heads])
            return self.op(
                "Transpose",
                self.op("Reshape", self.linear(source, width, width), split),
                perm=order,
            )

        memory = x if memory is None else memory
        scores = self.op("MatMul", project(x, [0, 2, 1, 3]), project(memory, [0, 2, 3, 1]))
        scores = self.op("Mul", scores, np.float32((width // heads) ** -0.5))
        scores = scores if mask is None else mask(scores)
        mixed = self.op(
            "MatMul", self.op("Softmax", scores, axis=-1), project(memory, [0, 2, 1, 3])
        )
        merged = self.op(
            "Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, width])
        )
        return self.linear(merged, width, width, 0.5)

    def finish(self, **outputs: Tensor) -> onnx.ModelProto:
        """The model, with these float outputs."""
        for name, tensor in outputs.items():
            tensor.name, tensor.dtype = name, np.float32
        self._graph.outputs = list(outputs.values())
        model: onnx.ModelProto = gs.export_onnx(self._graph.cleanup())
        model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
