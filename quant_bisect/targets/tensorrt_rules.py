"""What TensorRT refuses, changes or leaves float, and the edits that cure it. Needs no TensorRT."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, StrEnum

import numpy as np
import onnx
from onnx import TensorProto

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph, Node, Quantizer, Role
from quant_bisect.graph.recipe import Edit, Recipe, SetEncoding, SwitchOff
from quant_bisect.metrics import Array
from quant_bisect.targets.tensorrt_operands import MULTIPLIERS, operands

_ACTIVATION_TYPES = (TensorProto.INT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT4E2M1)
_WEIGHT_TYPES = (*_ACTIVATION_TYPES, TensorProto.INT4)
_MISSING_OPERATORS = """
    AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad
    Col2Im Compress ConcatFromSequence CumProd DFT DeformConv DequantizePacked Det Expm1 GeGLU
    GroupedMatMul ImageDecoder Log1p LogCumSumExp MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement Pack RegexFullMatch
    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit
    SwiGLU TfIdfVectorizer Unique Unpack
"""
_EXTRA_OPERATORS = ("MultiHeadAttention", "SimplifiedLayerNormalization")
"""These two lists are how TensorRT-RTX 1.7 differs from the standard. It ignores domains."""


class Effect(StrEnum):
    REFUSED = "refused"
    CHANGED = "changed"
    NOT_INT8 = "not INT8"


class Rule(Enum):
    INT32_BIAS = "The bias is int32, not float"
    WIDTH = "TensorRT has no kernel for this type"
    ZERO_POINT = "The zero point is not 0"
    SCALE = "The scale is zero, negative or NaN"
    MIXED = "A layer's operands differ in type, or int8 data meets blocked weights"
    CONSTANT = "A quantized constant is a scalar, or is concatenated"
    INTEGER_OPERATOR = "The operator is QOperator or dynamic INT8, not Q/DQ"
    OPERATOR = "TensorRT does not have this operator"
    UNSIGNED = "The type is uint8, which TensorRT reads as int8"
    INFINITE_SCALE = "The scale is infinite"
    DISAGREEMENT = "Q and DQ have different encodings"
    NO_KERNEL = "TensorRT-RTX runs this operator in float, whatever its operands"
    FLOAT_OPERANDS = "Neither operand is quantized"
    ONE_OPERAND = "Only one operand comes from a DQ"
    AXIS = "The scales vary along an axis that the layer sums over"


_VERDICTS = {
    Rule.INT32_BIAS: (Effect.REFUSED, "Leave biases float."),
    Rule.WIDTH: (Effect.REFUSED, "Use int8."),
    Rule.ZERO_POINT: (Effect.REFUSED, "Quantize symmetrically."),
    Rule.SCALE: (Effect.REFUSED, "Calibrate this tensor again, or leave it float."),
    Rule.MIXED: (Effect.REFUSED, "Use int8 for both, or leave the data float."),
    Rule.CONSTANT: (Effect.REFUSED, "Leave the constant float."),
    Rule.INTEGER_OPERATOR: (Effect.REFUSED, "Quantize the float model again, in the QDQ format."),
    Rule.OPERATOR: (Effect.REFUSED, "Export the model without it, and without runtime fusions."),
    Rule.UNSIGNED: (Effect.CHANGED, "Use int8, with a zero point of that type."),
    Rule.INFINITE_SCALE: (Effect.CHANGED, "Leave this tensor float."),
    Rule.DISAGREEMENT: (Effect.CHANGED, "Give both the same scale."),
    Rule.NO_KERNEL: (Effect.NOT_INT8, "Remove its Q/DQ, which cost accuracy and gain nothing."),
    Rule.FLOAT_OPERANDS: (Effect.NOT_INT8, "Quantize both, unless it is float on purpose."),
    Rule.ONE_OPERAND: (Effect.NOT_INT8, "Put Q/DQ directly before the layer, on both operands."),
    Rule.AXIS: (Effect.NOT_INT8, "Scale data per tensor, and weights per output channel."),
}


@dataclass(frozen=True)
class Finding:
    rule: str
    effect: Effect
    cause: str
    remedy: str
    nodes: tuple[str, ...]


def findings(graph: Graph) -> tuple[Finding, ...]:
    """Everything, in the order of the rules: what is refused, changed, and left out of INT8."""
    found = defaultdict(list, violations(graph))
    found[Rule.OPERATOR] = _unknown_operators(graph)
    flow = Flow(graph)
    for layer in flow.operands:
        if rule := _left_float(flow, layer):
            found[rule].append(layer)
    return tuple(
        Finding(rule.name.lower(), effect, rule.value, remedy, tuple(n.name for n in found[rule]))
        for rule, (effect, remedy) in _VERDICTS.items()
        if found[rule]
    )


def violations(graph: Graph) -> dict[Rule, list[Node]]:
    """Every node whose quantization is refused or changed, under the first rule that it breaks."""
    found, broken = defaultdict(list), _broken(graph)
    for node in graph.nodes:
        if quantizer := graph.quantizer_of.get(node):
            rule = broken.get(quantizer)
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
    broken = _broken(graph)
    return Recipe(tuple(_converted(graph, q) for q in graph.quantizers.values() if q in broken))


def _broken(graph: Graph) -> dict[Quantizer, Rule]:
    """A quantizer that breaks a rule of its own counts as int8, which it will be converted to."""
    own = {q: rule for q in graph.quantizers.values() if (rule := next(_faults(graph, q), None))}
    mixed = {}
    for layer in (node for node in graph.operators if node.op in MULTIPLIERS):
        both = [side.quantizer for side in operands(graph, layer) if side]
        odd = [q for q in both if q not in own and not _is_plain_int8(q.encoding)]
        kinds = {q.encoding.dtype for q in odd}
        if len(both) == 2 and (len(odd) == 1 or len(kinds) > 1):
            mixed.update(dict.fromkeys(odd, Rule.MIXED))
    return own | mixed


def _is_plain_int8(encoding: Encoding) -> bool:
    return encoding.dtype == TensorProto.INT8 and not encoding.block_size


def _faults(graph: Graph, quantizer: Quantizer) -> Iterator[Rule]:
    encoding = quantizer.encoding
    unsigned = encoding.dtype == TensorProto.UINT8 and not quantizer.stored
    types = _ACTIVATION_TYPES if quantizer.role is Role.ACTIVATION else _WEIGHT_TYPES
    if encoding.dtype == TensorProto.INT32:
        yield Rule.INT32_BIAS
    if encoding.dtype not in types and not unsigned:
        yield Rule.WIDTH
    if encoding.zero_point.any():
        yield Rule.ZERO_POINT
    if not (encoding.scale > 0).all():
        yield Rule.SCALE
    codes = graph.constant(quantizer.tensor) if quantizer.stored else None
    if codes is not None and (not codes.ndim or _is_concatenated(graph, quantizer)):
        yield Rule.CONSTANT
    if unsigned:
        yield Rule.UNSIGNED
    if not encoding.valid:
        yield Rule.INFINITE_SCALE
    if not quantizer.consistent:
        yield Rule.DISAGREEMENT


def _is_concatenated(graph: Graph, quantizer: Quantizer) -> bool:
    """As a class token is. The builder fails on that with no node's name."""
    return any(node.op == "Concat" for node in graph.readers.get(quantizer.outputs[0], ()))


def _unknown_operators(graph: Graph) -> list[Node]:
    """Not among the violations: the installed parser may know better, and has the last word."""
    missing = _MISSING_OPERATORS.split()
    extra = {*_EXTRA_OPERATORS, *(function.name for function in graph.proto.functions)}
    return [
        node
        for node in graph.nodes
        if node.op not in extra and not ops.is_integer(node.op)
        if node.op in missing or not onnx.defs.has(node.op)
    ]


def _left_float(flow: Flow, layer: Node) -> Rule | None:
    """A product of two activations is listed only if an attempt was made to quantize it."""
    weighted = layer in flow.weights and layer.op != "Gather" and not ops.is_integer(layer.op)
    if not weighted and layer.op not in MULTIPLIERS:
        return None
    quantized = [side for side in operands(flow.graph, layer) if side]
    if not quantized:
        return Rule.FLOAT_OPERANDS if weighted else None
    if layer.op not in MULTIPLIERS:
        return Rule.NO_KERNEL
    if len(quantized) == 1:
        return Rule.ONE_OPERAND
    return Rule.AXIS if any(side.summed for side in quantized) else None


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
