"""A run's steps, condensed so that a million of them take no more room than a few hundred."""

import math
from collections import deque
from dataclasses import dataclass

from outgrow.llm.events import Step

MOST_POINTS = 400
PARTS = {
    "data_seconds": "Data",
    "forward_seconds": "Forward",
    "backward_seconds": "Backward",
    "optimizer_seconds": "Optimizer",
    "disk_seconds": "Waiting for the disk",
    "eval_seconds": "Evaluation",
    "save_seconds": "Saving",
}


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
        self.last, self.count, self.total = later.last, self.count + later.count, self.total + later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)


class Series:
    """Each point keeps its least and greatest value, so that a spike stays in sight."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.first: float | None = None
        self.latest: float | None = None
        self._span = 1

    def add(self, step: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.first, self.latest = value if self.first is None else self.first, value
        point = Point(step, step, 1, value, value, value)
        if self.points and self.points[-1].count < self._span:
            self.points[-1].absorb(point)
            return
        if len(self.points) == MOST_POINTS:
            for earlier, later in zip(self.points[::2], self.points[1::2], strict=True):
                earlier.absorb(later)
            self.points, self._span = self.points[::2], 2 * self._span
        self.points.append(point)


class History:
    def __init__(self) -> None:
        self.loss, self.eval_loss, self.lr, self.grad_norm, self.speed = (Series() for _ in range(5))
        self.recent: deque[Step] = deque(maxlen=20)
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.steps = self.input_tokens = 0

    def add(self, step: Step) -> None:
        self.loss.add(step.step, step.loss)
        self.eval_loss.add(0, step.initial_eval_loss)
        self.eval_loss.add(step.step, step.eval_loss)
        self.lr.add(step.step, step.lr)
        self.grad_norm.add(step.step, step.grad_norm)
        self.speed.add(step.step, step.input_tokens / step.seconds if step.seconds else None)
        self.recent.append(step)
        self.steps += 1
        self.input_tokens += step.input_tokens
        for part in PARTS:
            self.seconds[part] += getattr(step, part)
