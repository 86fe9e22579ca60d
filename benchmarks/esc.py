"""The first table of the ESC paper on our models, and then its second, the combinations.

The first quantizes every tensor, and the second the layers' inputs, symmetrically.
Each cell is the task's error on held-out samples, by the outside scorer with every Q and DQ run as
written, and the CPU seconds of `quantize`. Cells are kept in WORK/MODEL/esc.json, so that a rerun
goes on from there.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np

import quant_bisect as qb
from benchmarks import scoring
from benchmarks.models import MODELS, exported, labels, shuffled

SIZES = {
    "wav2vec2": (8, 24),
    "whisper-tiny": (8, 24),
    "distilbert": (32, 300),
    "vit": (8, 50),
    "conformer": (4, 12),
}
"""The samples that fit, and those that score. The last model is run only if it is named."""
SCHEMES = {"W8A8": (8, 8), "W4A4": (4, 4), "W4A8": (4, 8)}
PERCENTILES = (99.99, 99.999, 99.9999)
ADDITIONS = ("smoothquant", "bias_correction", "rounding", "noisyquant")
FIRST = {
    "Max": [{"calibrator": "max"}],
    "Percentile": [{"calibrator": "percentile", "percentile": p} for p in PERCENTILES],
    "Entropy": [{"calibrator": "entropy"}],
    "MSE": [{"calibrator": "mse"}],
    "paper": [{"preset": "paper"}],
    "our start": [{"calibrator": "esc", "evaluations": 0}],
    "ours": [{"calibrator": "esc", "evaluations": 33}],
}
PLAIN = {"calibrator": "mse", "tensors": "weighted"}
SECOND = {
    "MSE": [PLAIN],
    **{f"+{name}": [PLAIN | {name: True}] for name in ADDITIONS},
    "+all": [PLAIN | dict.fromkeys(ADDITIONS, True)],
}
SHORT_CLIP_TOKENS = 24


class Subject:
    """A model with its samples. Of speech, the shortest clips are taken."""

    def __init__(self, name, args):
        model, self.folder = MODELS[name], exported(name, args.data, args.work)
        (fit, score), files, known = SIZES[name], shuffled(self.folder), labels(name, args.data)
        fit = args.samples or fit
        if model.data == "speech":
            clips = sorted(
                files, key=lambda f: (args.data / f"speech/{f.stem}.flac").stat().st_size
            )
            files = [file for file in files if file in clips[: fit + score]]
        self.feeds = scoring.load_feeds(files[: fit + score])
        self.truths, self.fit = [known[file.stem] for file in files[: fit + score]], fit
        self.mark, self.task = scoring.marker(model.task, model.hub), model.task
        if model.task == "whisper":
            self.mark = partial(self.mark, most_tokens=SHORT_CLIP_TOKENS)
        self.store = self.folder / "esc.json"
        self.cells = json.loads(self.store.read_text()) if self.store.exists() else {}

    def objective(self, outputs, label):
        errors, total = self.mark([next(iter(outputs.values()))], [label])[0]
        return max(0.0, 1 - errors / total)

    def judged(self, path):
        found = scoring.outputs(path, self.feeds[self.fit :], literal=True)
        return found, scoring.rate(self.mark(found, self.truths[self.fit :]))

    def cell(self, scheme, options):
        key = json.dumps([self.fit, scheme, options])
        if key not in self.cells:
            self.cells[key] = self._measure(scheme, options) if scheme else self._exact()
            self.store.write_text(json.dumps(self.cells))
        return self.cells[key]

    def _exact(self):
        found, error = self.judged(self.folder / "model.onnx")
        np.savez(self.folder / "esc-expected.npz", *found)
        return {"error": error}

    def _measure(self, scheme, options):
        labelled = [
            f | {"labels": np.array([x])} for f, x in zip(self.feeds, self.truths, strict=True)
        ]
        weight_bits, activation_bits = SCHEMES[scheme]
        task = "accuracy" if self.task == "top-1" else self.objective
        common = {"objective": task} if "preset" in options else {"tensors": "all"}
        start = time.process_time()
        result = qb.quantize(
            self.folder / "model.onnx",
            data=labelled[: self.fit],
            eval_data=labelled[-1:],
            output=self.folder / "esc.onnx",
            weight_bits=weight_bits,
            activation_bits=activation_bits,
            symmetric=True,
            workdir=self.folder / ".qbisect",
            **common | options,
        )
        seconds, (found, error) = time.process_time() - start, self.judged(result.output)
        cosine = scoring.cosine(list(np.load(self.folder / "esc-expected.npz").values()), found)
        return {"error": error, "cosine": cosine, "seconds": seconds, "passes": result.passes}


def show(subjects, scheme, columns):
    print(f"\n| {scheme}: error % (cosine, CPU s, passes) | FP32 | " + " | ".join(columns) + " |")
    for name, subject in subjects.items():
        cells = [name, f"{subject.cell(None, {})['error']:.1f}"]
        for options in columns.values():
            tried = (subject.cell(scheme, one) for one in options)
            best = min(tried, key=lambda cell: (cell["error"], -cell["cosine"]))
            passes = f", {best['passes']}" * bool(best["passes"])
            details = f"{best['cosine']:.3f}, {best['seconds']:.0f}{passes}"
            cells.append(f"{best['error']:.1f} ({details})")
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/, images/ and text/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=[*SIZES][:-1])
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=["W8A8", "W4A4"])
    parser.add_argument("--combinations", nargs="*", choices=SCHEMES, default=["W4A8"])
    parser.add_argument("--samples", type=int, help="to fit on; the paper takes 100")
    args = parser.parse_args()
    subjects = {name: Subject(name, args) for name in args.models}
    for scheme in args.schemes:
        show(subjects, scheme, FIRST)
    for scheme in args.combinations:
        show(subjects, scheme, SECOND)


if __name__ == "__main__":
    main()
