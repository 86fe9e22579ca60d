"""The samples that a model was fitted on, kept in its metadata so that no check uses them."""

from collections.abc import Iterable

from onnx import ModelProto

KEY = "qbisect.fitted_on"


def fitted_on(model: ModelProto) -> frozenset[str]:
    return frozenset(word for p in model.metadata_props if p.key == KEY for word in p.value.split())


def record(model: ModelProto, fingerprints: Iterable[str]) -> None:
    """Add to those that are there."""
    if every := fitted_on(model).union(fingerprints):
        entry = next((p for p in model.metadata_props if p.key == KEY), None)
        (entry or model.metadata_props.add(key=KEY)).value = " ".join(sorted(every))
