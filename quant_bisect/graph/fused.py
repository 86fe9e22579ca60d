"""Spell out the fused operators of onnxruntime that hide a residual sum or a layer."""

from collections.abc import Callable

import numpy as np
from onnx import helper

from quant_bisect.graph import ops
from quant_bisect.graph.draft import Draft
from quant_bisect.graph.model import Node

_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}
"""What a FusedConv's `activation_params` are."""


def _sum_and_norm(draft: Draft, node: Node) -> None:
    """The bias goes to the operand that a product makes, as it did before it was fused."""
    op = node.op.removeprefix("Skip")
    *affine, bias = map(node.input, range(2, 5 if op == "LayerNormalization" else 4))
    if any(name in draft.graph.readers for name in node.outputs[1:3]):
        return
    operands, maker = list(node.inputs[:2]), draft.graph.producer.get(node.inputs[1])
    if bias:
        place = int(bool(maker and maker.op in ops.PRODUCTS))
        operands[place] = draft.emit("Add", [operands[place], bias], f"{node.output}_biased")
    total = "".join(node.outputs[3:]) or draft.fresh(f"{node.output}_sum")
    draft.nodes.append(helper.make_node("Add", operands, [total]))
    inputs, epsilon = [total, *filter(None, affine)], node.attribute("epsilon", 1e-12)
    draft.nodes.append(
        helper.make_node(op, inputs, [node.output], node.proto.name, epsilon=epsilon)
    )


def _layer_and_activation(draft: Draft, node: Node) -> None:
    if not (activation := node.attribute("activation", b"").decode()):
        return
    result = draft.emit(node.op.removeprefix("Fused"), node.inputs[:3], f"{node.output}_linear")
    own = (a for a in node.proto.attribute if not a.name.startswith("activation"))
    draft.nodes[-1].attribute.extend(own)
    if node.input(3):
        result = draft.emit("Add", [result, node.inputs[3]], f"{node.output}_sum")
    names, values = _PARAMETERS.get(activation, ()), node.attribute("activation_params", ())
    given = dict(zip(names, values, strict=False))
    for name in ("alpha", "beta", "gamma"):
        if (value := node.attribute(f"activation_{name}")) is not None:
            given[name] = value
    operands = [result]
    if activation == "Clip" and draft.graph.opset >= ops.CLIP_OPERANDS_OPSET:
        operands += [
            draft.store(f"{result}_{n}", np.array(given.pop(n), np.float32)) for n in names
        ]
    draft.nodes.append(helper.make_node(activation, operands, node.outputs, **given))


RULES: dict[str, Callable[[Draft, Node], None]] = {
    "SkipLayerNormalization": _sum_and_norm,
    "SkipSimplifiedLayerNormalization": _sum_and_norm,
    "FusedConv": _layer_and_activation,
    "FusedGemm": _layer_and_activation,
}
