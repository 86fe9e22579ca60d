"""Score ONNX files with plain onnxruntime and NumPy, sharing no code with the product."""

import csv
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort


def load_feeds(files):
    return [dict(np.load(file)) for file in files]


def outputs(model, feeds):
    session = ort.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    return [session.run(None, feed)[0] for feed in feeds]


def cosine(expected, actual):
    """The mean cosine along the last axis, over all tokens of all samples."""
    each = [
        (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1) + 1e-12)
        for a, b in zip(expected, actual, strict=True)
    ]
    return float(np.concatenate([values.ravel() for values in each]).mean())


def agreement(expected, actual):
    pairs = zip(expected, actual, strict=True)
    return float(np.concatenate([(a.argmax(-1) == b.argmax(-1)).ravel() for a, b in pairs]).mean())


class WhisperWer:
    """Word error rate of encoder outputs, through the float decoder with greedy search."""

    def __init__(self, name, transcripts, files):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
        self._tokenizer = transformers.WhisperTokenizer.from_pretrained(name)
        with Path(transcripts).open(encoding="utf-8") as rows:
            texts = dict(csv.reader(rows, delimiter="\t", quoting=csv.QUOTE_NONE))
        self._truth = [self._tokenizer.normalize(texts[Path(file).stem]) for file in files]

    def __call__(self, hidden_states):
        import jiwer
        import torch
        from transformers.modeling_outputs import BaseModelOutput

        heard = []
        for start in range(0, len(hidden_states), 8):
            batch = torch.from_numpy(np.concatenate(hidden_states[start : start + 8]))
            tokens = self._model.generate(
                encoder_outputs=BaseModelOutput(batch),
                language="en",
                task="transcribe",
                max_new_tokens=96,
            )
            heard += self._tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return 100 * jiwer.wer(self._truth, [self._tokenizer.normalize(text) for text in heard])
