"""No calibrator suits every kind of tensor, so each family may take its grids from another."""

from collections.abc import Sequence

import numpy as np

from quant_bisect.calib.search import Measure, first_heat
from quant_bisect.graph.groups import Group
from quant_bisect.graph.recipe import Recipe
from quant_bisect.runtime.reference import Case


def blended(
    recipes: Sequence[Recipe],
    families: Sequence[Sequence[Group]],
    measure: Measure,
    cases: Sequence[Case],
    least_gain: float,
) -> Recipe:
    """From the best of the recipes, one family at a time. The most promising change for each is
    found on a few of the cases, and has to remove `least_gain` of the loss on all."""
    heat = first_heat(len(cases))
    losses = measure("starts", recipes, cases).total
    first = int(losses.mean(axis=1).argmin())
    best, least = recipes[first], losses[first]
    for turn, family in enumerate(families):
        changed = (_with_grids(best, other, family) for other in recipes)
        options = [recipe for recipe in changed if recipe.by_name != best.by_name]
        if not options:
            continue
        early = measure(f"blend {turn}", options, cases[:heat]).total
        leader = int(early.mean(axis=1).argmin())
        if early[leader].mean() >= least[:heat].mean():
            continue
        found = early[leader]
        if rest := cases[heat:]:
            found = np.append(found, measure(f"blended {turn}", [options[leader]], rest).total)
        if found.mean() < (1 - least_gain) * least.mean():
            best, least = options[leader], found
    return best


def _with_grids(recipe: Recipe, other: Recipe, groups: Sequence[Group]) -> Recipe:
    grids = ((group, other.encoding(group.members[0])) for group in groups)
    return recipe.then(edit for group, grid in grids if grid for edit in group.set_to(grid))
