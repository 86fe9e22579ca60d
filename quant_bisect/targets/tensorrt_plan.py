"""The compiled layers, as TensorRT-RTX lists them in its verbose build log."""

import re
from collections import defaultdict
from dataclasses import dataclass

from quant_bisect.graph.model import Node

_MULTIPLYING = ("gemm", "correlation", "deconv")
_PRECISIONS = {"Int8": "int8", "FP8": "fp8", "Half": "fp16", "BFloat16": "bf16", "Float": "fp32"}


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    dtype: str
    """Of its first operand."""
    layers: tuple[str, ...]


class Plan:
    def __init__(self, listing: str) -> None:
        self.kernels = [_kernel(line) for line in listing.split("\n") if ", LayerType: " in line]
        self._by_layer: dict[tuple[str, ...], list[Kernel]] = defaultdict(list)
        """By a name and, since an If may use it twice, the branches that it lies in."""
        for kernel in self.kernels:
            for layer in kernel.layers:
                sides = re.findall(r" \((then|else)_branch\) \| ", layer)
                self._by_layer[layer.partition(" | ")[0], *sorted(sides)].append(kernel)

    @staticmethod
    def is_listing(message: str) -> bool:
        return message.startswith("Layers:")

    def precision(self, node: Node) -> str | None:
        """The type in which a layer multiplies, or None if no kernel names it.

        A generated kernel may read int8, but dequantizes it first.
        """
        sides = ["then" if b.when else "else" for b in node.branch.path] if node.branch else []
        kernels = self._by_layer[node.proto.name or f"node_of_{node.output}", *sorted(sides)]
        for kernel in kernels:
            if kernel.kind.startswith(_MULTIPLYING):
                return _PRECISIONS.get(kernel.dtype, kernel.dtype.lower())
        return "float" if kernels else None

    @property
    def fused_attentions(self) -> int:
        return sum(kernel.kind == "kgen" and "_mha" in kernel.name for kernel in self.kernels)


def _kernel(line: str) -> Kernel:
    name, _, rest = line.removeprefix("Name: ").partition(", LayerType: ")
    dtype = rest.partition("Datatype: ")[2].partition(",")[0]
    layers = re.findall(r"\[ONNX Layer: (.*?)\](?=\x1f|$)", rest.partition(", Metadata: ")[2])
    return Kernel(name, rest.partition(",")[0], dtype, tuple(layers))
