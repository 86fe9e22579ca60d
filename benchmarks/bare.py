"""The floor: load each model and run it once on each sample. Prints the seconds of the runs."""

import sys
import time
from pathlib import Path

from benchmarks.scoring import load_feeds, ort


def main(samples, count, *models):
    feeds, seconds = load_feeds(sorted(Path(samples).iterdir())[: int(count)]), 0
    for model in models:
        session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        seconds += time.perf_counter() - start
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
