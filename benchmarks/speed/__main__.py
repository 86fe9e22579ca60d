"""Time each command, through the CLI and the API, beside its floor and its fastest peer.

The target is half of the peer's time, or 1.25 times the floor if that is more. What has been
measured is kept in WORK/speed/cells.json, so that a rerun goes on from there.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.speed.jobs import COMMANDS, SIZES, prepared
from benchmarks.speed.measuring import Cells, Meter
from benchmarks.timing import cost

OF_PEER, OF_FLOOR, HELP_SECONDS = 0.5, 1.25, 0.2
LINE = "{:14}{:12}{:>8}{:>8}{:>8}{:>16}  {:14}{:>8}{:>9}{:>8}{:>7} {}"
HEADING = "model,command,CLI s,API s,floor s,float + int8,peer,peer s,peak MB,target,ratio,"
WARM_UP = "import cma, onnx.reference.ops, onnxruntime.quantization, quant_bisect.report.pages"


def line(model, command, ours, peers):
    """A peer that was stopped counts as if it had finished then, and one that failed does not."""
    done = {name: peer for name, peer in peers.items() if not peer["failed"]}
    name = min(done, key=lambda name: (done[name]["stopped"], done[name]["seconds"]), default=None)
    least = min((peer["seconds"] for peer in done.values()), default=0)
    target = max(OF_PEER * least, OF_FLOOR * ours["floor"])
    times = (f"{ours[key]:.2f}" for key in ("cli", "api", "floor"))
    passes = "{:.1f} + {:.1f}".format(*ours["passes"])
    peer = f"{'>' * done[name]['stopped']}{done[name]['seconds']:.2f}" if name else ""
    notes = [f"({failed} failed)" for failed in peers if failed not in done]
    figures = [*times, passes, name or "none", peer, f"{ours['megabytes']:.0f}"]
    return LINE.format(model, command, *figures, *verdict(ours["cli"], target, *notes))


def verdict(seconds, target, *notes):
    words = ["MISS"] * (seconds > target) + list(notes)
    return f"{target:.2f}", f"{seconds / target:.2f}", " ".join(words)


def help_line():
    """The first run compiles the bytecode."""
    seconds = [cost(sys.executable, "-m", "quant_bisect", "--help").seconds for _ in range(2)][1]
    return LINE.format("", "--help", f"{seconds:.2f}", *[""] * 6, *verdict(seconds, HELP_SECONDS))


def share_environment(folder):
    """Every process finds this checkout, and has bytecode as it would after `pip install`."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])


def warm_up(peers):
    cost(sys.executable, "-c", f"{WARM_UP}, polygraphy.tools, quant_bisect.cli.session")
    cost(sys.executable, "-m", "compileall", "-q", Path(__file__).parents[2] / "quant_bisect")
    cost(peers, "-c", "import benchmarks.peers, onnxsim, nncf.onnx.quantization.quantize_model")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/, images/ and text/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--peers", required=True, help="the Python that has NNCF and onnxsim")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--again", action="store_true", help="remeasure all but the peers")
    args = parser.parse_args()
    work = args.work.resolve()
    share_environment(work / "speed")
    warm_up(args.peers)
    cells = Cells(work / "speed" / "cells.json")
    print(LINE.format(*HEADING.split(",")), help_line(), sep="\n")
    for name in args.models:
        meter = Meter(prepared(name, args.data.resolve(), work), cells, args.peers, args.again)
        for command in args.commands:
            print(line(name, command, *meter.measure(command)), flush=True)


if __name__ == "__main__":
    main()
