"""Measure a row's cells. Each run is a process of its own, in an empty folder, with no cache."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.jobs import Subject
from benchmarks.speed.rivals import RIVALS, steps
from benchmarks.timing import cost, qbisect

PATIENCE, LEAST_PATIENCE = 2.2, 10
"""A peer is stopped at this multiple of our time, which is beyond the target, or these seconds."""
TIMED_OUT = 124


class Cells:
    def __init__(self, path):
        self._path = path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def get(self, key, measure, again=False):
        if again or key not in self._known:
            self._known[key] = measure()
            self._path.write_text(json.dumps(self._known, indent=1))
        return self._known[key]


@dataclass(frozen=True)
class Meter:
    subject: Subject
    cells: Cells
    python: str
    """The peers'."""
    again: bool

    def measure(self, command):
        """Our cell, and each peer's."""
        self._make_twins(command)
        ours = self.cells.get(self._key(command), lambda: self._ours(command), self.again)
        limit = max(PATIENCE * ours["cli"], LEAST_PATIENCE)
        return ours, {name: self._peer(name, limit, ours) for name in RIVALS.get(command, ())}

    def _key(self, *words):
        return " ".join([self.subject.name, *words])

    def _scratch(self):
        return tempfile.TemporaryDirectory(dir=self.subject.folder)

    def _make_twins(self, command):
        subject = self.subject
        self._peer("onnxruntime", 0, {})  # Its file is the twin, so it has no time limit.
        if command == "build" and not subject.symmetric.exists():
            words = ["--data", subject.data, "--symmetric", "--calibrator", "max"]
            with self._scratch() as scratch:
                qbisect("quantize", subject.model, *words, "-o", subject.symmetric, cwd=scratch)

    def _ours(self, command):
        models, options = self.subject.job(command)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with self._scratch() as scratch:
            cli = qbisect(command, *models, *flags, cwd=scratch, codes=(0, 1))
        with self._scratch() as scratch:
            job = json.dumps([command, models, options], default=str)
            call = json.loads(self._run("call", job, cwd=scratch).stdout)
            floor = self._floor(command, call["passes"], Path(scratch))
        return {"cli": cli.seconds, "megabytes": cli.megabytes, "floor": floor, **call}

    def _floor(self, command, passes, scratch):
        """One start of Python, each model loaded once, and the passes at their measured pace."""
        subject = self.subject
        if command == "build":
            return self._run("engine", subject.symmetric, subject.data, cwd=scratch).seconds
        made = command in ("fix", "quantize")
        exact = self._kept_pace("float", subject.model)
        twin = (
            self._pace(scratch / "output.onnx") if made else self._kept_pace("twin", subject.twin)
        )
        paces = zip((exact, twin), passes, strict=True)
        return exact["start"] + sum(pace["load"] + count * pace["pass"] for pace, count in paces)

    def _kept_pace(self, role, model):
        return self.cells.get(self._key("pace", role), lambda: self._pace(model))

    def _pace(self, model):
        spent = self._run("floor", model, self.subject.data)
        pace = json.loads(spent.stdout)
        return pace | {"start": spent.seconds - pace["working"]}

    def _peer(self, name, limit, ours):
        return self.cells.get(self._key("peer", name), lambda: self._rival(name, limit, ours))

    def _rival(self, name, limit, ours):
        seconds = megabytes = 0
        with self._scratch() as scratch:
            for step in steps(name, self.subject, self.python, ours.get("tensors"), Path(scratch)):
                left = limit and max(limit - seconds, 0.01)
                codes = range(-64, 256) if limit else (0,)
                spent = cost("timeout", left, *step, cwd=scratch, codes=codes)
                seconds, megabytes = seconds + spent.seconds, max(megabytes, spent.megabytes)
                if spent.code:
                    break
        stopped = spent.code == TIMED_OUT
        failed = bool(spent.code) and not stopped and "Mismatched outputs" not in spent.stdout
        return {"seconds": seconds, "megabytes": megabytes, "stopped": stopped, "failed": failed}

    def _run(self, module, *words, cwd=None):
        return cost(sys.executable, "-m", f"benchmarks.speed.{module}", *words, cwd=cwd)
