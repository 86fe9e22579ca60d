"""What bare onnxruntime takes to load a model, and for one pass over a sample. Prints JSON.

The pass is the faster of two ways: all cores on one sample, and a sample on each core.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnxruntime as ort

LEAST_SECONDS = 0.4


def measure(model, feeds, threads, lanes):
    """The seconds of loading, and the mean of a pass. The first pass of each lane is included."""
    options, start = ort.SessionOptions(), time.perf_counter()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    loaded = time.perf_counter()

    def lane(place):
        for count, feed in enumerate(islice(cycle(feeds), place, None, lanes), 1):
            session.run(None, feed)
            if (seconds := time.perf_counter() - loaded) > LEAST_SECONDS:
                return count / seconds
        raise ValueError("There are no samples.")

    with ThreadPoolExecutor(lanes) as pool:
        return loaded - start, 1 / sum(pool.map(lane, range(lanes)))


def main(model, samples):
    feeds = [dict(np.load(file)) for file in sorted(Path(samples).iterdir())]
    cores, start = len(os.sched_getaffinity(0)), time.perf_counter()
    loads, passes = zip(
        measure(model, feeds, cores, 1), measure(model, feeds, 1, cores), strict=True
    )
    working = time.perf_counter() - start
    print(json.dumps({"load": min(loads), "pass": min(passes), "working": working}))


if __name__ == "__main__":
    main(*sys.argv[1:])
