"""`qbisect diagnose`: its findings, and its cure on samples that it never read."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timing import exported, qbisect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures --calibrate` writes it")
    parser.add_argument("--samples", type=int, default=32, help="given to qbisect; the rest score")
    args = parser.parse_args()
    model, twin, data = exported(args.folder)
    files = sorted(data.iterdir())

    with tempfile.TemporaryDirectory() as scratch:
        words = [model, "--samples", args.samples, "--json", "found.json", "-o", "cured.onnx"]
        print(f"qbisect {qbisect('diagnose', *words, cwd=scratch)}")
        found = json.loads(Path(scratch, "found.json").read_text())
        for finding in found["findings"]:
            born = finding["evidence"].get("born_in", "")
            print(f"  {finding['cause']}, {len(finding['tensors'])} tensors {born}")

        from benchmarks import scoring

        feeds = scoring.load_feeds(files[args.samples :])
        expected = scoring.outputs(model, feeds)
        for title, path in (("as quantized", twin), ("cured", Path(scratch, "cured.onnx"))):
            actual = scoring.outputs(path, feeds)
            figures = f"cosine {scoring.cosine(expected, actual):.3f}"
            if found["before"]["top1"] is not None:
                figures += f", top-1 agreement {scoring.agreement(expected, actual):.0%}"
            print(f"{title}, on {len(feeds)} other samples: {figures}")


if __name__ == "__main__":
    main()
