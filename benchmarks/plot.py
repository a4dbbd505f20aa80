"""Each contender's speed-up over eager, as a dot plot."""

import io
import math
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.results import Row
from benchmarks.tables import CONTENDERS, limit

# Colours that readers with colour blindness can tell apart. A frozen contender is hollow.
_STYLES = {
    "inductor": ("s", "#E69F00"),
    "inductor-frozen": ("s", "#E69F00"),
    "onnxruntime": ("^", "#009E73"),
    "openvino": ("v", "#CC79A7"),
    "spotweld": ("o", "#0072B2"),
    "spotweld-frozen": ("o", "#0072B2"),
    "capture": ("D", "#56B4E9"),
}


def draw(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.axvline(1, color="0.4", linewidth=0.8)
    for name, (marker, colour) in _STYLES.items():
        dots = [(row.seconds["eager"] / row.seconds[name], y) for y, row in enumerate(rows) if name in row.seconds]
        if dots:
            face, size = ("none", 8) if name.endswith("-frozen") else (colour, 5)
            speedups, heights = zip(*dots, strict=True)
            axes.plot(speedups, heights, marker, color=colour, mfc=face, markersize=size, label=CONTENDERS[name])
    # A kernel with few bytes and much elementwise work has a limit so far off that it would squeeze all else.
    edge = 2 * max(
        row.seconds["eager"] / row.seconds[name] for row in rows for name in CONTENDERS if name in row.seconds
    )
    limits = [row.seconds["eager"] / limit(row)[0] for row in rows]
    near = [speedup if speedup <= edge else math.nan for speedup in limits]
    axes.plot(near, places, "|", color="black", markersize=10, label="Machine's limit (arrow: further off)")
    axes.plot([edge if speedup > edge else math.nan for speedup in limits], places, ">", color="black", markersize=4)
    for y in places[1:]:
        if rows[y].group != rows[y - 1].group:
            axes.axhline(y - 0.5, color="0.6", linewidth=0.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Speed-up over eager (further right is faster)")
    axes.set_yticks(places, [row.name for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def as_svg(figure: Figure) -> str:
    """The same figure always gives the same text."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "spotweld"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
