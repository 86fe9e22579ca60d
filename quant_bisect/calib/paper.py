"""ESC as the paper gives it (arXiv 2603.08173, sections 2.2 to 2.4), with nothing added."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant_bisect.calib.layerwise import LayerError
from quant_bisect.calib.readings import Reading, read_groups
from quant_bisect.calib.search import Search, Strategy
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.groups import Group, find_groups
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics import Array
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case

SAMPLES, EVALUATIONS = 100, 100
STRATEGY = Strategy(sigma=0.1, logarithmic=False, racing=False, diagonal=False)
_FRACTIONS = np.geomspace(1, 1 / 256, 33)


def calibrate(
    evaluator: Evaluator, cases: Sequence[Case], seed: int, progress: Progress
) -> tuple[Recipe, int]:
    """New scales for a twin with Max calibration, and the number of candidates that it took.

    Every candidate is judged on every case, and the result is the final mean, unchecked.
    """
    inputs = _inputs_of_layers(evaluator)
    starts = _least_output_error(evaluator, inputs, cases, seed, progress)
    groups = [group for group in inputs if group in starts]

    def decode(factors: Array) -> Recipe:
        scaled = zip(groups, factors.tolist(), strict=True)
        return UNCHANGED.then(
            edit for g, factor in scaled for edit in g.set_to(starts[g].stretched(factor, g.clip))
        )

    search = Search(
        STRATEGY,
        len(groups),
        decode,
        lambda _, recipes, some: evaluator.measure(recipes, some),
        cases,
        batch=len(cases),
        seed=seed,
    )
    generations = max(1, round(EVALUATIONS / search.population))
    progress.stage("Searching with CMA-ES", generations)
    for _ in range(generations):
        search.step()
        progress.advance()
    return search.mean, generations * search.population


def _inputs_of_layers(evaluator: Evaluator) -> list[Group]:
    """The groups that a Conv, a Linear or a LayerNorm reads, with only those as their readers."""
    flow = evaluator.pair.twin_flow
    layers = {node for node in flow.operands if node in flow.weights or node.op in ops.TOKEN_NORMS}
    groups = (
        replace(group, readers=tuple(reader for reader in group.readers if reader[0] in layers))
        for group in find_groups(flow.graph)
    )
    return [group for group in groups if group.readers]


def _least_output_error(
    evaluator: Evaluator,
    groups: Sequence[Group],
    cases: Sequence[Case],
    seed: int,
    progress: Progress,
) -> dict[Group, Encoding]:
    runtime, pair = evaluator.runtime, evaluator.pair

    def fit(job: tuple[Group, list[Reading]]) -> tuple[Group, Encoding]:
        group, readings = job
        error, widest = LayerError(runtime, pair.twin, readings), group.members[0].encoding
        grids = (widest.stretched(fraction, group.clip) for fraction in _FRACTIONS.tolist())
        progress.advance()
        return group, min(grids, key=lambda grid: error(grid).by_energy)

    progress.stage("Fitting scales to their layers", len(groups))
    stages = read_groups(runtime, pair, UNCHANGED, groups, [case.feed for case in cases], seed)
    return dict(found for ready in stages for found in runtime.map(fit, ready))
