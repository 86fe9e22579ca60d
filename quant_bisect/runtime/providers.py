"""onnxruntime's execution providers, as `--provider` names them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnxruntime as ort

from quant_bisect.errors import InputError, listing

_SUFFIX = "ExecutionProvider"


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Provider:
        """`cuda`, `CUDAExecutionProvider`, or `qnn:backend_type=htp,htp_arch=73`."""
        word, _, rest = (part.strip() for part in text.partition(":"))
        installed = {
            name.removesuffix(_SUFFIX).lower(): name for name in ort.get_available_providers()
        }
        name = installed.get(word.lower().removesuffix(_SUFFIX.lower()))
        if name is None:
            raise InputError(
                f"This onnxruntime has no provider {word!r}. Choose from: {listing(installed)}; "
                "or install the build that has it, such as onnxruntime-gpu or onnxruntime-qnn."
            )
        pairs = [item.partition("=") for item in rest.split(",") if item.strip()]
        if not all(key.strip() and value.strip() for key, _, value in pairs):
            raise InputError(
                f"--provider {text!r}: write its options as {word}:key=value,key=value"
            )
        return cls(name, {key.strip(): value.strip() for key, _, value in pairs})

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU.name


CPU = Provider(f"CPU{_SUFFIX}")
