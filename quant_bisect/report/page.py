"""One self-contained HTML page, built from parts that are all escaped."""

import html
from collections.abc import Iterable, Sequence

from plotly.offline import get_plotlyjs

from quant_bisect.report.charts import Figure
from quant_bisect.report.terminal import printable

_OFFLINE = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2833; background: #fff;
       max-width: 1080px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em }
h2 { font-size: 1.15em; margin-top: 1.8em; border-bottom: 1px solid #d5dbdb }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .15em 1.4em .15em 0; border-bottom: 1px solid #eaeded }
pre { background: #f4f6f6; padding: .6em; white-space: pre-wrap }
.good { color: #1e8449; font-weight: 600 } .bad { color: #c0392b; font-weight: 600 }
.aside { color: #5d6d7e }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._title = title
        self._parts = [_element("h1", title)]

    def heading(self, text: str) -> None:
        self._parts.append(_element("h2", text))

    def text(self, text: str, style: str = "") -> None:
        """`style` is good, bad, aside or nothing."""
        self._parts.append(_element("p", text, style))

    def code(self, text: str) -> None:
        self._parts.append(_element("pre", text))

    def table(self, columns: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> None:
        """Each row is its cells and its style."""
        head = "".join(_element("th", title) for title in columns)
        body = ("".join(_element("td", cell, style) for cell in cells) for cells, style in rows)
        self._parts.append(f"<table><tr>{'</tr><tr>'.join([head, *body])}</tr></table>")

    def figure(self, figure: Figure) -> None:
        name, config = f"figure-{len(self._parts)}", {"displayModeBar": False, "responsive": True}
        self._parts.append(
            figure.to_html(config, include_plotlyjs=False, full_html=False, div_id=name)
        )

    def render(self) -> str:
        """The page's policy forbids it to load anything."""
        head = [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_OFFLINE}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            _element("title", self._title),
            f"<style>{_STYLE}</style><script>{get_plotlyjs()}</script></head><body>",
        ]
        return "\n".join([*head, *self._parts, "</body></html>\n"])


def _element(tag: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{html.escape(printable(text))}</{tag}>"
