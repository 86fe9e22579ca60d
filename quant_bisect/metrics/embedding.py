"""Sentence and image embeddings: pooling, and whether neighbours stay neighbours."""

from enum import StrEnum

import numpy as np

from quant_bisect.metrics import Array
from quant_bisect.metrics.tokens import unpadded


class Pool(StrEnum):
    MEAN = "mean"
    CLS = "cls"


def pool(tokens: Array, how: Pool, keys: Array | None) -> Array:
    """[batch, tokens..., width] to [batch, width]. Padding is not in the mean."""
    counted = unpadded(keys, tokens.shape[:-1]).reshape(len(tokens), -1, 1)
    tokens = tokens.reshape(len(tokens), -1, tokens.shape[-1])
    if how is Pool.CLS:
        return tokens[:, 0].copy()
    return np.asarray(tokens.sum(axis=1, where=counted) / np.maximum(counted.sum(axis=1), 1))


def cosines(vectors: Array) -> Array:
    """Of every row with every other."""
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return np.asarray(units @ units.T)


def neighbour_overlap(reference: Array, actual: Array, k: int) -> float:
    """The mean share of a vector's k nearest neighbours, by cosine, that are the same in both."""

    def nearest(vectors: Array) -> Array:
        similarity = cosines(vectors)
        np.fill_diagonal(similarity, -np.inf)
        return np.argsort(-similarity, axis=1, kind="stable")[:, :k]

    return float((nearest(reference)[:, :, None] == nearest(actual)[:, None]).any(axis=2).mean())
