"""What TensorRT refuses or silently changes, and the edits that cure it. Needs no TensorRT."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

import numpy as np
from onnx import TensorProto

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.model import Graph, Node, Quantizer, Role
from quant_bisect.graph.recipe import Edit, Recipe, SetEncoding, SwitchOff
from quant_bisect.metrics import Array

_ACTIVATION_TYPES = (TensorProto.INT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1)
_WEIGHT_TYPES = (*_ACTIVATION_TYPES, TensorProto.INT4)


class Rule(Enum):
    ZERO_POINT = "The zero point is not 0"
    INT32_BIAS = "The bias is int32, not float"
    UNSIGNED = "The type is uint8, which TensorRT refuses or reads as int8"
    WIDTH = "TensorRT has no kernel for this type"
    SCALE = "The scale is not a positive, finite number"
    DISAGREEMENT = "Q and DQ have different encodings"
    CONSTANT = "A quantized constant is a scalar, or is concatenated"
    INTEGER_OPERATOR = "The operator is QOperator or dynamic INT8, not Q/DQ"


def violations(graph: Graph) -> dict[Rule, list[Node]]:
    """Every offending node, under the first rule that it breaks."""
    found = defaultdict(list)
    for node in graph.nodes:
        if quantizer := graph.quantizer_of.get(node):
            rule = next(_broken(graph, quantizer), None)
        else:
            rule = Rule.INTEGER_OPERATOR if ops.is_integer(node.op) else None
        if rule:
            found[rule].append(node)
    return dict(found)


def conversion(graph: Graph) -> Recipe:
    """Symmetric int8 and float biases, for the quantizers that break a rule.

    A new grid covers its old range. It is half as fine where that was one-sided, so activations
    are worth fitting again.
    """
    return Recipe(
        tuple(_converted(graph, q) for q in graph.quantizers.values() if any(_broken(graph, q)))
    )


def _broken(graph: Graph, quantizer: Quantizer) -> Iterator[Rule]:
    encoding = quantizer.encoding
    if encoding.dtype == TensorProto.INT32:
        yield Rule.INT32_BIAS
    if encoding.dtype == TensorProto.UINT8:
        yield Rule.UNSIGNED
    if encoding.dtype not in (
        _ACTIVATION_TYPES if quantizer.role is Role.ACTIVATION else _WEIGHT_TYPES
    ):
        yield Rule.WIDTH
    if encoding.zero_point.any():
        yield Rule.ZERO_POINT
    if not encoding.valid:
        yield Rule.SCALE
    if not quantizer.consistent:
        yield Rule.DISAGREEMENT
    codes = graph.constant(quantizer.tensor) if quantizer.stored else None
    if codes is not None and (not codes.ndim or _is_concatenated(graph, quantizer)):
        yield Rule.CONSTANT


def _is_concatenated(graph: Graph, quantizer: Quantizer) -> bool:
    """As a class token is. The builder fails on that with no node's name."""
    return any(node.op == "Concat" for node in graph.readers.get(quantizer.outputs[0], ()))


def _converted(graph: Graph, quantizer: Quantizer) -> Edit:
    old = quantizer.encoding
    if quantizer.role is Role.BIAS:
        return SwitchOff(quantizer.name)
    int8 = replace(old, dtype=TensorProto.INT8)
    if quantizer.role is Role.ACTIVATION:
        low, high = ((code - old.zero_point) * old.scale.astype(float) for code in old.limits)
        low, high = (np.nan_to_num(end, posinf=0, neginf=0) for end in (low, high))
        return SetEncoding(quantizer.name, int8.covering(low, high, symmetric=True))
    values = graph.unrounded(quantizer)
    if values.ndim < 2 or old.block_size or _is_concatenated(graph, quantizer):
        return SwitchOff(quantizer.name)
    return SetEncoding(quantizer.name, _for_weight(int8, np.abs(values)))


def _for_weight(like: Encoding, sizes: Array) -> Encoding:
    across = [a for a in range(sizes.ndim) if like.per_tensor or a != like.axis % sizes.ndim]
    return like.covering(0.0, sizes.max(axis=tuple(across)), symmetric=True)
