"""Round weights so that their errors cancel in the layer's output. Pure array maths.

Each row's rounding error is made up for by the rows still to be rounded, as far as their inputs
are correlated with its own. This is GPTQ (arXiv 2210.17323) in the LDL form of arXiv 2307.13304,
which needs one Cholesky factor and no inverse.
"""

import math

import numpy as np

from quant_bisect.metrics import Array

BLOCK = 64
MOST_INPUTS = 1200
"""The cost grows with the cube of their number, so more are rounded in separate parts."""
HELD_OUT = 1 / 8
WORTHWHILE = 0.9


def nearest(steps: Array, largest: int) -> Array:
    codes = np.rint(steps)
    return np.asarray(codes.clip(-largest, largest, out=codes))


def compensated(steps: Array, rows: Array, largest: int) -> tuple[Array, float]:
    """Codes for a weight [groups, inputs, outputs], given in steps of its grid, and the share of
    the nearest codes' error that they leave. That share is measured on the last of the `rows`
    [groups, rows, inputs], which are not fitted; if it is no gain, the nearest codes are kept."""
    plain, held = nearest(steps, largest), int(rows.shape[1] * HELD_OUT)
    parts = math.ceil(steps.shape[1] / MOST_INPUTS)
    if held < 2 or steps.shape[1] / parts > 4 * rows.shape[1]:
        return plain, 1.0
    fitted, others = rows[:, :-held], rows[:, -held:][:, :128]
    energy, codes = np.einsum("grk,grk->k", fitted, fitted), np.empty_like(plain)
    for part in np.array_split(np.arange(steps.shape[1]), parts):
        order = part[np.argsort(-energy[part], kind="stable")]
        feedback = _feedback(fitted.take(order[::-1], axis=2))
        codes[:, order] = _round_in_order(steps[:, order], feedback, largest)
    before, after = (float(np.square(others @ (x - steps)).sum()) for x in (plain, codes))
    return (codes, after / before) if after < WORTHWHILE * before else (plain, 1.0)


def _feedback(backwards: Array) -> Array:
    """[k, j], for j < k: how much of row j's error row k takes on. The inputs come last first.

    Correlations from few rows are mostly chance, so they are shrunk the more, the fewer there are.
    """
    gram = np.stack([group.T @ group for group in backwards])
    diagonal = np.einsum("gkk->gk", gram)
    diagonal *= 1.02 + 0.3 * backwards.shape[2] / backwards.shape[1]
    diagonal += 0.01 * diagonal.mean(axis=1, keepdims=True) + 1e-20
    factor = np.linalg.cholesky(gram)
    factor /= np.einsum("gkk->gk", factor)[:, None].copy()
    return np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2))


def _round_in_order(steps: Array, feedback: Array, largest: int) -> Array:
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for start in range(0, steps.shape[1], BLOCK):
        stop = min(start + BLOCK, steps.shape[1])
        wanted = steps[:, start:stop] + feedback[:, start:stop, :start] @ errors[:, :start]
        for row in range(start, stop):
            value = feedback[:, row, None, start:row] @ errors[:, start:row]
            value += wanted[:, row - start, None]
            codes[:, row, None] = np.rint(value, out=value).clip(-largest, largest, out=value)
            np.subtract(steps[:, row], codes[:, row], out=errors[:, row])
    return codes
