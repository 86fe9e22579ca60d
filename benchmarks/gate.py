"""`qbisect gate` on some twins of one model: its verdicts and its checks."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timing import qbisect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures` writes it")
    parser.add_argument("twins", nargs="+", type=Path)
    parser.add_argument("--samples", type=int, default=10)
    args = parser.parse_args()
    model = args.folder.resolve() / "model.onnx"
    for twin in (path.resolve() for path in args.twins):
        with tempfile.TemporaryDirectory() as scratch:
            words = ["gate", model, twin, "--samples", args.samples]
            qbisect(*words, "--json", "gate.json", cwd=scratch, codes=(0, 1))
            result = json.loads(Path(scratch, "gate.json").read_text())
        print(twin.name, "passes" if result["passed"] else "fails")
        for check in result["checks"]:
            print(f"  {'ok  ' if check['passed'] else 'FAIL'} {check['name']} {check['value']:.4f}")


if __name__ == "__main__":
    main()
