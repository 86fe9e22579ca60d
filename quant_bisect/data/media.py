"""Decode audio and images. Needs the `processors` extra."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from quant_bisect.errors import InputError
from quant_bisect.metrics import Array


def read_audio(path: Path, rate: int) -> Array:
    """The mean of the channels, at `rate`."""
    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is not audio ({error}). Remove it, or save it as WAV.") from error
    if not channels.size:
        raise InputError(f"{path} holds no sound. Remove it.")
    if not np.isfinite(channels).all():
        raise InputError(f"{path} holds NaN or infinity. Repair or remove that sample.")
    mono: Array = channels.mean(axis=1)
    return mono if own_rate == rate else np.asarray(soxr.resample(mono, own_rate, rate))


def read_image(path: Path, mode: str) -> Any:
    """Upright, with 8 bits for each channel of `mode`."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is not an image ({error}). Remove it, or save it as PNG."
        ) from error
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(
            f"{path} has 32-bit pixels, whose range is not known. Save it with 8 or 16 bits, or "
            "give --processor FILE.py:FUNCTION."
        )
    return image.convert("RGBA").convert(mode)
