"""What one candidate of the search costs, beside a whole run of the quantized model."""

import argparse
import time
from pathlib import Path

from benchmarks.scoring import load_feeds, ort
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.pair import pair_up
from quant_bisect.graph.reading import read
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.selectors import select
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import Runtime

CANDIDATES = 10


def seconds(work):
    """The second run, since the first fills the caches."""
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures --calibrate` writes it")
    parser.add_argument("--layers", default="L7")
    parser.add_argument("--samples", type=int, default=2)
    args = parser.parse_args()
    feeds = load_feeds(sorted((args.folder / "model.samples").iterdir())[: args.samples])
    pair = pair_up(read(args.folder / "model.onnx"), read(args.folder / "model.int8.onnx"))
    grids = [
        (g, g.members[0].encoding)
        for g in select(pair, args.layers).groups(pair, find_groups(pair.twin))
    ]
    recipes = [
        UNCHANGED.then(
            edit for g, old in grids for edit in g.set_to(old.with_scale(old.scale * 0.9**n))
        )
        for n in range(1, CANDIDATES + 1)
    ]
    with Runtime() as runtime:
        evaluator, cases = (
            Evaluator(runtime, pair, pair.objective),
            list(Answers(runtime, pair).cases(feeds)),
        )
        ours = seconds(lambda: evaluator.losses(recipes, cases)) / CANDIDATES
    session = ort.InferenceSession(str(pair.twin.path))
    whole = seconds(lambda: [session.run(None, feed) for feed in feeds])
    print(f"candidate {ours:.3f} s, whole run {whole:.3f} s, ratio {ours / whole:.2f}")


if __name__ == "__main__":
    main()
