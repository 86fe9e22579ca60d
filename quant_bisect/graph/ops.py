"""What kind of thing each ONNX operator does. All structural rules are stated in these terms."""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
DYNAMIC_QUANTIZE = "DynamicQuantizeLinear"
PER_CHANNEL_OPSET, OTHER_WIDTHS_OPSET = 13, 21
"""From which Q and DQ take a scale for each channel; and blocks, 4 bits and 16 bits."""
CLIP_OPERANDS_OPSET = 11

CONVOLUTIONS = _ops("Conv ConvTranspose FusedConv ConvInteger QLinearConv NhwcFusedConv")
PRODUCTS = _ops(
    """MatMul Gemm Einsum FusedMatMul FusedGemm MatMulInteger QLinearMatMul QGemm MatMulNBits
    MatMulIntegerToFloat DynamicQuantizeMatMul MatMulBnb4"""
)
FUSED_ATTENTION = _ops("Attention MultiHeadAttention GroupQueryAttention")
LAYERS = (
    CONVOLUTIONS
    | PRODUCTS
    | _ops("LSTM GRU RNN DynamicQuantizeLSTM Gather GatherBlockQuantized Attention QAttention")
)
"""Operators that are a layer when one operand is a weight."""
INTEGER = _ops(
    """ConvInteger MatMulInteger MatMulIntegerToFloat DynamicQuantizeLinear DynamicQuantizeMatMul
    DynamicQuantizeLSTM QAttention QGemm MatMulNBits MatMulBnb4 GatherBlockQuantized
    QEmbedLayerNormalization"""
)

SUMS = _ops("Add Sum")
SOFTMAXES = _ops("Softmax LogSoftmax")
CLAMPS = _ops("Relu Clip")
COPIES = _ops("Identity Dropout Cast")
RESHAPES = _ops("Reshape Flatten Squeeze Unsqueeze Transpose")
RESIZES = _ops("Resize Upsample")
MOVES = (
    RESHAPES
    | RESIZES
    | _ops("Identity MaxPool Slice Split Gather Expand Tile Pad DepthToSpace SpaceToDepth")
)
"""Operators whose outputs are values of their first input, so that both can share a grid."""
GLOBAL_POOLS = _ops("GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax")
POOLS = GLOBAL_POOLS | _ops("AveragePool MaxPool")
ELEMENTWISE = CLAMPS | _ops(
    """Add Sub Mul Div Pow Sqrt Exp Erf Neg Abs Min Max Where Tanh Sigmoid Gelu FastGelu QuickGelu
    LeakyRelu PRelu Elu Selu Softplus Mish Swish HardSigmoid HardSwish"""
)
TOKEN_NORMS = _ops("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
CHANNELS_FIRST = CONVOLUTIONS | _ops(
    """AveragePool MaxPool GlobalAveragePool GlobalMaxPool BatchNormalization
    InstanceNormalization GroupNormalization"""
)
SHAPE_READERS = _ops("Shape Size")
RANDOM = _ops("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial")


def is_quantizing(op: str) -> bool:
    return op in (QUANTIZE, DEQUANTIZE) or is_integer(op)


def is_notable(op: str) -> bool:
    """Whether a subgraph that holds it can be where a quantized model goes wrong."""
    return (op in LAYERS and op != "Gather") or is_quantizing(op)


def is_integer(op: str) -> bool:
    """Whether the operator belongs to the QOperator or the dynamic form of quantization."""
    return op in INTEGER or op.startswith("QLinear")
