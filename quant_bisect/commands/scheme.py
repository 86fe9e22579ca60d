"""The kind of model that `quantize` is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from onnx import TensorProto

from quant_bisect.errors import one_of
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.ops import OTHER_WIDTHS_OPSET, PER_CHANNEL_OPSET
from quant_bisect.targets import npu, placement
from quant_bisect.targets.placement import WEIGHTED, Form, Placement

_UNSIGNED = {4: TensorProto.UINT4, 8: TensorProto.UINT8, 16: TensorProto.UINT16}
_SIGNED = {4: TensorProto.INT4, 8: TensorProto.INT8, 16: TensorProto.INT16}


class Tensors(StrEnum):
    WEIGHTED = "weighted"
    ALL = "all"


@dataclass(frozen=True)
class Scheme:
    weight_bits: int
    activation_bits: int
    symmetric: bool
    """Of activations. Weights always are."""
    per_channel: bool
    tensors: Tensors

    def __post_init__(self) -> None:
        one_of((4, 8), self.weight_bits, "The weights' bits")
        one_of(_SIGNED, self.activation_bits, "The activations' bits")

    def __str__(self) -> str:
        return f"W{self.weight_bits}A{self.activation_bits}"

    @property
    def opset(self) -> int:
        return PER_CHANNEL_OPSET if str(self) == "W8A8" else OTHER_WIDTHS_OPSET

    def placement(self, flow: Flow, layers: Sequence[Layer]) -> Placement:
        """Asymmetric W8A8 is in the form that onnxruntime runs fastest. The rest keep float biases,
        which TensorRT needs and a coarse grid would spoil."""
        fast = str(self) == "W8A8" and not self.symmetric
        form = Form(
            (_SIGNED if self.symmetric else _UNSIGNED)[self.activation_bits],
            _SIGNED[self.weight_bits],
            self.symmetric,
            2 ** (self.weight_bits - 1) - 1,
            WEIGHTED if self.per_channel else frozenset(),
            WEIGHTED if fast else frozenset(),
        )
        if self.tensors is Tensors.ALL:
            form = replace(form, integer_bias=form.integer_bias - {"MatMul"})
            return npu.on_every_tensor(flow, layers, form)
        if fast:
            return placement.for_onnxruntime(flow, layers, form)
        return placement.on_layers(layers, form)
