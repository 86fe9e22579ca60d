"""Draw the README's picture: the real terminal output of `qbisect trace`, as SVG."""

import argparse
import io
import re
from pathlib import Path

from rich.console import Console

from quant_bisect import trace
from quant_bisect.report.trace import show_trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    console = Console(file=io.StringIO(), record=True, width=80, markup=False, highlight=False)
    show_trace(console, trace(args.model, samples=5))
    picture = console.export_svg(title="qbisect trace model.onnx")
    args.output.write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    main()
