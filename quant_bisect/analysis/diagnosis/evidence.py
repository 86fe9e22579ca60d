"""Say in numbers why the guilty quantizers do harm."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quant_bisect.analysis.diagnosis.conviction import Charge
from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault, Picture
from quant_bisect.analysis.diagnosis.suspects import Suspect, channel_peaks, lost_mass
from quant_bisect.errors import listing
from quant_bisect.graph.pair import Pair

BINS = 60
_SHOWN = 6


def explain(pair: Pair, charge: Charge) -> Fault:
    """The evidence is that of the most damaging member."""
    suspect = charge.suspects[0]
    name = pair.float_name(suspect.witness)
    writers: dict[Cause, Callable[[], Evidence]] = {
        Cause.ACTIVATION_OUTLIERS: lambda: _outliers(pair, charge, name),
        Cause.MIXED_RANGES: lambda: _mixed(suspect, name),
        Cause.SOFTMAX_UNDERFLOW: lambda: _underflow(suspect, name),
        Cause.MASK_CONSTANT: lambda: _mask(suspect, name),
        Cause.CLIPPING: lambda: _clipping(suspect, name),
        Cause.DATA_MISMATCH: lambda: _mismatch(suspect, name),
        Cause.WEIGHT_GRANULARITY: lambda: _granularity(suspect, name),
        Cause.ACCUMULATED_ROUNDING: lambda: _coarse(charge, name),
    }
    evidence = writers[charge.cause]()
    numbers = {
        **evidence.numbers,
        "rounding_error": suspect.rounding,
        "clipping_error": suspect.clipping,
    }
    evidence = replace(evidence, numbers=numbers, picture=_picture(suspect, name))
    main = {q for s in charge.suspects if s.family == suspect.family for q in s.quantizers}
    quantizers = sorted(charge.quantizers, key=lambda q: (q not in main, q.nodes[0].index))
    return Fault(charge.cause, evidence, tuple(quantizers), damage=charge.damage)


def _outliers(pair: Pair, charge: Charge, name: str) -> Evidence:
    suspect = charge.suspects[0]
    spread, births = (
        suspect.spread,
        list(dict.fromkeys(s.origin for s in charge.suspects if s.origin)),
    )
    blocks = list(dict.fromkeys(pair.block_of[birth].label for birth in births))
    large = np.abs(spread.values) > max(spread.peak / 4, *np.abs(spread.ordinary))
    columns, rows = spread.places(large)
    channels, tokens = (list(dict.fromkeys(x.tolist())) for x in (columns, spread.tokens[rows]))
    share = spread.mean(spread.row_sums(large) > 0)
    sums = {
        probe.twin for probe in pair.probes if probe.op in ("Add", "Sum") and not probe.block.final
    }
    carriers = sum(quantizer.tensor in sums for quantizer in charge.quantizers)
    born_at, (low, high) = pair.float_names.get(births[0], births[0]), spread.ordinary

    carried = f" and carried by {carriers} residual sums" if carriers > 1 else ""
    which = f"{100 * share:.3g}% of the tokens" + f" ({listing(tokens, _SHOWN)})" * (share < 0.05)
    others = f" More are born in {listing(blocks[1:])}." if blocks[1:] else ""
    text = (
        f"Outliers are born in {blocks[0]} (at {born_at}){carried}. In {name} they reach "
        f"{spread.peak:.3g}, in channel{'s' * (len(channels) > 1)} {listing(channels, _SHOWN)}, "
        f"for {which}. Ordinary values lie "
        f"in [{low:.2g}, {high:.2g}] and have {_codes(suspect)} left.{others}"
    )
    numbers = {
        "born_in": blocks[0],
        "born_at": born_at,
        "also_born_in": blocks[1:],
        "residual_sums": carriers,
        "peak": spread.peak,
        "channels": channels[:32],
        "tokens": tokens[:32],
        "token_share": share,
        "ordinary": [low, high],
        "codes_left": _codes_left(suspect),
    }
    return Evidence(text, numbers)


def _mixed(suspect: Suspect, name: str) -> Evidence:
    spread = suspect.spread
    lost = spread.share((spread.values != 0) & (np.abs(spread.values) < suspect.encoding.step / 2))
    text = (
        f"{name} holds unlike values side by side. The large ones reach {spread.peak:.3g} and set "
        f"a step of {suspect.encoding.step:.3g}, so {lost:.0%} of all its values round to zero."
    )
    return Evidence(text, {"peak": spread.peak, "step": suspect.encoding.step, "zeroed": lost})


def _underflow(suspect: Suspect, name: str) -> Evidence:
    spread = suspect.spread
    zeroed, keys = (
        spread.share(spread.values < suspect.encoding.step / 2),
        int(spread.lengths.max()),
    )
    row_sum = spread.mean(spread.row_sums(suspect.encoding.fake_quantize(spread.values)))
    text = (
        f"Over {keys:,} keys, {zeroed:.0%} of the probabilities in {name} are under half a step "
        f"and become zero. Its rows sum to {row_sum:.2f}, not 1."
    )
    return Evidence(
        text, {"keys": keys, "zeroed": zeroed, "row_sum": row_sum, "lost_mass": lost_mass(suspect)}
    )


def _mask(suspect: Suspect, name: str) -> Evidence:
    low, peak = suspect.encoding.bounds.low, suspect.spread.peak
    text = (
        f"A mask's fill was calibrated as a value, so the range of {name} reaches {low:.3g}. One "
        f"step is {suspect.encoding.step:.3g}, and the real scores are within {peak:.3g} of zero."
    )
    return Evidence(text, {"low": low, "step": suspect.encoding.step, "peak": peak})


def _clipping(suspect: Suspect, name: str) -> Evidence:
    share = suspect.spread.share(suspect.outside)
    text = f"{_ranges(suspect, name)} That cuts {100 * share:.2g}% of them, and those matter."
    return Evidence(text, {"clipped": share, **_extent(suspect)})


def _mismatch(suspect: Suspect, name: str) -> Evidence:
    share = suspect.spread.share(suspect.outside)
    effect = (
        f"clips {share:.0%} of them"
        if suspect.clipping > suspect.rounding
        else f"is {suspect.slack:,.0f} times too wide"
    )
    text = f"{_ranges(suspect, name)} The range {effect}: calibration saw other data than this."
    return Evidence(text, {"clipped": share, "too_wide": suspect.slack, **_extent(suspect)})


def _granularity(suspect: Suspect, name: str) -> Evidence:
    peaks = channel_peaks(suspect.spread)
    least, most = float(np.quantile(peaks[peaks > 0], 0.1)), float(peaks.max())
    codes = 2 * round(least / suspect.encoding.step) + 1
    text = (
        f"The output channels of {name} share a scale, but one peaks at {most:.3g} and a tenth of "
        f"them under {least:.2g}. Those have at most {codes} of the codes."
    )
    return Evidence(text, {"largest_channel": most, "small_channel": least, "codes_left": codes})


def _coarse(charge: Charge, name: str) -> Evidence:
    suspect, *others = charge.suspects
    if others:
        text = (
            f"These {len(charge.quantizers)} quantizers do harm only together: each half of them "
            f"does little. The largest local error is that of {name}."
        )
        return Evidence(text, {"step": suspect.encoding.step, "joint": True})
    text = (
        f"The range of {name} is right, but {suspect.encoding.type_name} with a step of "
        f"{suspect.encoding.step:.3g} is too coarse for what reads it."
    )
    return Evidence(text, {"step": suspect.encoding.step})


def _ranges(suspect: Suspect, name: str) -> str:
    (low, high), (least, most) = suspect.encoding.bounds, suspect.spread.extremes
    values = f"[{least:.3g}, {most:.3g}]"
    return f"{name} has the range [{low:.3g}, {high:.3g}], and its values lie in {values}."


def _extent(suspect: Suspect) -> dict[str, object]:
    return {"range": list(suspect.encoding.bounds), "values": list(suspect.spread.extremes)}


def _codes_left(suspect: Suspect) -> int:
    low, high = (round(end / suspect.encoding.step) for end in suspect.spread.ordinary)
    return high - low + 1


def _codes(suspect: Suspect) -> str:
    least, most = suspect.encoding.limits
    return f"{_codes_left(suspect)} of {most - least + 1} codes"


def _picture(suspect: Suspect, name: str) -> Picture:
    spread, (low, high) = suspect.spread, suspect.encoding.bounds
    whole = spread.histogram(min(low, spread.extremes[0]), max(high, spread.extremes[1]), BINS)
    return Picture(
        name, low, high, suspect.encoding.step, whole, spread.histogram(*spread.ordinary, BINS)
    )
