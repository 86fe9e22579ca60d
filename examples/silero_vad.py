"""Cut recordings into the chunks that Silero VAD takes.

    qbisect trace silero_vad.onnx --data speech/ --state state=stateN \
        --processor examples/silero_vad.py:chunks

Needs soundfile and soxr, which the `processors` extra has.
"""

import numpy as np
import soundfile
import soxr

RATE = 16000
CHUNK = 512
CONTEXT = 64
"""Each chunk begins with this many samples from the end of the one before."""


def chunks(path):
    """The state is left out: it starts at zero in each file, and is then fed back."""
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio = channels.mean(axis=1)
    if rate != RATE:
        audio = soxr.resample(audio, rate, RATE)
    padded = np.pad(audio, (CONTEXT, -len(audio) % CHUNK))
    for start in range(0, len(audio), CHUNK):
        yield {"input": padded[None, start : start + CONTEXT + CHUNK], "sr": RATE}
