"""What each runtime accepts, how a graph is converted for it, and building engines."""

from enum import StrEnum


class Target(StrEnum):
    ORT = "ort"
    TENSORRT = "tensorrt"
    NPU = "npu"
