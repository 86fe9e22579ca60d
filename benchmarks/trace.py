"""`qbisect trace` beside the bare runs and Polygraphy, and against an independent computation."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import cost, exported, qbisect

LOADER = """import numpy
def load_data():
    return (dict(numpy.load(file)) for file in {files!r})
"""


def polygraphy(program, model, twin, files, tensors, scratch):
    (scratch / "loader.py").write_text(LOADER.format(files=list(map(str, files))))
    common = ["--onnxrt", "--onnx-outputs", *tensors, "--data-loader-script", scratch / "loader.py"]
    saved = scratch / "outputs.json"
    first = cost(program, "run", model, *common, "--save-outputs", saved)
    compare = ["--load-outputs", saved, "--compare", "cosine_similarity"]
    second = cost(program, "run", twin, *common, *compare, codes=(0, 1))
    return first.seconds + second.seconds, max(first.megabytes, second.megabytes)


def independent(model, twin, files, tensors):
    import onnx

    from benchmarks import scoring

    sides = []
    for path in (model, twin):
        proto = onnx.load(path)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors[:-1])
        session = scoring.ort.InferenceSession(proto.SerializeToString())
        sides.append(
            zip(*(session.run(tensors, f) for f in scoring.load_feeds(files)), strict=True)
        )
    return [scoring.cosine(a, b) for a, b in zip(*sides, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures --calibrate` writes it")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--polygraphy", default="polygraphy", help="its command")
    args = parser.parse_args()
    model, twin, data = exported(args.folder)
    files = sorted(data.iterdir())

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def trace(count, *models):
            words = ["trace", *models, "--data", data, "--samples", count, "--json", "trace.json"]
            spent = qbisect(*words, cwd=scratch)
            return spent, json.loads((scratch / "trace.json").read_text())

        _, document = trace(args.samples, model, twin)
        tensors = [probe["tensor"] for probe in document["probes"]]
        ours = qbisect("trace", model, "--samples", args.samples, cwd=scratch)
        bare = cost(sys.executable, "-m", "benchmarks.bare", data, args.samples, model, twin)
        seconds, megabytes = polygraphy(
            args.polygraphy, model, twin, files[: args.samples], tensors, scratch
        )
        print(f"qbisect, {args.samples:3} samples {ours}")
        print(f"qbisect, {len(files):3} samples {qbisect('trace', model, cwd=scratch)}")
        print(f"bare runs            {bare}, of which {float(bare.stdout):.1f} s running")
        print(f"Polygraphy           {seconds:6.1f} s {megabytes:6.0f} MB")

        import onnx

        from fixtures.mutations import scramble

        onnx.save(scramble(onnx.load(twin)), scratch / "renamed.onnx")
        _, renamed = trace(args.samples, model, scratch / "renamed.onnx")
    expected = independent(model, twin, files[: args.samples], tensors)
    for name, found in (("as quantized", document), ("renamed", renamed)):
        gap = max(abs(p["cosine"] - e) for p, e in zip(found["probes"], expected, strict=True))
        print(f"{name}: {len(expected)} rows, within {gap:.4f}, cliff {found['cliff']}")


if __name__ == "__main__":
    main()
