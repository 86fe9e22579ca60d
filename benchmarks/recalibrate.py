"""`qbisect recalibrate` on a Whisper encoder: time, cosine and WER on clips that it never read."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.models import labels
from benchmarks.timing import exported, qbisect


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m fixtures --calibrate` writes it")
    parser.add_argument("name", help="the model on Hugging Face, for its decoder")
    parser.add_argument("data", type=Path, help="holds speech/transcripts.tsv")
    parser.add_argument("--samples", type=int, default=32, help="given to qbisect; the rest score")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    model, twin, data = exported(args.folder)

    with tempfile.TemporaryDirectory() as scratch:
        rows = {"FP32": (model, ""), "as quantized": (twin, "")}
        for seed in range(args.seeds):
            for title, options in (("MSE", ["--evaluations", 0]), ("MSE and CMA-ES", [])):
                output = Path(scratch, f"{len(rows)}.onnx")
                words = [model, "--samples", args.samples, "--seed", seed, "-o", output, *options]
                rows[f"{title}, seed {seed}"] = output, qbisect("recalibrate", *words, cwd=scratch)

        from benchmarks import scoring

        files = sorted(data.iterdir())[args.samples :]
        feeds, words = scoring.load_feeds(files), scoring.WhisperWords(args.name)
        texts = labels("whisper-tiny", args.data)
        truths = [texts[file.stem] for file in files]
        expected = scoring.outputs(model, feeds)
        print(f"{len(files)} clips")
        for title, (path, spent) in rows.items():
            found = scoring.outputs(path, feeds)
            cosine = scoring.cosine(expected, found)
            wer = scoring.rate(words(found, truths))
            print(f"{title:24} cosine {cosine:.3f}  WER {wer:5.1f}%  {spent}")


if __name__ == "__main__":
    main()
