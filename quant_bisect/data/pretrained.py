"""A Hugging Face feature extractor, image processor or tokenizer, fitted to a model's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.data.folders import Kind
from quant_bisect.data.inputs import Input, required
from quant_bisect.errors import InputError, listing
from quant_bisect.metrics import Array

_OWN = "give --processor FILE.py:FUNCTION"


@dataclass(frozen=True)
class Pretrained:
    name: str
    kind: Kind
    tool: Any

    @classmethod
    def load(cls, name: str, kind: Kind) -> Pretrained:
        """No code from the repository is run, and no weights are read."""
        try:
            import transformers

            import quant_bisect.data.media  # noqa: F401
        except (ImportError, OSError) as error:
            raise InputError(
                f"--processor {name} needs an extra ({error}). "
                "Run: pip install transformers soundfile soxr pillow"
            ) from error
        auto = {
            Kind.AUDIO: "AutoFeatureExtractor",
            Kind.IMAGES: "AutoImageProcessor",
            Kind.TEXT: "AutoTokenizer",
        }
        with _blaming(f"--processor {name} cannot be loaded for {kind}", "Check the name"):
            tool = getattr(transformers, auto[kind]).from_pretrained(name, trust_remote_code=False)
            if kind is Kind.TEXT and len(tool) <= len(tool.all_special_ids):
                raise ValueError("it has no vocabulary")
            if kind is Kind.AUDIO and not getattr(tool, "sampling_rate", None):
                raise ValueError("it has no sampling rate")
        return cls(name, kind, tool)

    def prepare(self, item: Path | str, inputs: Sequence[Input]) -> Feed:
        """The processor's outputs, under the names of the inputs."""
        names = self._names(inputs)
        main = next(spec for spec in inputs if names.get(spec.name) == self._main)
        with _blaming(f"--processor {self.name} failed on {str(item)[-80:]}", "Remove that sample"):
            if isinstance(item, str):
                made = self._tokens(item, main)
            elif self.kind is Kind.AUDIO:
                made = self._features(item, main, masked=len(names) > 1)
            else:
                made = self._pixels(item, main)
        feed = {name: np.asarray(made[own]) for name, own in names.items() if own in made}
        if len(feed) < len(names) or not main.accepts(feed[main.name].shape):
            given = listing(f"{name} {list(np.shape(value))}" for name, value in made.items())
            raise self._unfit(given, inputs)
        return feed

    @property
    def _main(self) -> str:
        return str(self.tool.model_input_names[0])

    def _names(self, inputs: Sequence[Input]) -> dict[str, str]:
        """The output for each input. The only input, or the only stranger, takes the main one."""
        names = {spec.name: spec.name for spec in required(inputs)}
        if self._main in names:
            return names
        known = {*self.tool.model_input_names, "attention_mask", "token_type_ids", "position_ids"}
        strangers = [name for name in names if name not in known]
        if len(strangers) != 1:
            raise self._unfit(listing(self.tool.model_input_names), inputs)
        return names | {strangers[0]: self._main}

    def _unfit(self, given: str, inputs: Sequence[Input]) -> InputError:
        return InputError(
            f"--processor {self.name} gives {given}, but the model takes "
            f"{listing(required(inputs))}. Name the model's own processor, or {_OWN}."
        )

    def _tokens(self, text: str, main: Input) -> Mapping[str, Array]:
        length = main.shape[-1] if main.shape else None
        self.tool.pad_token = self.tool.pad_token or self.tool.eos_token
        made = self._call(
            text,
            padding="max_length" if length else False,
            max_length=length,
            truncation=True,
            return_attention_mask=True,
            return_token_type_ids=True,
        )
        return {"position_ids": np.maximum(made["attention_mask"].cumsum(-1) - 1, 0), **made}

    def _features(self, path: Path, main: Input, *, masked: bool) -> Mapping[str, Array]:
        """For a fixed length, the extractor pads or cuts. It counts in samples if it has a hop."""
        from quant_bisect.data.media import read_audio

        audio = read_audio(path, self.tool.sampling_rate)
        options = {"sampling_rate": self.tool.sampling_rate}
        options |= {"return_attention_mask": True} if masked else {}
        made = self._call(audio, **options)
        sizes = zip((main.shape or ())[1:], made[self._main].shape[1:], strict=False)
        if length := next((fixed for fixed, size in sizes if fixed not in (None, size)), None):
            length *= getattr(self.tool, "hop_length", 1)
            return self._call(
                audio, padding="max_length", max_length=length, truncation=True, **options
            )
        return made

    def _pixels(self, path: Path, main: Input) -> Mapping[str, Array]:
        """Channels go last for a model that takes them no other way."""
        from quant_bisect.data.media import read_image

        grey = np.shape(getattr(self.tool, "image_mean", ())) == (1,)
        made = self._call(read_image(path, "L" if grey else "RGB"))
        moved = np.moveaxis(made[self._main], 1, -1)
        if main.accepts(moved.shape) and not main.accepts(made[self._main].shape):
            return {**made, self._main: moved}
        return made

    def _call(self, item: Any, **options: Any) -> Mapping[str, Array]:
        return dict(self.tool(item, return_tensors="np", **options))


@contextmanager
def _blaming(cause: str, remedy: str) -> Iterator[None]:
    """transformers and the libraries under it raise many kinds of error, at length."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")[:300]
        raise InputError(f"{cause}: {reason}. {remedy}, or {_OWN}.") from error
