"""Draws what `benchmarks.speed --record` has recorded: python -m benchmarks.plots RECORD PICTURE"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

OURS, THEIRS = "#2563eb", "#9ca3af"


def main(record, picture):
    results = map(json.loads, Path(record).read_text().splitlines())
    latest = {result["title"]: result["runs"] for result in results}
    figure = Figure(figsize=(9, 2.1 * len(latest)), layout="constrained")
    for (title, runs), row in zip(latest.items(), figure.subplots(len(latest), 2, squeeze=False), strict=True):
        names = list(runs)[::-1]
        colours = [OURS if name.startswith("outgrow") else THEIRS for name in names]
        speeds = [statistics.median(runs[name]["speeds"]) for name in names]
        peaks = [runs[name]["peak_gib"] for name in names]
        for axes, values, unit, form in zip(
            row, (speeds, peaks), ("tokens/s", "peak GiB"), ("%.0f", "%.1f"), strict=True
        ):
            axes.bar_label(axes.barh(names, values, color=colours), fmt=form, padding=3)
            axes.set_title(f"{title}\n{unit}" if axes is row[0] else unit, loc="left", fontsize="medium")
            axes.set(xticks=[], xlim=(0, 1.12 * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[1].set_yticks([])
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
