import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from quant_bisect.graph.encoding import Encoding

INTEGERS = [getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (4, 8, 16)]


def round_trip(x, encoding):
    zero = encoding.zero_point.astype(helper.tensor_dtype_to_np_dtype(encoding.dtype))
    layout = {"axis": encoding.axis, "block_size": encoding.block_size}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **layout),
    ]
    stored = [numpy_helper.from_array(encoding.scale, "s"), numpy_helper.from_array(zero, "z")]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    model = helper.make_model(helper.make_graph(nodes, "g", *ends, stored))
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("dtype", [*INTEGERS, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2])
@pytest.mark.parametrize(("shape", "block"), [((), 0), ((6,), 0), ((4, 3, 5), 2)])
def test_fake_quantize_equals_the_reference_evaluator(dtype, shape, block):
    rng = np.random.default_rng(dtype)
    x = 20 * rng.standard_normal((4, 6, 5), np.float32)
    zero = rng.integers(0, 7 if dtype in INTEGERS else 1, shape)
    encoding = Encoding(
        dtype, np.array(rng.uniform(0.05, 1, shape), np.float32), np.array(zero), 1, block
    )
    expected = round_trip(x, encoding)
    np.testing.assert_array_equal(encoding.fake_quantize(x), expected)
    np.testing.assert_array_equal(encoding.dequantize(encoding.quantize(x)), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_covering_grid_holds_its_range_to_half_a_step(dtype, symmetric):
    rng = np.random.default_rng(dtype)
    for low, high in np.sort(rng.normal(0, 10, (20, 2))):
        encoding = Encoding.unit(dtype).covering(low, high, symmetric=symmetric)
        x = np.linspace(low, high, 99, dtype=np.float32)
        assert np.abs(encoding.fake_quantize(x) - x).max() <= 0.51 * encoding.scale
        assert encoding.fake_quantize(np.float32([0])) == 0
        assert encoding.symmetric or not symmetric
