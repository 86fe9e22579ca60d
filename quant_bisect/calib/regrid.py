"""Give the quantizers of a quantized model the ranges of a calibrator."""

from collections.abc import Iterator, Sequence
from functools import partial

from quant_bisect.calib.calibrators import Calibrator
from quant_bisect.calib.observer import Observer, with_fill
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.groups import Group, find_groups
from quant_bisect.graph.recipe import Recipe


def regridded(
    observer: Observer, calibrators: Sequence[Calibrator], base: Recipe, groups: Sequence[Group]
) -> Iterator[Recipe]:
    """A recipe for each. Every group is observed, so that cached statistics serve any of them."""
    seen = observer.observe_groups(find_groups(observer.flow.graph))
    groups = [group for group in groups if group.name in seen]

    def fit(calibrator: Calibrator, group: Group) -> Encoding:
        grid = partial(_like, base.encoding(group.members[0]) or group.members[0].encoding)
        bounds = calibrator.bounds(seen[group.name], grid)
        bounds = with_fill(bounds, seen[group.name], observer.flow, group.members[0].tensor)
        return grid(bounds.within(group.clip))

    for calibrator in calibrators:
        fits = zip(groups, observer.runtime.map(partial(fit, calibrator), groups), strict=True)
        yield base.then(edit for group, encoding in fits for edit in group.set_to(encoding))


def _like(old: Encoding, bounds: Bounds) -> Encoding:
    return old.covering(*bounds, symmetric=old.symmetric)
