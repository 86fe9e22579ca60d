"""The figures of the HTML pages, drawn with Plotly."""

import html
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from plotly import graph_objects as go
from plotly.subplots import make_subplots

from quant_bisect.analysis.diagnosis.findings import Picture
from quant_bisect.analysis.diagnosis.investigation import Trial
from quant_bisect.commands.curves import Curve
from quant_bisect.commands.diagnose import ActivationRange
from quant_bisect.commands.recalibrate import Change
from quant_bisect.report.terminal import printable

Figure = Any
RED, GREEN, BLUE, GREY, AMBER = "#c0392b", "#1e8449", "#21618c", "#85929e", "#d68910"
_MOST_TICKS = 80


def cliff(curves: Mapping[str, Mapping[str, float]], marked: str | None) -> Figure:
    """The cosine at each probe, for each named curve."""
    figure = _figure(340, y="mean cosine")
    colours = {"before": RED, "after": GREEN, "baseline": GREY}
    for name, curve in curves.items():
        line = {"color": colours.get(name, BLUE)}
        figure.add_scatter(
            x=_texts(curve), y=list(curve.values()), name=name, mode="lines+markers", line=line
        )
        if marked and marked in curve and name != "baseline":
            place = list(curve).index(marked)
            figure.add_annotation(
                x=place, y=curve[marked], text=_text(marked), ax=-60, ay=0, arrowhead=2
            )
    return figure.update_layout(showlegend=len(curves) > 1, xaxis_type="category")


def token_maps(curve: Curve) -> Figure | None:
    """Layer by token: how alike the two models are, and how large the float model's token is."""
    strips = {probe.label: probe.strip for probe in curve if probe.strip and probe.strip.tokens > 1}
    if not strips:
        return None
    width = max(len(strip.cosines) for strip in strips.values())

    def stretched(values: Sequence[float]) -> list[float]:
        return [values[place * len(values) // width] for place in range(width)]

    tokens = {strip.tokens for strip in strips.values()}
    span, unit = (tokens.pop(), "token") if len(tokens) == 1 else (100, "position, %")
    common = {
        "x": np.linspace(0, span, width, endpoint=False).round(1).tolist(),
        "y": _texts(strips),
    }
    cosines = [stretched(strip.cosines) for strip in strips.values()]
    norms = [
        stretched([round(math.log10(max(n, 1e-9)), 2) for n in s.norms]) for s in strips.values()
    ]
    figure = make_subplots(
        1,
        2,
        shared_yaxes=True,
        horizontal_spacing=0.09,
        subplot_titles=("cosine", "log10 of the float token's norm"),
    )
    figure.add_heatmap(
        z=cosines,
        colorscale="RdYlGn",
        zmin=0,
        zmax=1,
        colorbar=_bar(0.455),
        name="",
        row=1,
        col=1,
        **common,
    )
    figure.add_heatmap(
        z=norms, colorscale="Inferno", colorbar=_bar(1.0), name="", row=1, col=2, **common
    )
    figure.update_xaxes(title=unit).update_yaxes(autorange="reversed", type="category")
    return _styled(figure, min(140 + 16 * len(strips), 1100))


def values_and_grid(picture: Picture) -> Figure:
    """Histograms with a line at each code, or a band where the codes are too many to draw."""
    figure = make_subplots(1, 2, subplot_titles=("all values", "the ordinary values"))
    for column, histogram in enumerate((picture.whole, picture.ordinary), 1):
        edges = np.linspace(histogram.low, histogram.high, len(histogram.shares) + 1)
        centres = ((edges[:-1] + edges[1:]) / 2).tolist()
        figure.add_bar(
            x=centres, y=list(histogram.shares), marker_color=BLUE, name="", row=1, col=column
        )
        low, high = max(picture.low, histogram.low), min(picture.high, histogram.high)
        first, last = math.ceil(low / picture.step), math.floor(high / picture.step)
        if last - first > _MOST_TICKS:
            figure.add_vrect(
                low, high, fillcolor=AMBER, opacity=0.15, line_width=0, row=1, col=column
            )
        else:
            for code in range(first, last + 1):
                figure.add_vline(
                    code * picture.step, line={"color": AMBER, "width": 1.5}, row=1, col=column
                )
    figure.update_yaxes(type="log", title="share", exponentformat="power", row=1, col=1)
    return _styled(figure, 260).update_layout(showlegend=False, bargap=0)


def distributions(ranges: Sequence[ActivationRange], guilty: set[str]) -> Figure:
    """Each quantizer's cumulative distribution over its range. A step means few codes in use."""
    figure = _figure(340, x="position in the quantizer's range", y="share of values below")
    for blamed, name, line in (
        (False, "others", {"color": GREY, "width": 0.5}),
        (True, "guilty", {"color": RED, "width": 1.5}),
    ):
        x: list[float | None] = []
        y: list[float | None] = []
        text: list[str] = []
        for item in (
            item for item in ranges if (item.tensor in guilty) == blamed and item.high > item.low
        ):
            ends = np.linspace(item.least, item.most, len(item.cdf) + 1)
            x += [*((ends - item.low) / (item.high - item.low)).round(4).tolist(), None]
            y += [0, *item.cdf, None]
            text += [_text(item.tensor)] * (len(item.cdf) + 2)
        figure.add_scatter(
            x=x, y=y, text=text, hoverinfo="text", name=name, mode="lines", line=line
        )
    return figure.update_xaxes(range=[-0.05, 1.05])


def moved_ranges(changes: Sequence[Change]) -> Figure:
    figure = _figure(110 + 26 * len(changes), x="range")
    names = _texts([change.tensor for change in changes])
    for name, colour in (("before", RED), ("after", GREEN)):
        spans = [getattr(change, name) for change in changes]
        lengths, starts = [s.high - s.low for s in spans], [s.low for s in spans]
        figure.add_bar(
            y=names, x=lengths, base=starts, orientation="h", name=name, marker_color=colour
        )
    return figure.update_yaxes(autorange="reversed", type="category")


def evolution(generations: Sequence[Sequence[float]]) -> Figure:
    figure = _figure(300, x="candidates", y="loss")
    losses, ends = [x for g in generations for x in g], list(accumulate(map(len, generations)))
    figure.add_scatter(
        x=list(range(1, len(losses) + 1)),
        y=losses,
        mode="markers",
        name="candidate",
        marker_color=GREY,
    )
    figure.add_scatter(
        x=ends,
        y=[float(np.median(g)) for g in generations],
        name="generation's median",
        line_color=BLUE,
    )
    return figure


def bisection(trials: Sequence[Trial]) -> Figure:
    figure = _figure(300, x="trial (the label is how many quantizers were in the set)", y="damage")
    for search in dict.fromkeys(trial.search for trial in trials):
        own = [(number, trial) for number, trial in enumerate(trials, 1) if trial.search == search]
        damages, sizes = [max(t.damage, 1e-5) for _, t in own], [t.quantizers for _, t in own]
        figure.add_bar(
            x=[number for number, _ in own],
            y=damages,
            text=sizes,
            textposition="outside",
            name=search,
        )
    return figure.update_yaxes(type="log", exponentformat="power").update_layout(showlegend=True)


def _figure(height: int, x: str = "", y: str = "") -> Figure:
    return _styled(go.Figure(), height).update_layout(xaxis_title=x, yaxis_title=y)


def _styled(figure: Figure, height: int) -> Figure:
    margin = {"l": 10, "r": 10, "t": 30, "b": 10}
    return figure.update_layout(
        template="plotly_white", height=height, margin=margin
    ).update_annotations(font_size=13)


def _bar(x: float) -> dict[str, float]:
    return {"x": x, "thickness": 10}


def _text(name: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return html.escape(printable(name), quote=False)


def _texts(names: Sequence[str] | Mapping[str, object]) -> list[str]:
    return [_text(name) for name in names]
