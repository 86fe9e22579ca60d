"""`qbisect trace` against an independent computation."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timing import exported, qbisect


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
    args = parser.parse_args()
    model, twin, data = exported(args.folder)
    files = sorted(data.iterdir())

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def trace(quantized):
            words = ["--data", data, "--samples", args.samples, "--json", "trace.json"]
            qbisect("trace", model, quantized, *words, cwd=scratch)
            return json.loads((scratch / "trace.json").read_text())

        import onnx

        from fixtures.mutations import scramble

        onnx.save(scramble(onnx.load(twin)), scratch / "renamed.onnx")
        document, renamed = trace(twin), trace(scratch / "renamed.onnx")
    tensors = [probe["tensor"] for probe in document["probes"]]
    expected = independent(model, twin, files[: args.samples], tensors)
    for name, found in (("as quantized", document), ("renamed", renamed)):
        gap = max(abs(p["cosine"] - e) for p, e in zip(found["probes"], expected, strict=True))
        print(f"{name}: {len(expected)} rows, within {gap:.4f}, cliff {found['cliff']}")


if __name__ == "__main__":
    main()
