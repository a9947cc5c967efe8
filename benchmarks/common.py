"""What the benchmarks share: interleaved timing, spreads, the hardware line and the table of targets."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from outgrow.kernels.library import isa


@dataclass(frozen=True)
class Samples:
    """Repeated measurements of one quantity, in the order of the rounds."""

    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) == 1:
            return self.values[0], self.values[0]
        low, _, high = statistics.quantiles(self.values, n=4, method="inclusive")
        return low, high

    def __truediv__(self, other: "Samples") -> "Samples":
        """The ratio round by round, so that a drift in the machine's speed cancels."""
        return Samples(tuple(a / b for a, b in zip(self.values, other.values, strict=True)))

    def __mul__(self, factor: float) -> "Samples":
        return Samples(tuple(value * factor for value in self.values))

    def __format__(self, spec: str) -> str:
        """The median, with the quartiles in brackets."""
        spec = spec or ".3g"
        low, high = self.quartiles
        return f"{self.median:{spec}}" + (f" ({low:{spec}} to {high:{spec}})" if len(self.values) > 1 else "")


def interleave(cases: Mapping[str, Callable[[], object]], repeats: int = 9, warmup: int = 1) -> dict[str, Samples]:
    """Seconds for each case. Every round runs each once, starting with another, so that all meet the same noise."""
    names = list(cases)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(warmup + repeats):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            cases[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: Samples(tuple(values[warmup:])) for name, values in seconds.items()}


def hardware() -> str:
    cpu, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        lines = cpuinfo.read_text().splitlines()
        cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), cpu)
    return (
        f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {isa()} kernels"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    cells = [list(header), *([format(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


@dataclass(frozen=True)
class Target:
    """A ratio to a baseline that must reach `goal`, or stay under it with `at_most`."""

    case: str
    baseline: str
    ratio: Samples | float
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        value = self.ratio.median if isinstance(self.ratio, Samples) else self.ratio
        return value <= self.goal if self.at_most else value >= self.goal


def targets_table(targets: Sequence[Target]) -> str:
    rows = [
        (t.case, t.baseline, f"{t.ratio:#.4g}", f"{'<=' if t.at_most else '>='} {t.goal:g}", "yes" if t.met else "NO")
        for t in targets
    ]
    return table(("Case", "Baseline", "Ratio: median (quartiles)", "Target", "Met"), rows)


def report(targets: Sequence[Target]) -> int:
    """Prints the hardware and the targets. Returns an exit status: 1 if any is missed."""
    print(hardware())
    print(targets_table(targets))
    return int(not all(target.met for target in targets))
