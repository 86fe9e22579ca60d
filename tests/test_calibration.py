import numpy as np
import onnx
import onnx.reference
import pytest

from fixtures import mutations, small
from quant_bisect.calib.evolution import Evolution
from quant_bisect.calib.layerwise import LayerError, fit_encoding
from quant_bisect.calib.readings import read_groups
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.runtime.sessions import Runtime


@pytest.mark.parametrize("seed", range(4))
def test_a_fit_is_near_the_brute_force_optimum_of_the_layers_output(seed, quantized):
    """One input channel is huge but has no weight, so only the layer's output says to clip it."""
    net = small.Builder(seed)
    weight = net.random(8, 8)
    weight[0] = 0
    files = quantized(net.finish(y=net.op("MatMul", net.input("x", [1, 400, 8]), weight)))
    files.edit_twin(mutations.rescale, "x", 50)
    feeds = [{"x": feed["x"] * np.float32([50, *[1] * 7])} for feed in files.feeds]
    x = np.concatenate([feed["x"] for feed in feeds])

    def true_error(scale, zero):
        rounded = (np.clip(np.rint(x / scale) + zero, -128, 127) - zero) * scale
        return (((rounded - x) @ weight) ** 2).sum()

    pair = pair_up(read(files.model), read(files.twin))
    group = find_groups(pair.twin)[0]
    with Runtime() as runtime:
        (((_, readings),),) = read_groups(runtime, pair, UNCHANGED, [group], feeds, seed)
        error = LayerError(runtime, pair.twin, readings)
        found = fit_encoding(error, group.members[0].encoding, readings, group.clip).encodings[0]
    best = min(true_error(scale, 0) for scale in np.geomspace(1e-3, 3, 200))
    assert true_error(found.scale, found.zero_point) < 4 * best


def test_sampled_rows_estimate_the_whole_tensors_error(quantized):
    net = small.ConvBuilder(0)
    files = quantized(net.finish(y=net.conv(net.input("x", [1, 4, 900]), 4, 4, stride=2, rank=1)))
    loudness = np.float32(np.abs(np.arange(900) - 300) < 60) + np.float32(0.05)
    feeds = [{"x": feed["x"] * loudness} for feed in files.feeds]
    pair = pair_up(read(files.model), read(files.twin))
    group = find_groups(pair.twin)[0]
    grid = group.members[0].encoding.covering(-1, 1, symmetric=True)
    run = onnx.reference.ReferenceEvaluator(onnx.load(files.model)).run
    exact, rounded = (
        np.stack([run(None, {"x": change(feed["x"])})[0] for feed in feeds])
        for change in (np.asarray, grid.fake_quantize)
    )
    with Runtime() as runtime:
        (((_, readings),),) = read_groups(runtime, pair, UNCHANGED, [group], feeds, 0)
        estimate = LayerError(runtime, pair.twin, readings)(grid).by_energy
    assert estimate == pytest.approx(((exact - rounded) ** 2).sum() / (exact**2).sum(), rel=0.4)


@pytest.mark.parametrize("dimensions", [1, 3, 14])
def test_evolution_finds_a_minimum_and_repeats_itself(dimensions):
    def search():
        evolution = Evolution(dimensions, 0.4, seed=0)
        for _ in range(40):
            evolution.tell([((x - 1) ** 2).sum() for x in evolution.ask()])
        return evolution.mean

    np.testing.assert_allclose(search(), 1, atol=0.15)
    np.testing.assert_array_equal(search(), search())
