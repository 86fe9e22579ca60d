"""Samples for a Whisper decoder, made by running its encoder and then decoding with it.

    qbisect trace decoder.onnx decoder.int8.onnx --data examples/whisper_decoder.py:load

It takes a decoder as Optimum exports it: with past, and merged under an If. Set ENCODER and DECODER
to the float files, CLIPS to a folder of 16 kHz audio, and WHISPER to the checkpoint's name. Needs
transformers and soundfile.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
import soundfile
from transformers import WhisperProcessor

processor = WhisperProcessor.from_pretrained(os.environ.get("WHISPER", "openai/whisper-tiny"))
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 160
EVERY = 6
"""Steps of one clip are much alike, so only these are kept."""


def encode(encoder, clip):
    audio, rate = soundfile.read(clip, dtype="float32")
    features = processor(audio, sampling_rate=rate, return_tensors="np").input_features
    return encoder.run(None, {"input_features": features})[0]


def decode(decoder, hidden):
    """Greedy search. Yields each step's inputs, and the token that follows.

    The prompt too goes in a token at a time: TensorRT-RTX builds this graph for one length only.
    """
    feed = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in decoder.get_inputs()
        if value.name.startswith("past_key_values")
    }
    tokens, names = processor.tokenizer.convert_tokens_to_ids(PROMPT), decoder.get_outputs()[1:]
    for step in range(MOST_TOKENS):
        feed |= {
            "input_ids": np.array([[tokens[step]]]),
            "encoder_hidden_states": hidden,
            "use_cache_branch": np.array([step > 0]),
        }
        logits, *cache = decoder.run(None, feed)
        if step + 1 == len(tokens):
            tokens.append(int(logits[0, -1].argmax()))
        yield dict(feed), tokens[step + 1]
        if tokens[-1] == processor.tokenizer.eos_token_id:
            return
        for output, value in zip(names, cache, strict=True):
            name = output.name.replace("present", "past_key_values")
            if name in feed and value.size:  # The encoder's part is made only in the first step.
                feed[name] = value


def load():
    encoder, decoder = (ort.InferenceSession(os.environ[name]) for name in ("ENCODER", "DECODER"))
    for clip in sorted(Path(os.environ["CLIPS"]).glob("*.flac")):
        for step, (feed, _) in enumerate(decode(decoder, encode(encoder, clip))):
            if step % EVERY == 0:
                yield feed
