"""Whisper-tiny's merged decoder through trace, fix and build, and WER with both halves quantized.

The files are those of Xenova/whisper-tiny, which are downloaded.
"""

import argparse
import importlib
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

from benchmarks import scoring
from benchmarks.models import labels, linked
from benchmarks.timing import qbisect

EXAMPLE = Path(__file__).parents[1] / "examples" / "whisper_decoder.py"
HALVES = ("encoder_model", "decoder_model_merged")
FIT_CLIPS = 10


def run(work, *words):
    spent = qbisect(*words, "--json", "result.json", cwd=work, codes=(0, 1))
    print(f"{words[0]:8}{spent}", flush=True)
    return json.loads((work / "result.json").read_text())


def repair(work, encoder, decoder, twin):
    data = ["--data", f"{EXAMPLE}:load"]
    probes = run(work, "trace", decoder, twin, *data)["probes"]
    print(", ".join(f"{probe['label']} {probe['cosine']:.4f}" for probe in probes))
    sound = ["--data", work / "clips", "--processor", "openai/whisper-tiny"]
    for words in (
        [encoder, *sound, "-o", "encoder.onnx"],
        [decoder, *data, "-o", "decoder.onnx"],
        [decoder, *data, "-o", "decoder.trt.onnx", "--target", "tensorrt"],
    ):
        found = run(work, "fix", *words)
        print({key: found[key] for key in ("output", "after", "integer", "latency", "size")})
    built = run(work, "build", "decoder.trt.onnx", *data)
    print({key: built[key] for key in ("engine", "int8_share")})


def marks(example, encoder, decoder, clips, truths):
    encoder, decoder = map(ort.InferenceSession, (encoder, decoder))
    tokenizer, heard = example.processor.tokenizer, []
    for clip in clips:
        tokens = [token for _, token in example.decode(decoder, example.encode(encoder, clip))]
        heard.append(tokenizer.normalize(tokenizer.decode(tokens, skip_special_tokens=True)))
    return scoring.word_marks(heard, [tokenizer.normalize(truths[clip.stem]) for clip in clips])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--samples", type=int, default=60, help="clips to score")
    parser.add_argument("--score-only", action="store_true")
    args = parser.parse_args()
    (work := args.work.resolve() / "decoder").mkdir(parents=True, exist_ok=True)
    exact, theirs = (
        [hf_hub_download("Xenova/whisper-tiny", f"onnx/{half}{end}.onnx") for half in HALVES]
        for end in ("", "_quantized")
    )
    clips = np.random.default_rng(0).permutation(sorted((args.data / "speech").glob("*.flac")))
    fit = linked(work / "clips", clips[:FIT_CLIPS])
    os.environ |= {"ENCODER": exact[0], "DECODER": exact[1], "CLIPS": str(fit)}
    if not args.score_only:
        repair(work, *exact, theirs[1])

    example, ours = importlib.import_module("examples.whisper_decoder"), ("encoder", "decoder")
    pairs = {"FP32": exact, "dynamic INT8": theirs, "fix": [work / f"{x}.onnx" for x in ours]}
    held, truths, found = clips[FIT_CLIPS:][: args.samples], labels("whisper-tiny", args.data), {}
    for name, files in pairs.items():
        found[name] = marks(example, *files, held, truths)
        low, high = scoring.interval(found["FP32"], found[name])
        print(f"{name:14}WER {scoring.rate(found[name]):.2f}%, rise {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
