"""Line charts of a run's steps, condensed so that a million of them take no more room than a few hundred.

Places are in percent, so that lines stretch with the page and text does not.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from outgrow.llm.events import RecentSteps, StepMetrics

MOST_POINTS = 400
# A loss is far worse than another if it is higher by both this share and this amount.
_WORSE_SHARE = 0.2
_WORSE_AMOUNT = 0.1
_EDGE_POINTS = 3
PARTS = {
    "data_seconds": "Data",
    "forward_seconds": "Forward",
    "backward_seconds": "Backward",
    "optimizer_seconds": "Optimizer",
    "disk_seconds": "Waiting for the disk",
    "eval_seconds": "Evaluation",
    "save_seconds": "Saving",
}
_MOST_DOTS = 40
_MOST_HINTS = 100


@dataclass(slots=True)
class Point:
    """The values of consecutive steps."""

    first: int
    last: int
    count: int
    total: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return (self.first + self.last) / 2

    @property
    def mean(self) -> float:
        return self.total / self.count

    def absorb(self, later: "Point") -> None:
        self.last = later.last
        self.count += later.count
        self.total += later.total
        self.low = min(self.low, later.low)
        self.high = max(self.high, later.high)


class Series:
    """One metric over the steps. Each point keeps its least and greatest value, so that a spike stays in sight."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.first: float | None = None
        self.latest: float | None = None
        self._span = 1

    def add(self, step: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        if self.first is None:
            self.first = value
        self.latest = value
        point = Point(step, step, 1, value, value, value)
        if self.points and self.points[-1].count < self._span:
            self.points[-1].absorb(point)
            return
        if len(self.points) == MOST_POINTS:
            for earlier, later in zip(self.points[::2], self.points[1::2], strict=True):
                earlier.absorb(later)
            del self.points[1::2]
            self._span *= 2
        self.points.append(point)


class History:
    def __init__(self) -> None:
        self.loss, self.eval_loss, self.lr, self.grad_norm, self.speed = (Series() for _ in range(5))
        self.recent = RecentSteps()
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.task_metrics = defaultdict[str, Series](Series)
        self.steps = self.input_tokens = 0

    def add(self, step: StepMetrics) -> None:
        self.loss.add(step.step, step.loss)
        self.eval_loss.add(0, step.initial_eval_loss)
        self.eval_loss.add(step.step, step.eval_loss)
        self.lr.add(step.step, step.lr)
        self.grad_norm.add(step.step, step.grad_norm)
        self.speed.add(step.step, step.input_tokens / step.seconds if step.seconds else None)
        for name, value in step.task_metrics.items():
            self.task_metrics[name].add(step.step, value)
        self.recent.add(step)
        self.steps += 1
        self.input_tokens += step.input_tokens
        for part in PARTS:
            self.seconds[part] += getattr(step, part)

    def warning(self) -> str:
        """What to tell the user of a finished run that made the model worse. Empty if it did not."""
        last = self.recent.last.eval_loss if self.recent.last else None
        if last is not None and self.eval_loss.first is not None:
            best = min(self.eval_loss.points, key=lambda point: point.low)
            if _is_far_worse(last, self.eval_loss.first):
                change = f"The held-out loss rose from {self.eval_loss.first:.4f} to {last:.4f}"
                return f"{change}, so the model got worse. Try a lower --lr or fewer steps."
            if _is_far_worse(last, best.low):
                change = f"The held-out loss was {best.low:.4f} after step {best.last:,}, and ended at {last:.4f}"
                return f"{change}. A run that stops about there would give a better model."
        elif points := self.loss.points:
            # Batches differ, so the best of the last few must be worse than the worst of the first few.
            start = max(point.mean for point in points[:_EDGE_POINTS])
            end = min(point.mean for point in points[-_EDGE_POINTS:])
            if _is_far_worse(end, start):
                return f"The loss rose from {start:.4f} to {end:.4f}, so the model got worse. Try a lower --lr."
        return ""


def _is_far_worse(loss: float, earlier: float) -> bool:
    return math.isnan(loss) or loss - earlier > max(_WORSE_SHARE * earlier, _WORSE_AMOUNT)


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
    stride = math.ceil(len(first) / _MOST_HINTS)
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
