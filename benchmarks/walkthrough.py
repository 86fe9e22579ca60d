"""Run the commands of docs/walkthrough.md as they are written, in one shell."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/")
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    (work := args.work / "walkthrough").mkdir(parents=True, exist_ok=True)
    (work / "speech").unlink(missing_ok=True)
    (work / "speech").symlink_to(args.data.resolve() / "speech")
    page = (ROOT / "docs" / "walkthrough.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "COLUMNS": "80"}
    sys.exit(subprocess.run(["bash", "-exc", script], cwd=work, env=environment).returncode)


if __name__ == "__main__":
    main()
