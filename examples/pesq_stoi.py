"""PESQ and STOI of a speech enhancer, whose one output is a waveform at 16 kHz.

    qbisect gate model.onnx --objective examples/pesq_stoi.py:stoi

Needs `pip install pesq pystoi`. Each sample's `labels` is its clean waveform.
"""

import pesq as p862
import pystoi

RATE = 16_000
LOWEST_PESQ = 1.0


def stoi(outputs, clean):
    return pystoi.stoi(*_aligned(outputs, clean), RATE)


def pesq(outputs, clean):
    """A tenth of wide-band PESQ, so that 31.4 points are a PESQ of 3.14."""
    clean, enhanced = _aligned(outputs, clean)
    return (p862.pesq(RATE, clean, enhanced, "wb") if enhanced.any() else LOWEST_PESQ) / 10


def _aligned(outputs, clean):
    """Strided models give a few samples more or fewer than they take."""
    (enhanced,) = outputs.values()
    length = min(clean.size, enhanced.size)
    return clean.ravel()[:length], enhanced.ravel()[:length]
