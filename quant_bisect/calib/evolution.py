"""CMA-ES as plain array maths: the caller scores each generation, and so owns the loop."""

import warnings
from collections.abc import Sequence

import numpy as np

from quant_bisect.metrics import Array


class Evolution:
    """A search that starts at the origin. The same seed and losses give the same candidates."""

    def __init__(self, dimensions: int, sigma: float, seed: int, *, diagonal: bool = True) -> None:
        """A `diagonal` one learns no correlations and mirrors its samples, for few evaluations."""
        with warnings.catch_warnings(action="ignore"):
            import cma

        rng = np.random.default_rng(seed)
        options = {
            "seed": np.nan,
            "randn": lambda *shape: rng.standard_normal(shape),
            "CMA_diagonal": diagonal,
            "CMA_mirrors": diagonal,
            "verbose": -10,
            "verb_log": 0,
            "signals_filename": "",
        }
        self._dimensions = dimensions
        # pycma does not support one dimension, so a lone scale gets an idle companion.
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(max(2, dimensions)), sigma, options)
        self._asked: list[Array] = []

    @property
    def population(self) -> int:
        return int(self._strategy.popsize)

    @property
    def mean(self) -> Array:
        """The centre of the distribution, which is steadier than the best candidate."""
        return np.array(self._strategy.mean[: self._dimensions])

    def ask(self) -> list[Array]:
        self._asked = self._strategy.ask()
        return [candidate[: self._dimensions] for candidate in self._asked]

    def tell(self, losses: Sequence[float]) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._strategy.tell(self._asked, np.nan_to_num(losses, nan=np.inf).tolist())
