import gc
import logging
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

import quant_bisect
from fixtures import forms, small
from fixtures.loopback import Loopback, until
from quant_bisect.calib.observer import Observer, Watch
from quant_bisect.commands.setup import Setup
from quant_bisect.errors import InputError
from quant_bisect.graph.layers import find_layers
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.progress import SILENT, Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime
from tests.test_jobs import SEARCH, outcome

distributed = pytest.importorskip("distributed")

from quant_bisect.runtime import cluster as clusters  # noqa: E402

NAMES = (f"worker-{n}" for n in count())


class Cluster:
    def __init__(self, loopback, client):
        self.loopback, self.client, self.address = loopback, client, loopback.address

    @property
    def workers(self):
        return [name for name in self.loopback.processes if name != "scheduler"]

    def fill(self):
        while len(self.workers) < 2:
            self.loopback.add_worker(next(NAMES))
        until(lambda: self.joined() == set(self.workers))

    def joined(self):
        return {worker["name"] for worker in self.client.scheduler_info()["workers"].values()}

    def plugins(self):
        """The size of each that the scheduler holds."""
        return self.client.run_on_scheduler(
            lambda dask_scheduler: {
                name: len(plugin)
                for name, plugin in dask_scheduler.worker_plugins.items()
                if name.startswith("qbisect")
            }
        )

    def copies(self, pattern="*"):
        homes = (self.loopback.folder / name for name in self.workers)
        return [path for home in homes for path in home.glob(f"**/qbisect-*/{pattern}")]

    def tasks_done(self):
        return self.client.run(lambda dask_worker: dask_worker.state.executed_count)

    def runtime(self, **options):
        return Setup(scheduler=self.address, **options).runtime()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with (
        Loopback(tmp_path_factory.mktemp("cluster")) as loopback,
        distributed.Client(loopback.address, set_as_default=False) as client,
    ):
        yield Cluster(loopback, client)


@pytest.fixture
def cluster(running):
    """Two workers. However a test ends, nothing of its run may stay on the cluster."""
    running.fill()
    yield running
    assert not running.plugins()
    assert not running.copies()


@pytest.fixture
def files(quantized):
    return quantized(small.transformer(2, width=32), samples=12)


class Steps(Progress):
    def __init__(self):
        self.done = 0

    def advance(self, steps=1):
        self.done += steps


def open_pair(files):
    return pair_up(read(files.model), read(files.twin))


def each_off(pair):
    return [UNCHANGED.switching_off([quantizer]) for quantizer in pair.twin.activations]


def evaluating(runtime, pair, feeds):
    return Evaluator(runtime, pair, pair.objective), list(Answers(runtime, pair).cases(feeds))


@pytest.mark.parametrize(
    "words",
    [
        ("trace", "model.onnx", "--layers", "L1", "--per", "channel"),
        ("gate", "model.onnx"),
        ("diagnose", "model.onnx"),
        ("fix", "model.onnx", "-o", "out.onnx", "--target", "npu"),
        ("quantize", "model.onnx", "-o", "out.onnx", "--rounding", "--smoothquant"),
    ],
    ids=lambda words: words[0],
)
def test_a_command_gives_what_it_gives_locally(cluster, files, cli, words):
    before = cluster.tasks_done()
    assert outcome(cli, *words, "--scheduler", cluster.address) == outcome(cli, *words)
    assert all(done > before[worker] for worker, done in cluster.tasks_done().items())


def test_branches_integer_operators_and_external_weights_travel(cluster, cli):
    """The samples' sums choose between two transformers."""
    sides = [onnx.compose.add_prefix(small.transformer(1, seed=n), f"{n}/") for n in range(2)]
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        either (float[1, 12, 8] x) => (float[1, 12, 16] y) <float zero = {0}> {
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
        }""")
    for side in sides:
        side.graph.node.insert(
            0, onnx.helper.make_node("Identity", ["x"], [side.graph.input.pop().name])
        )
    bodies = {"then_branch": sides[0].graph, "else_branch": sides[1].graph}
    model.graph.node.append(onnx.helper.make_node("If", ["positive"], ["y"], **bodies))
    x = np.concatenate([feed["x"] for feed in small.samples(model, 8)])
    assert set(x.sum(axis=(1, 2)) > 0) == {False, True}
    np.savez("model.data.npz", x=x)
    onnx.save(model, "model.onnx")
    forms.dynamic("model.onnx", "model.int8.onnx", [], extra_options={"EnableSubgraph": True})
    onnx.save(model, "model.onnx", save_as_external_data=True, size_threshold=64)
    twin = read(Path("model.int8.onnx"))
    assert twin.branches
    assert twin.liftings

    for words in (
        ("trace", "model.onnx"),
        ("quantize", "model.onnx", "-o", "out.onnx"),
        ("diagnose", "model.onnx"),
    ):
        assert outcome(cli, *words, "--scheduler", cluster.address) == outcome(cli, *words)


def test_models_and_samples_are_sent_once_and_no_disk_is_shared(cluster, files, monkeypatch):
    onnx.save(onnx.load(files.model), files.model, save_as_external_data=True, location="weights")
    monkeypatch.setattr(clusters, "PIECE_BYTES", 2**14)
    pair, sent, dumps = open_pair(files), [], clusters.pickle.dumps
    watch = Watch({}, [*find_layers(pair.reference)])
    feeds, recipes = files.feeds[:3], each_off(pair)[:7]

    def statistics(runtime):
        rows = Observer(runtime, pair.reference, feeds, 0, SILENT).observe(watch).rows
        return {source: np.concatenate(parts).tobytes() for source, parts in rows.items()}

    def recording(original):
        def record(*args):
            sent.extend(x.data for x in args if isinstance(x, clusters.Piece))
            sent.extend(x.work + x.item for x in args if isinstance(x, clusters.Task))
            return original(*args)

        return record

    with Runtime() as runtime:
        evaluator, cases = evaluating(runtime, pair, feeds)
        expected = evaluator.losses(recipes, cases), statistics(runtime)
    monkeypatch.setattr(clusters.pickle, "dumps", recording(dumps))
    monkeypatch.setattr(clusters.Cluster, "_register", recording(clusters.Cluster._register))
    weight = watch.layers[-1].weight.tobytes()[:64]
    with cluster.runtime() as runtime:
        evaluator = Evaluator(runtime, pair, pair.objective)
        assert np.array_equal(evaluator.losses(recipes[:1], cases), expected[0][:1])
        assert statistics(runtime) == expected[1]
        assert len(cluster.copies("*/weights")) == 2
        for file in (*pair.reference.graph.storage.files, *pair.twin.storage.files):
            file.unlink()
        evaluator.rebase(recipes[3])
        assert np.array_equal(evaluator.losses(recipes, cases), expected[0])
    everything = b"".join(sent)
    assert everything.count(weight) == 1
    assert everything.count(feeds[0]["x"].tobytes()[:64]) == 1


def test_one_candidate_is_split_over_the_workers_and_recalled_with_its_evaluator(cluster, files):
    pair = open_pair(files)
    with cluster.runtime() as runtime:
        evaluator, cases = evaluating(runtime, pair, files.feeds)
        before = sum(cluster.tasks_done().values())
        assert evaluator.losses([UNCHANGED], cases).shape == (1, 12)
        assert sum(cluster.tasks_done().values()) == before + 2
        held = len(cluster.copies("parcel-*"))
        del evaluator
        gc.collect()
        assert list(runtime.spread(abs, [-1])) == [1]
        assert len(cluster.copies("parcel-*")) == held - 2


def test_a_stream_is_drawn_a_little_ahead_and_progress_comes_home(cluster):
    numbers, progress = count(), Steps()

    def square(number):
        progress.advance(3)
        return number**2

    with cluster.runtime() as runtime:
        results = runtime.spread(square, numbers)
        assert [next(results) for _ in range(10)] == [n**2 for n in range(10)]
    assert progress.done == 30
    assert next(numbers) == 14


def test_the_users_metric_runs_on_the_client(cluster, files, cli):
    Path("unit.txt").write_text("1")
    Path("mine.py").write_text(
        "def score(outputs, label):\n"
        "    unit = float(open('unit.txt').read())\n"
        "    return unit / (1 + abs(next(iter(outputs.values()))[0, 0]).mean())\n"
    )
    words = (*SEARCH, "-o", "out.onnx", "--objective", "mine.py:score")
    assert outcome(cli, *words, "--scheduler", cluster.address) == outcome(cli, *words)


def test_custom_operators_travel(cluster, files, cli):
    if not (extensions := find_spec("onnxruntime_extensions")):
        pytest.skip("needs onnxruntime-extensions")
    for path in (files.model, files.twin):
        model = onnx.load(path)
        for node in model.graph.node:
            node.input[:] = ["positive" if name == "x" else name for name in node.input]
        split = onnx.helper.make_node(
            "NegPos", ["x"], ["rest", "positive"], domain="ai.onnx.contrib"
        )
        model.graph.node.insert(0, split)
        model.opset_import.add(domain="ai.onnx.contrib", version=1)
        onnx.save(model, path)
    Path("ops.so").symlink_to(next(Path(extensions.origin).parent.glob("*.so")))
    words = ("trace", "model.onnx", "--custom-ops", "ops.so")
    assert outcome(cli, *words, "--scheduler", cluster.address) == outcome(cli, *words)


def test_an_error_on_a_worker_names_the_users_file(cluster, files, cli):
    np.savez("huge.npz", x=np.full_like(files.feeds[0]["x"], 3e38))
    words = ("gate", "model.onnx", "--data", "huge.npz", "--quiet")
    error = cli(*words, "--scheduler", cluster.address, code=2).err
    assert "model.onnx itself gives NaN" in error
    assert error == cli(*words, code=2).err


def test_ctrl_c_leaves_nothing_on_the_cluster(cluster, files):
    class Interrupting(Progress):
        def advance(self, steps=1):
            assert cluster.plugins()
            assert cluster.copies()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quant_bisect.trace(files.model, scheduler=cluster.address, progress=Interrupting())


def test_a_search_outlives_its_workers(cluster, files, cli, monkeypatch):
    """One is killed with tasks in hand. Later the other is, and a newcomer has to do the rest."""
    words = (*SEARCH, "-o", "out.onnx")
    expected = outcome(cli, *words)
    doomed, waits, following = cluster.workers, count(), clusters.Cluster._next

    def killing(self, pending, work):
        if b"Evaluator.measure" in work.data and len(pending) > 3 and doomed and next(waits) % 4:
            cluster.loopback.kill(doomed.pop())
            if not doomed:
                cluster.loopback.add_worker(next(NAMES))
        return following(self, pending, work)

    monkeypatch.setattr(clusters.Cluster, "_next", killing)
    monkeypatch.setattr(clusters, "VACANT_SECONDS", 120)
    assert outcome(cli, *words, "--scheduler", cluster.address) == expected
    assert not doomed
    assert expected[1]


def test_workers_that_differ_are_refused(cluster, files, cli, monkeypatch):
    words = ("trace", "model.onnx", "--scheduler", cluster.address)
    for who, name, setting in (
        ("worker", "onnxruntime", ("onnxruntime.__version__", "1.0")),
        ("worker", "qbisect sources", ("quant_bisect.runtime.worker._digest", lambda: "1.0")),
        ("scheduler", "distributed", ("distributed.__version__", "1.0")),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*setting)
            error = cli(*words, code=2).err
        assert re.search(rf"The {who} \S+ has {name} \S+, and this machine has 1.0\.", error)

    name = "quant_bisect.runtime.worker"
    cluster.client.run(lambda: sys.modules.update({"hidden": sys.modules.get(name), name: None}))
    try:
        assert "cannot import qbisect" in cli(*words, code=2).err
    finally:
        cluster.client.run(lambda: sys.modules.update({name: sys.modules.pop("hidden")}))


def test_the_death_of_every_worker_is_reported(cluster, files, cli, monkeypatch):
    def numbers():
        yield 1
        for name in cluster.workers:
            cluster.loopback.kill(name)
        yield 2

    monkeypatch.setattr(clusters, "VACANT_SECONDS", 0)
    with pytest.raises(InputError, match="no workers"), cluster.runtime() as runtime:
        list(runtime.spread(abs, numbers()))
    assert "no workers" in cli("trace", "model.onnx", "--scheduler", cluster.address, code=2).err


def test_the_death_of_the_scheduler_is_reported_once(tmp_path, monkeypatch, caplog):
    def numbers():
        yield 1
        loopback.kill("scheduler")
        yield 2

    with Loopback(tmp_path) as loopback:
        loopback.add_worker("only")
        monkeypatch.setattr(clusters, "VACANT_SECONDS", 120)
        monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
        runtime = clusters.Cluster(loopback.address)
        with pytest.raises(InputError, match="was lost"), runtime:
            list(runtime.spread(abs, numbers()))
    assert "Traceback" not in caplog.text


def test_a_malformed_address_gives_one_line(files):
    """In a process of its own, since a client that is left open complains at the exit."""
    words = ("trace", "model.onnx", "--quiet", "--scheduler", "tcp://127.0.0.1:port")
    run = subprocess.run([sys.executable, "-m", "quant_bisect", *words], capture_output=True)
    assert run.returncode == 2
    assert re.fullmatch(rb"qbisect: error: Cannot use a Dask scheduler .*\n", run.stderr)


def test_a_scheduler_that_does_not_answer_is_reported(files, cli, monkeypatch):
    monkeypatch.setattr(clusters, "CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        error = cli("trace", "model.onnx", "--scheduler", address, code=2).err
    assert f"Cannot use a Dask scheduler at {address}" in error
