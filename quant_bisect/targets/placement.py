"""Where a target gains from quantizers, and in what form it takes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import TensorProto

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Node
from quant_bisect.graph.originals import clamp_bounds
from quant_bisect.graph.recipe import Operand

WEIGHTED = frozenset({"Conv", "Gemm", "MatMul"})
_INTEGER_GLUE = frozenset({"Add", "Concat", "MaxPool", "AveragePool"})
"""onnxruntime keeps these in integers if all around them is."""
_RANGES = {"Softmax": Bounds(0.0, 1.0), "Sigmoid": Bounds(0.0, 1.0), "Tanh": Bounds(-1.0, 1.0)}


@dataclass(frozen=True)
class Form:
    """The types of a target's quantizers. The defaults are onnxruntime's fastest on a CPU."""

    activation: int = TensorProto.UINT8
    weight: int = TensorProto.INT8
    symmetric: bool = False
    largest_code: int = 127
    per_channel: frozenset[str] = WEIGHTED
    """The operators whose weights have a scale for each output channel."""
    integer_bias: frozenset[str] = WEIGHTED
    """Those whose bias is int32. After a MatMul, that keeps the pair from becoming a float Gemm."""

    def grid(self, bounds: Bounds) -> Encoding:
        return Encoding.unit(self.activation).covering(*bounds, symmetric=self.symmetric)


PORTABLE = Form(largest_code=63)
"""x86 without VNNI adds two products in 16 bits, which 7-bit weights cannot overflow."""
TENSORRT = Form(TensorProto.INT8, symmetric=True, integer_bias=frozenset())


@dataclass(frozen=True, eq=False)
class Site:
    """Tensors that share a grid. It holds for the `operands` or, with none, for every reader."""

    tensors: tuple[str, ...]
    axis: int | None = None
    """Where the first tensor's channels are, if they are a layer's and so can be smoothed."""
    operands: tuple[Operand, ...] = ()
    limits: Bounds = Bounds()  # noqa: RUF009
    """What the values cannot exceed. A grid inside them stands in for a Relu or Clip."""

    @property
    def name(self) -> str:
        return self.tensors[0]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Operators that run in integers if all the sites are quantized. A layer's input is first."""

    nodes: tuple[Node, ...]
    sites: tuple[Site, ...]
    layer: Layer | None = None


@dataclass(frozen=True)
class Placement:
    form: Form
    kernels: Sequence[Kernel]

    @cached_property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(site for kernel in self.kernels for site in kernel.sites))

    @cached_property
    def inputs(self) -> dict[Layer, Site]:
        return {kernel.layer: kernel.sites[0] for kernel in self.kernels if kernel.layer}

    @cached_property
    def readers(self) -> Mapping[Site, list[Layer]]:
        found: dict[Site, list[Layer]] = {site: [] for site in self.sites}
        for layer, site in self.inputs.items():
            found[site].append(layer)
        return found

    def without(self, sites: Collection[Site]) -> list[Kernel]:
        return [k for k in self.kernels if not any(site in sites for site in k.sites)]


def on_layers(layers: Sequence[Layer], form: Form) -> Placement:
    """On the layers' inputs, and nowhere else."""
    sites = _operand_sites(layers)
    return Placement(form, [Kernel((x.node,), (sites[x.data],), x) for x in layers])


def for_onnxruntime(flow: Flow, layers: Sequence[Layer], form: Form) -> Placement:
    """A product needs only its input quantized, and a convolution its output too. Attention stays
    float, in which it runs as fast."""
    written = {x: clamped(flow, x.result) for x in layers if _writes_integers(flow, x)}
    first, axes = {n: n for n in written.values()}, {n: x.axis for x, n in written.items()}
    for node, operands in flow.operands.items():
        if node.op in _INTEGER_GLUE and all(axes.get(name) == 1 for name in operands):
            name = clamped(flow, node.output)
            first[name], axes[name] = first[operands[0]] if node.op == "MaxPool" else name, 1
    sites = _operand_sites([layer for layer in layers if layer.data not in first])
    sites |= shared_sites(flow, first, axes)
    read = {layer.data for layer in layers} | set(flow.graph.outputs)

    def needs(layer: Layer) -> Iterator[Site]:
        """A sum that no layer reads is still cheaper in integers, in the convolutions' layout."""
        yield sites[layer.data]
        if result := written.get(layer):
            yield sites[result]
            sums = (clamped(flow, node.output) for node in flow.readers[result] if node.op == "Add")
            yield from (sites[name] for name in sums if name in first and name not in read)

    return Placement(form, [Kernel((x.node,), tuple(needs(x)), x) for x in layers])


def _writes_integers(flow: Flow, layer: Layer) -> bool:
    """onnxruntime takes a Relu or Clip as part of the Gemm before it, and then wants a Q."""
    after = clamped(flow, layer.result)
    clamps = after != layer.result and after not in flow.graph.outputs
    return layer.convolves or (clamps and (layer.rank <= 2 or not layer.biased))


def for_tensorrt(flow: Flow, layers: Sequence[Layer]) -> Placement:
    """NVIDIA's placement: the layers' inputs and never their outputs, the shortcut into the sum
    after a convolution, and the four operands of attention."""
    sites, shortcuts = _operand_sites(layers), dict(_shortcuts(flow, layers))
    for node, name in shortcuts.items():
        site = sites.get(name, Site((name,), 1))
        operand = Operand(node.output, node.inputs.index(name))
        sites[name] = replace(site, operands=(*site.operands, operand))
    kernels = [Kernel((layer.node,), (sites[layer.data],), layer) for layer in layers]
    kernels += [Kernel((node,), (sites[name],)) for node, name in shortcuts.items()]
    for products in _attention_products(flow):
        operands = ((node, place, node.inputs[place]) for node in products for place in (0, 1))
        own = (
            Site((name,), None, (Operand(node.output, place),), limits_of(flow, name))
            for node, place, name in operands
        )
        kernels.append(Kernel(products, tuple(own)))
    return Placement(TENSORRT, sorted(kernels, key=lambda kernel: kernel.nodes[0].index))


def shared_sites(flow: Flow, first: Mapping[str, str], axes: Mapping[str, int]) -> dict[str, Site]:
    """A site for every reader of each tensor, shared by those that have the same `first`."""
    sharing = defaultdict(list)
    for name, head in first.items():
        sharing[head].append(name)
    sites = {}
    for head, names in sharing.items():
        names.sort(key=lambda name: name not in axes)
        site = Site(tuple(names), axes.get(names[0]), (), limits_of(flow, head))
        sites.update(dict.fromkeys(names, site))
    return sites


def clamped(flow: Flow, name: str) -> str:
    """The tensor after the Relu or Clip that alone reads it, since one quantizer serves both."""
    readers = flow.graph.readers.get(name, [])
    alone = len(readers) == 1 and name not in flow.graph.outputs
    return readers[0].output if alone and readers[0].op in ops.CLAMPS else name


def limits_of(flow: Flow, name: str) -> Bounds:
    node = flow.producer(name)
    if node and node.op in ops.CLAMPS:
        return clamp_bounds(flow.graph, node) or Bounds()
    return _RANGES.get(node.op, Bounds()) if node else Bounds()


def _operand_sites(layers: Sequence[Layer]) -> dict[str, Site]:
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.data].append(layer)
    return {
        name: Site(
            (name,),
            found[0].axis if len({layer.axis for layer in found}) == 1 else None,
            tuple(Operand(layer.name, 0) for layer in found),
        )
        for name, found in readers.items()
    }


def _shortcuts(flow: Flow, layers: Sequence[Layer]) -> Iterator[tuple[Node, str]]:
    results = {layer.result for layer in layers if layer.convolves}
    for node, operands in flow.operands.items():
        if node.op == "Add" and len(operands) == 2:
            shortcut, branch = sorted(operands, key=flow.depth.__getitem__)
            if branch in results and len(flow.readers[branch]) == 1:
                yield node, shortcut


def _attention_products(flow: Flow) -> Iterator[tuple[Node, Node]]:
    """Queries by keys, and the Softmax's result by the values."""
    plain = [n for n, operands in flow.operands.items() if n.op == "MatMul" and len(operands) == 2]
    scoring = {flow.scores.get(node.output): node for node in plain}
    for node in plain:
        softmax = flow.producer(flow.origin(node.inputs[0], ops.COPIES))
        if softmax and softmax in scoring:
            yield scoring[softmax], node
