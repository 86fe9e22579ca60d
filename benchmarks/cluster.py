"""What a task costs on a Dask cluster on loopback, and what that projects for more workers."""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from distributed import Client

from fixtures import small
from fixtures.loopback import Loopback
from fixtures.peer import quantize_with_ort
from quant_bisect.calib.evolution import Evolution
from quant_bisect.calib.search import DIMENSIONS, first_heat
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import Recipe, SetEncoding
from quant_bisect.runtime.cluster import Cluster
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime

TASKS, BATCH, MEGABYTES = 200, 8, 100


def trials(folder):
    """A function that scores candidates like CMA-ES's on a runtime, each as one task."""
    proto, model = small.transformer(2), folder / "model.onnx"
    onnx.save(proto, model)
    feeds = small.samples(proto, 2)
    pair = pair_up(read(model), read(quantize_with_ort(model, folder / "twin.onnx", feeds)))
    tuned = pair.twin.activations[-DIMENSIONS:]
    recipes = [
        Recipe(tuple(SetEncoding(q.name, q.encoding.stretched(factor, Bounds())) for q in tuned))
        for factor in np.linspace(0.5, 2, TASKS)
    ]

    def warmed(runtime):
        evaluator = Evaluator(runtime, pair, pair.objective)
        cases = list(Answers(runtime, pair).cases(feeds))
        evaluator.losses(recipes[:8], cases)
        return lambda: evaluator.losses(recipes, cases)

    return warmed


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def per_task(client, work):
    """The CPU seconds of this process, of the scheduler and of the workers, and then wall time."""

    def clocks():
        workers = sum(client.run(time.process_time).values())
        return np.array([time.process_time(), client.run_on_scheduler(time.process_time), workers])

    start, wall = clocks(), seconds(work)
    return np.append(clocks() - start, wall) / TASKS


def project(workers, serial, on_worker, trip):
    """Speed-ups over one core. A generation is two calls, since its worse half drops out."""
    population, heat = Evolution(DIMENSIONS, 1, 0, diagonal=True).population, first_heat(BATCH)
    calls = population * heat, population // 2 * (BATCH - heat)
    print(f"\nProjected, not measured: {workers} workers against one core")
    print(f"one run   long stream   generation of {population} candidates on {BATCH} samples")
    for run in (0.01, 0.1, 1, 10):
        stream = run / max((run + on_worker) / workers, serial)
        waits = (trip + n * serial + math.ceil(n / workers) * (run + on_worker) for n in calls)
        print(f"{run:5g} s {stream:12.1f}x {sum(calls) * run / sum(waits):11.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64, help="to project for")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Loopback(Path(scratch)) as loopback,
        Client(loopback.address, set_as_default=False) as client,
    ):
        for name in ("first", "second"):
            loopback.add_worker(name)
        warmed = trials(Path(scratch))
        client.wait_for_workers(2)
        with Runtime(1) as runtime:
            alone = per_task(client, warmed(runtime))
        with Cluster(loopback.address) as cluster:
            candidate = per_task(client, warmed(cluster))
            empty = per_task(client, lambda: list(cluster.spread(abs, range(TASKS))))
            trip = statistics.median(
                seconds(lambda: [*cluster.spread(abs, [0])]) for _ in range(30)
            )
            weights = np.random.default_rng(0).integers(256, size=MEGABYTES * 10**6, dtype=np.uint8)
            sending = seconds(lambda: [*cluster.spread(abs, [], [weights])])

    print(f"{'ms per task':24}client CPU  scheduler CPU  worker CPU    wall")
    rows = {"empty": empty, "candidate": candidate, "candidate, no cluster": alone * [1, 0, 0, 1]}
    for name, row in rows.items():
        print("{:24}{:10.2f}{:15.2f}{:12.2f}{:8.2f}".format(name, *1000 * row))
    on_worker = max(candidate[2] - alone[0], empty[2])
    print(f"A worker's overhead for a candidate: {1000 * on_worker:.2f} ms")
    print(f"A call with one empty task: {1000 * trip:.1f} ms")
    print(f"{MEGABYTES} MB to both workers: {sending:.2f} s")
    project(args.workers, max(candidate[:2]), on_worker, trip)


if __name__ == "__main__":
    main()
