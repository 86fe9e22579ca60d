import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from quant_bisect import InputError
from quant_bisect.data import split as splitting
from quant_bisect.data.inputs import Input
from quant_bisect.data.sources import open_samples
from quant_bisect.data.split import split

X = np.arange(60, dtype=np.float32).reshape(5, 3, 4)
FIXED = [Input("x", np.dtype("float32"), (1, 3, 4))]
DYNAMIC = [Input("x", np.dtype("float32"), (None, None, 4))]


def folder(save):
    Path("data").mkdir()
    for index, row in enumerate(X):
        save(f"data/{5 * index}", row)
    return "data"


def onnx_test_set(path, row):
    path = Path(path.replace("data/", "data/test_data_set_"))
    path.mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), path / "input_0.pb")


def script(body):
    np.save("x.npy", X)
    Path("feed.py").write_text(f"import numpy as np\nX = np.load('x.npy')\n{body}\n")
    return "feed.py:load"


class Dataset:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index % len(X)], 7


class Reader:
    def __init__(self):
        self.rows = iter(X)

    def get_next(self):
        return next(({"x": row[None]} for row in self.rows), None)


FORMS = {
    "npy": lambda: np.save("d.npy", X) or "d.npy",
    "npy with batch axes": lambda: np.save("d.npy", X[:, None]) or "d.npy",
    "fortran float64": lambda: np.save("d.npy", np.asfortranarray(X, np.float64)) or "d.npy",
    "big-endian": lambda: np.save("d.npy", X.astype(">f4")) or "d.npy",
    "npz with labels": lambda: np.savez("d.npz", labels=np.arange(5), x=X) or "d.npz",
    "unnamed compressed npz": lambda: np.savez_compressed("d.npz", X) or "d.npz",
    "npy folder": lambda: folder(np.save),
    "npz folder": lambda: folder(lambda path, row: np.savez(path, x=row[None])),
    "test sets": lambda: folder(onnx_test_set),
    "generator": lambda: script("def load():\n    for row in X: yield {'x': row[None]}"),
    "list of arrays": lambda: script("def load(): return list(X)"),
    "tuples with labels": lambda: [(row[None], 7) for row in X],
    "polygraphy": lambda: script("def load_data(): yield from X").removesuffix(":load"),
    "dataset": Dataset,
    "reader": Reader,
    "dictionary": lambda: {"x": X},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [FIXED, DYNAMIC])
def test_every_form_gives_the_same_samples(form, inputs):
    feeds = [feed["x"] for feed in open_samples(FORMS[form](), inputs)]
    assert {(feed.shape, feed.dtype.str) for feed in feeds} == {((1, 3, 4), "<f4")}
    np.testing.assert_array_equal(np.concatenate(feeds), X)


def test_an_input_without_a_batch_axis_is_repeated():
    np.savez("d.npz", x=X, rate=np.int32(16000))
    feeds = list(open_samples("d.npz", [*FIXED, Input("rate", np.dtype("int64"), ())]))
    assert [(feed["rate"].dtype, feed["rate"]) for feed in feeds] == [(np.int64, 16000)] * 5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": X}, "holds y, but the model takes x"),
        ({"x": X[:, :2]}, r"shape \[5, 2, 4\] does not fit"),
        ({"x": X.astype(np.uint8)}, "uint8 values cannot safely"),
        ({"x": X.astype(str)}, "cannot safely"),
        ({"x": X.astype(object)}, "never unpickled"),
        ({"x": X * np.float64(1e300)}, "cannot safely"),
        ({"x": np.where(X == 30, np.nan, X)}, "sample 2: x holds NaN"),
        ({"x": X[:0]}, "no samples"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        list(open_samples("d.npz", FIXED))


@pytest.mark.parametrize(
    ("values", "dtype", "safe"),
    [
        (np.float64([0.5, -np.inf]), "float32", True),
        (np.int32([-7, 2**31 - 1]), "int64", True),
        (np.int64([-7, 2**31 - 1]), "int32", True),
        (np.int64([0, 1]), "bool", True),
        (np.array([True, False]), "float32", True),
        (np.int64([0, 2**31]), "int32", False),
        (np.int64([0, -1]), "uint64", False),
        (np.int64([0, 2]), "bool", False),
        (np.float32([0, 1.5]), "int64", False),
        (np.float32([0, 1e5]), "float16", False),
        (np.complex64([0, 1j]), "float32", False),
    ],
)
def test_a_cast_keeps_the_values_or_is_refused(values, dtype, safe):
    samples = open_samples([values], [Input("x", np.dtype(dtype), (2,))])
    if safe:
        assert [(f["x"].dtype, f["x"].tolist()) for f in samples] == [(dtype, values.tolist())]
    else:
        with pytest.raises(InputError, match="cannot safely"):
            list(samples)


def test_an_archive_that_would_unpack_past_the_limit_is_refused_unread():
    with zipfile.ZipFile("d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", "never read")
        archive.getinfo("x.npy").file_size = 3 * 2**30
    with pytest.raises(InputError, match=r"would unpack to 3\.0 GiB, and the limit .* is 2 GiB"):
        open_samples("d.npz", FIXED)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_stacked_file_is_never_held(save):
    rows = np.zeros((64, 2**14, 4), np.float32)
    save("d", rows)
    tracemalloc.start()
    count = sum(1 for _ in open_samples(next(Path().glob("d.np?")), DYNAMIC))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 64
    assert peak < rows.nbytes / 4


@pytest.mark.parametrize(("size", "kept"), [(1, 192), (4, 64), (16, 48), (64, 16), (512, 8)])
def test_larger_samples_make_a_smaller_pool(size, kept, monkeypatch):
    """With a byte for each MiB."""
    limits = {count: most / 2**20 for count, most in splitting.POOL_LIMITS.items()}
    monkeypatch.setattr(splitting, "POOL_LIMITS", limits)
    feeds = ({"x": np.full(size, n, np.uint8)} for n in range(250))
    assert len(splitting.draw(feeds, seed=0)) == kept


@pytest.mark.parametrize("form", ["npy", "npz with labels"])
def test_a_truncated_file_is_refused(form):
    path = Path(FORMS[form]())
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="not a complete NumPy file"):
        list(open_samples(path, FIXED))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def load():\n    yield 1 / 0", "feed.py, line 4 raised ZeroDivisionError"),
        ("def loader(): pass", "no function 'load'. It has: loader"),
        ("def load(): pass", "NoneType"),
    ],
)
def test_a_broken_function_is_the_users_error(body, message):
    with pytest.raises(InputError, match=message):
        list(open_samples(script(body), FIXED))


@pytest.mark.parametrize("count", [2, 3, 7, 8, 40, 1000])
def test_reported_samples_are_never_fitted_on(count):
    feeds = [{"x": np.array([n])} for n in range(count)] * 2
    parts = split(feeds, seed=0)
    fit, choose, report = (
        {int(f["x"][0]) for f in p} for p in (parts.fit, parts.choose, parts.report)
    )
    assert fit and choose and report
    assert report.isdisjoint(fit | choose)
    assert count < 8 or fit.isdisjoint(choose)
    assert len(fit | choose | report) == min(count, 192)
