import numpy as np
import pytest

from quant_bisect.metrics.objective import Layout
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.tokens import compare, unpadded
from tests import oracle


@pytest.mark.parametrize("seed", range(20))
def test_streamed_similarity_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 6, rng.integers(2, 5))
    axis = int(rng.integers(1, len(shape)))
    a = rng.standard_normal((3, *shape), np.float32)
    b = 0.8 * a + 0.5 * rng.standard_normal(a.shape, np.float32)
    total = sum((Layout(axis).similarity(a[i], b[i], None, i) for i in range(3)), Similarity())
    expected = oracle.cosines(a, b, axis + 1)
    assert total.cosine == pytest.approx(expected.mean(), abs=1e-5)
    assert total.sqnr_db == pytest.approx(
        10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()), abs=1e-3
    )
    assert total.norm_ratio == pytest.approx(np.linalg.norm(b) / np.linalg.norm(a), rel=1e-5)
    worst = total.worst[0]
    assert (worst.sample, *worst.position) == np.unravel_index(expected.argmin(), expected.shape)


def test_per_channel_turns_the_cosine_round():
    a, b = np.random.default_rng(0).standard_normal((2, 1, 7, 5))
    found = Layout().similarity(a, b, None, 0, per_channel=True)
    assert found.cosine == pytest.approx(oracle.cosines(a, b, 1).mean())


def test_zero_nan_and_mask_fills():
    a = np.float32([[0, 0], [1, 0], [1, 1], [1, -np.inf], [2, -3e38]])
    b = np.float32([[0, 0], [0, 0], [np.nan, 1], [1, -3e38], [2, -9]])
    assert compare(a, b).cosine.tolist() == [1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("shape", "arrange"),
    [
        ((2, 4), lambda keep: keep),
        ((4, 2), lambda keep: keep.T),
        ((8,), lambda keep: keep.ravel()),
        ((2, 3, 4), lambda keep: np.repeat(keep[:, None], 3, 1)),
        ((2, 7), lambda keep: np.ones((2, 7), bool)),
    ],
)
def test_padding_is_found_in_every_layout(shape, arrange):
    keep = np.array([[1, 1, 0, 0], [1, 1, 1, 0]], bool)
    assert np.array_equal(unpadded(np.repeat(keep, 3, 0), shape), arrange(keep))


def test_the_loss_sees_what_the_cosine_misses():
    logits = np.float32([[100, 103, 100]])
    assert Layout().loss(logits, logits, None) == 0
    assert Layout().loss(logits, logits / 2, None) == pytest.approx(0.2)
    assert Layout(logits=True).loss(logits, np.float32([[103, 100, 100]]), None) > 0.4
