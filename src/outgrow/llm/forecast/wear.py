"""What a whole run writes to a machine's disks, against `--disk-writes`."""

import math
from dataclasses import dataclass

from outgrow.llm.forecast.costs import Footprint, StepTime
from outgrow.llm.options import CHECKPOINT_SECONDS, JobOptions
from outgrow.memory import format_size, parse_size

USUAL_STEPS = 1000
"""What a run of unknown length is taken to have."""

# A forecast of writes may be this much too low, so a plan leaves that much of the limit unused.
_FORECAST_ERROR = 0.15


@dataclass(frozen=True, kw_only=True)
class Wear:
    """What the writes of a run depend on, besides the way in which its steps are run."""

    options: JobOptions
    steps: int | None
    local_ranks: int = 1
    export_bytes: int = 0
    checkpoint_bytes: int = 0

    @property
    def limit_bytes(self) -> int:
        return parse_size(self.options.disk_writes, "--disk-writes")

    @property
    def aim_bytes(self) -> int:
        """The most that a plan's forecast should come to, if the run is to keep to the limit."""
        return int(self.limit_bytes / (1 + _FORECAST_ERROR))

    def run_bytes(self, size: Footprint, time: StepTime | None) -> int:
        """Loading, the steps, the checkpoints and the export. A step that spills nothing needs no `time`."""
        steps = self.steps or USUAL_STEPS
        spilled = size.loading_bytes + (steps * time.disk.written if time else 0)
        saves = count_saves(self.options, steps, time)
        return int(self.local_ranks * spilled + saves * self.checkpoint_bytes + self.export_bytes)

    def remarks(self, run_bytes: int) -> list[str]:
        """What to tell the user of the chosen plan, which writes `run_bytes`."""
        if run_bytes <= self.limit_bytes:
            return []
        return [
            f"No plan keeps to --disk-writes {self.options.disk_writes}. This one writes least: about "
            f"{format_size(run_bytes)} in {self.steps or USUAL_STEPS:,} steps."
        ]


def count_saves(options: JobOptions, steps: int | None, time: StepTime | None = None) -> float:
    """The checkpoints that `--save-every` asks for. Without that flag, and with a `time`, those that the clock does."""
    if options.save_every == 0 or (options.save_every is None and time is None):
        return 0
    if steps is None:
        return math.inf
    if options.save_every:
        return math.ceil(steps / options.save_every)
    assert time is not None
    intervals = steps * time.seconds / CHECKPOINT_SECONDS
    # A run that has saved does so at its end too, as does any run of adapters.
    return math.ceil(intervals) if intervals >= 1 or options.lora else 0
