"""The report's charts, drawn by Matplotlib as inline SVG."""

import io
from collections.abc import Sequence

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Point = tuple[float, float]
# Matplotlib draws in these placeholder colours. They are then replaced by the page's CSS variables of the same name, so
# that the chart follows the reader's light or dark theme.
COLOURS = {"soft": "#000001", "rule": "#000002", "kept": "#000003", "mark": "#000004"}
TICK_STEPS = [1, 2, 5, 10]
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "amc-prune",
    "font.size": 12,
    "axes.formatter.useoffset": False,
    "grid.color": COLOURS["rule"],
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color", "text.color"), COLOURS["soft"]),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
}


def svg_chart(
    labels: tuple[str, str],
    dots: Sequence[Point],
    line: Sequence[Point] = (),
    marks: Sequence[Point] = (),
    limit: float | None = None,
    integer_x: bool = False,
) -> Markup:
    """Small `dots`, a `line`, large `marks`, and a dashed vertical line at x = `limit`."""
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
        figure = Figure(figsize=(5, 3.5))
        axes = figure.add_axes((0.22, 0.16, 0.74, 0.8), xlabel=labels[0], ylabel=labels[1], frameon=False)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=TICK_STEPS, integer=integer_x, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=TICK_STEPS))
        axes.grid(axis="y")
        if limit is not None:
            axes.axvline(limit, color=COLOURS["soft"], linestyle="--", linewidth=1)
        axes.plot(*zip(*dots, strict=True), "o", color=COLOURS["kept"], alpha=0.55, markersize=4.5, gid="dots")
        if line:
            axes.plot(*zip(*line, strict=True), color=COLOURS["mark"], linewidth=2)
        if marks:
            axes.plot(*zip(*marks, strict=True), "o", color=COLOURS["mark"], markersize=10, clip_on=False)
        file = io.StringIO()
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = file.getvalue()
    for name, placeholder in COLOURS.items():
        svg = svg.replace(placeholder, f"var(--{name})")
    return Markup(svg[svg.index("<svg") :])
