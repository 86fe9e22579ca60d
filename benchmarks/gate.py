"""`qbisect gate` on some twins of one model: its verdicts, and its time beside the bare runs."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import cost, qbisect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures` writes it")
    parser.add_argument("twins", nargs="+", type=Path)
    parser.add_argument("--samples", type=int, default=10)
    args = parser.parse_args()
    model, data = (args.folder.resolve() / f"model.{end}" for end in ("onnx", "samples"))
    for twin in (path.resolve() for path in args.twins):
        with tempfile.TemporaryDirectory() as scratch:
            words = ["gate", model, twin, "--samples", args.samples]
            ours = qbisect(*words, cwd=scratch, codes=(0, 1))
            qbisect(*words, "--json", "gate.json", cwd=scratch, codes=(0, 1))
            result = json.loads(Path(scratch, "gate.json").read_text())
        bare = cost(sys.executable, "-m", "benchmarks.bare", data, args.samples, model, twin)
        verdict = "passes" if result["passed"] else "fails"
        print(f"{twin.name} {verdict} in {ours}; bare {bare} ({float(bare.stdout):.1f} s running)")
        for check in result["checks"]:
            print(f"  {'ok  ' if check['passed'] else 'FAIL'} {check['name']} {check['value']:.4f}")


if __name__ == "__main__":
    main()
