"""The word error rate of a Whisper encoder, through the float decoder of transformers.

    qbisect gate model.onnx --labels transcripts.tsv --objective examples/whisper_wer.py:wer

Needs torch and transformers. Set WHISPER to the checkpoint that the encoder came from, by name or
as a folder; transformers downloads a name that it has not cached.
"""

import os

import jiwer
import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer
from transformers.modeling_outputs import BaseModelOutput

CHECKPOINT = os.environ.get("WHISPER", "openai/whisper-tiny")
MOST_TOKENS = 160
"""A damaged encoder can make the decoder repeat itself for ever."""

model = WhisperForConditionalGeneration.from_pretrained(CHECKPOINT).eval()
tokenizer = WhisperTokenizer.from_pretrained(CHECKPOINT)
english = {"language": "en"} if model.generation_config.is_multilingual else {}


def wer(outputs, transcript):
    """One clip's rate, weighted by its words, so that the set's figure is the corpus WER."""
    (hidden,) = outputs.values()
    encoded = BaseModelOutput(last_hidden_state=torch.from_numpy(hidden))
    tokens = model.generate(encoder_outputs=encoded, max_new_tokens=MOST_TOKENS, **english)
    heard = tokenizer.normalize(tokenizer.decode(tokens[0], skip_special_tokens=True))
    said = tokenizer.normalize(transcript)
    return jiwer.wer(said, heard), len(said.split())


wer.lower_is_better = True
