"""Where a chart's marks and ticks lie in the report's SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

# The plot's edges, in a picture of 360 by 250.
LEFT, RIGHT, TOP, BOTTOM = 52, 344, 10, 208
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, label: str, values: Sequence[float], start: float, end: float, whole: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if high - low < 1e-3 * abs(high) or high == low:
            low, high = (low, low + 1) if whole else (low - (0.01 * abs(low) or 1), high + (0.01 * abs(high) or 1))
        ticks = MaxNLocator(4, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
        return cls(label, [float(tick) for tick in ticks], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    """`dots` are drawn faintly, `line` is joined, `marks` stand out, and `limit` is an upright line."""

    x: Axis
    y: Axis
    dots: Sequence[Point]
    line: Sequence[Point]
    marks: Sequence[Point]
    limit: float | None

    @classmethod
    def of(
        cls,
        labels: tuple[str, str],
        dots: Sequence[Point],
        line: Sequence[Point] = (),
        marks: Sequence[Point] = (),
        limit: float | None = None,
        counted: bool = False,
    ) -> "Chart":
        xs, ys = zip(*dots, *marks, strict=True)
        x = Axis.over(labels[0], xs if limit is None else (*xs, limit), LEFT, RIGHT, whole=counted)
        return cls(x, Axis.over(labels[1], ys, BOTTOM, TOP), dots, line, marks, limit)
