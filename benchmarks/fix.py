"""`fix` beside its peers: the same samples calibrate all, and one outside scorer judges every file.

What has been measured is kept in WORK/MODEL/fix.json, so that a rerun goes on from there.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import scoring
from benchmarks.models import MODELS, exported, labels, linked, shuffled
from benchmarks.timing import cost, qbisect

REPORTED = 5
OURS = {"fix": (), "fix-minimal": ("ort.onnx", "--minimal")}


def make(tool, name, folder, args):
    if tool in OURS:
        words = ["model.onnx", *OURS[tool], "--data", "fit", "--eval-data", "report"]
        return qbisect("fix", *words, "-o", f"{tool}.onnx", cwd=folder, codes=(0, 1))
    files = [folder / "model.onnx", folder / "fit", folder / f"{tool}.onnx"]
    cnn = [] if MODELS[name].transformer else ["--cnn"]
    limited = ["timeout", args.timeout, args.peers, "-m", "benchmarks.peers"]
    return cost(*limited, tool, *files, *cnn, codes=(0, 1, 124))


def measure(name, args):
    model, folder = MODELS[name], exported(name, args.data, args.work)
    files, store = shuffled(folder), folder / "fix.json"
    linked(folder / "fit", files[: model.fit])
    linked(folder / "report", files[model.fit :][:REPORTED])
    rows = json.loads(store.read_text()) if store.exists() else {}
    for tool in (tool for tool in args.tools if tool not in rows):
        (folder / f"{tool}.onnx").unlink(missing_ok=True)
        spent = make(tool, name, folder, args)
        rows[tool] = {"seconds": spent.seconds, "megabytes": spent.megabytes}
        store.write_text(json.dumps(rows))

    files = files[model.fit :][: model.score]
    feeds, reference = scoring.load_feeds(files), folder / "model.onnx"
    made = {tool: path for tool in args.tools if (path := folder / f"{tool}.onnx").exists()}
    if not (folder / "expected.npz").exists():
        np.savez(folder / "expected.npz", *scoring.outputs(reference, feeds))
    expected = list(np.load(folder / "expected.npz").values())
    known = labels(name, args.data)
    truths = [known[file.stem] for file in files] if model.task else None
    for tool, path in ((tool, path) for tool, path in made.items() if "error" not in rows[tool]):
        found = scoring.outputs(path, feeds if tool in OURS else feeds[: args.peer_samples])
        rows[tool]["error"] = 1 - scoring.cosine(expected[: len(found)], found)
        rows[tool]["integer"] = scoring.integer_weights(reference, path)
        if tool in OURS and args.peer_samples:
            some = slice(args.peer_samples)
            rows[tool]["shared"] = 1 - scoring.cosine(expected[some], found[some])
        if tool in OURS and truths:
            mark = scoring.marker(model.task, model.hub)
            exact = np.array(rows.setdefault("float marks", []) or mark(expected, truths))
            marks, rows["float marks"] = mark(found, truths), exact.tolist()
            rates = scoring.rate(exact), scoring.rate(marks)
            rows[tool]["task"] = [*rates, *scoring.interval(exact, marks)]
        store.write_text(json.dumps(rows))
    usual = sorted(feeds, key=lambda feed: sum(x.size for x in feed.values()))[len(feeds) // 2]
    exact, *times = scoring.latencies([reference, *made.values()], usual)
    show(
        name,
        len(feeds),
        exact,
        {tool: rows[tool] for tool in args.tools},
        zip(made, times, strict=True),
    )


def show(name, count, exact, rows, times):
    times = dict(times)
    print(f"\n{name}: {count} samples, {exact:.1f} ms in FP32")
    print(f"{'':15}{'1 - cos':>9}{'speed':>8}{'integer':>9}{'time':>9}{'memory':>10}")
    for tool, row in rows.items():
        figures = f"{'did not finish':>26}"
        if tool in times:
            error = row.get("shared", row["error"])
            figures = f"{error:9.5f}{exact / times[tool]:7.2f}x{row['integer']:9.1%}"
        print(f"{tool:15}{figures}{row['seconds']:7.1f} s{row['megabytes']:7.0f} MB")
    for tool, row in ((tool, row) for tool, row in rows.items() if "task" in row):
        task = "task error {:.2f}% in FP32 and {:.2f}%; the rise is from {:+.2f} to {:+.2f}"
        print(f"{tool}: 1 - cos {row['error']:.5f}; {task.format(*row['task'])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/, images/ and text/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--peers", required=True, help="the Python that has NNCF and onnxsim")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--tools", nargs="+", default=["ort", "ort-layers", "nncf", "onnxsim", "fix"]
    )
    parser.add_argument("--peer-samples", type=int, help="compare with the peers on only so many")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for a peer")
    args = parser.parse_args()
    for name in args.models:  # A child's peak memory counts its parent's, so each starts afresh.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(measure, name, args).result()


if __name__ == "__main__":
    main()
