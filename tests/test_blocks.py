import onnx
import pytest

from fixtures import mutations, small
from quant_bisect import InputError
from quant_bisect.graph.blocks import find_blocks
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.selectors import select


def layers(count, *kinds):
    return [f"L{number}_{kind}" for number in range(count) for kind in kinds]


TOPOLOGIES = {
    "pre-norm": (small.transformer, layers(3, "attn", "mlp")),
    "post-norm": (lambda: small.transformer(post_norm=True), layers(3, "attn", "mlp")),
    "positions": (lambda: small.transformer(positions=True), layers(3, "attn", "mlp")),
    "parallel": (lambda: small.transformer(parallel=True), layers(3, "attn", "mlp")),
    "masked": (small.text_encoder, layers(2, "attn", "mlp")),
    "decoder": (small.decoder, layers(2, "attn", "cross", "mlp")),
    "conformer": (small.conformer, layers(2, "mlp1", "attn", "conv", "mlp2")),
    "resnet": (small.resnet, layers(4, "conv")),
    "plain": (small.plain_cnn, layers(4, "conv")),
    "detector": (small.detector, layers(6, "conv")),
}


def blocks_of(proto, path):
    onnx.save(proto, path)
    graph = read(path)
    return find_blocks(Flow(graph), graph.outputs)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("scrambled", [False, True])
def test_blocks_come_from_structure(topology, scrambled, tmp_path):
    build, expected = TOPOLOGIES[topology]
    blocks = blocks_of(mutations.scramble(build()) if scrambled else build(), tmp_path / "m.onnx")
    assert [block.label for block in blocks if not block.final] == expected


def test_probes_are_the_residual_sums(tmp_path):
    proto = small.transformer(40, width=4)
    blocks = blocks_of(proto, tmp_path / "m.onnx")
    assert [block.tensor for block in blocks] == [*mutations.residual_sums(proto), "y"]


def test_a_long_stem_gets_cut_points_after_its_activations(tmp_path):
    net = small.ConvBuilder(0)
    stem = [net.input("x", [1, 4, 8, 8])]
    for _ in range(3):
        stem.append(net.unit(stem[-1], 4, 4))
    total = net.op("Add", stem[-1], net.conv(net.unit(stem[-1], 4, 4), 4, 4))
    blocks = blocks_of(net.finish(y=net.op("Relu", total)), tmp_path / "m.onnx")
    assert [block.label for block in blocks] == [
        "C0_conv",
        "C1_conv",
        "C2_conv",
        "L0_conv",
        "FINAL",
    ]
    assert [block.tensor for block in blocks[:3]] == [tensor.name for tensor in stem[1:]]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("L1", layers(2, "attn", "mlp")[2:]),
        ("l1_ATTN", ["L1_attn"]),
        ("L0_mlp-L1", ["L0_mlp", "L1_attn", "L1_mlp"]),
        ("L0-1", layers(2, "attn", "mlp")),
        ("L0_attn, L2_mlp,", ["L0_attn", "L2_mlp"]),
        ("all", [*layers(3, "attn", "mlp"), "FINAL"]),
    ],
)
def test_selectors(selector, expected, quantized):
    files = quantized(small.transformer())
    selection = select(pair_up(read(files.model), read(files.twin)), selector)
    assert {block.label for block in selection.blocks} == set(expected)


def test_globs_and_selectors_that_match_nothing(quantized):
    files = quantized(small.transformer())
    pair = pair_up(read(files.model), read(files.twin))
    assert len(select(pair, "softmax_*").tensors) == 3
    for selector in ("L9", "L0,nothing*", "L1-L9", ""):
        with pytest.raises(InputError, match="L0_attn, L0_mlp, L1_attn"):
            select(pair, selector)
