"""Score ONNX files with plain onnxruntime and NumPy, sharing no code with the product."""

import os
import tempfile
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort


def load_feeds(files):
    return [dict(np.load(file)) for file in files]


def outputs(model, feeds, literal=False):
    """If `literal`, every Q and DQ runs as written, as a simulation of another device."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", str(int(literal)))
    session = ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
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


def latencies(models, feed, seconds=2.0):
    """Median milliseconds at default settings. The models take turns, so that drift hits all."""
    sessions = [ort.InferenceSession(str(model)) for model in models]
    times = [[] for _ in models]
    for _ in range(3):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(0.2)  # Until the last session's threads stop spinning.
            session.run(None, feed)
            end = time.perf_counter() + seconds / 3
            while (start := time.perf_counter()) < end:
                session.run(None, feed)
                own.append(time.perf_counter() - start)
    return [1000 * float(np.median(own)) for own in times]


def integer_weights(reference, model):
    """The share of the reference's weights that the optimised graph gives to 8-bit kernels."""

    def weights(path, places):
        graph = onnx.load(path, load_external_data=False).graph
        sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in graph.initializer}
        nodes = (node for node in graph.node if node.op_type in places)
        return sum(sizes.get(node.input[places[node.op_type]], 0) for node in nodes)

    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/model.onnx", 3
        ort.InferenceSession(str(model), options)
        kernels = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}
        integer = weights(options.optimized_model_filepath, kernels)
    return integer / weights(reference, {"MatMul": 1, "Gemm": 1, "Conv": 1})


def rate(marks):
    """In percent, from each sample's errors and its number of words or decisions."""
    return 100 * float(marks[:, 0].sum() / marks[:, 1].sum())


def interval(exact, marks):
    """95%, of the rise in the error rate, by a paired bootstrap."""
    draws = np.random.default_rng(0).integers(len(marks), size=(2000, len(marks)))
    return np.percentile([rate(marks[d]) - rate(exact[d]) for d in draws], [2.5, 97.5]).tolist()


def top1_marks(logits, labels):
    return np.array(
        [(x.argmax() != label, 1) for x, label in zip(logits, labels, strict=True)], int
    )


def word_marks(heard, truths):
    import jiwer

    edits = (jiwer.process_words(truth, text) for text, truth in zip(heard, truths, strict=True))
    return np.array(
        [
            (e.substitutions + e.deletions + e.insertions, e.hits + e.substitutions + e.deletions)
            for e in edits
        ]
    )


def _transformers():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class CtcWords:
    def __init__(self, name):
        self.tokenizer = _transformers().AutoTokenizer.from_pretrained(name)

    def __call__(self, logits, truths):
        return word_marks([self.tokenizer.decode(x[0].argmax(-1)) for x in logits], truths)


class WhisperWords:
    """Encoder outputs go through the float decoder, with greedy search."""

    def __init__(self, name):
        transformers = _transformers()
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
        self._tokenizer = transformers.WhisperTokenizer.from_pretrained(name)

    def __call__(self, hidden_states, truths, most_tokens=96):
        import torch
        from transformers.modeling_outputs import BaseModelOutput

        heard = []
        for start in range(0, len(hidden_states), 10):
            batch = torch.from_numpy(np.concatenate(hidden_states[start : start + 10]))
            tokens = self._model.generate(
                encoder_outputs=BaseModelOutput(batch),
                language="en",
                task="transcribe",
                max_new_tokens=most_tokens,
            )
            heard += self._tokenizer.batch_decode(tokens, skip_special_tokens=True)
        normalize = self._tokenizer.normalize
        return word_marks(list(map(normalize, heard)), list(map(normalize, truths)))


def marker(task, name):
    """What turns outputs and labels into marks."""
    return {"whisper": WhisperWords, "ctc": CtcWords}[task](name) if task != "top-1" else top1_marks
