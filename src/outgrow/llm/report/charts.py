"""The geometry of line charts. Places are in percent, so that lines stretch with the page and text does not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from outgrow.llm.report.history import Point, Series

_MOST_DOTS = 40
_MOST_HINTS = 100


@dataclass(frozen=True, kw_only=True)
class Line:
    name: str
    path: str
    band: str
    """From the least to the greatest value, where a point stands for several steps."""
    dots: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    hints: list[tuple[float, float, str]]
    """Left edge, width and text."""


def chart(series: Mapping[str, Series], steps: int, *, from_zero: bool = True) -> Chart | None:
    """Over the whole run, also the part that is to come. None until there is something to draw."""
    drawn = {name: each.points for name, each in series.items() if each.points}
    if not drawn:
        return None
    points = [point for each in drawn.values() for point in each]
    levels = ticks(0 if from_zero else min(point.low for point in points), max(point.high for point in points))
    bottom, top = levels[0], levels[-1]

    def x(step: float) -> float:
        return round(100 * step / steps, 2)

    def y(value: float) -> float:
        return round(100 * (top - value) / (top - bottom), 2)

    def line(name: str, points: list[Point]) -> Line:
        means = [f"{x(point.step)},{y(point.mean)}" for point in points]
        band = []
        if points[0].count > 1:
            band = [f"{x(p.step)},{y(p.high)}" for p in points] + [f"{x(p.step)},{y(p.low)}" for p in points[::-1]]
        dots = "".join(f"M{mean}h.001" for mean in means) if len(means) <= _MOST_DOTS else ""
        return Line(name=name, path=" ".join(means), band=" ".join(band), dots=dots)

    first = next(iter(drawn.values()))
    stride = -(-len(first) // _MOST_HINTS)
    groups = [first[start : start + stride] for start in range(0, len(first), stride)]
    return Chart(
        lines=[line(name, points) for name, points in drawn.items()],
        x_ticks=[(x(step), number(step)) for step in ticks(0, steps) if step <= steps and step == round(step)],
        y_ticks=[(y(level), number(level, 6)) for level in levels],
        hints=[(x(group[0].first - 0.5), x(group[-1].last - group[0].first + 1), _hint(group)) for group in groups],
    )


def ticks(low: float, high: float) -> list[float]:
    """Two to six round numbers that enclose the range."""
    if high - low <= 1e-4 * abs(high) + 1e-30:
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-20 else (0, 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * n for n in (1, 2, 5, 10, 20) if math.ceil(high / (unit * n)) - math.floor(low / (unit * n)) <= 5)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def number(value: float, digits: int = 4) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if value == 0 or 1e-3 <= abs(value) < 1000:
        return f"{value:.{digits}g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def _hint(group: list[Point]) -> str:
    first, last = group[0].first, group[-1].last
    mean = number(sum(point.total for point in group) / sum(point.count for point in group))
    return f"Step {first:,}: {mean}" if first == last else f"Mean of steps {first:,} to {last:,}: {mean}"
