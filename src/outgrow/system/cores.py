"""How many cores this process may use, and whether other programs are using them."""

import math
import os
import time
from pathlib import Path

import psutil

from outgrow.system import cgroups, platforms

# Other programs count as a disturbance once they take this share of the cores that some work needs.
_BUSY_SHARE = 0.25
# The kernel counts CPU time in ticks of up to 10 ms, so less than this may be rounding.
_NOISE_SECONDS = 0.03


def usable_cores(proc: Path = cgroups.OWN_GROUPS, root: Path = cgroups.ROOT) -> int:
    """The physical cores that this process may keep busy."""
    return math.ceil(min([_allowed_cores(), *cgroups.cpu_quotas(proc, root).values()]))


class CpuLoad:
    """The CPU time that other programs take from now on: on this process's CPUs, and of its groups' quotas."""

    def __init__(self, proc: Path = cgroups.OWN_GROUPS, root: Path = cgroups.ROOT) -> None:
        self._quotas = cgroups.cpu_quotas(proc, root)
        self._start = time.perf_counter()
        self._before = self._others_seconds()

    def has_crowded(self, threads: int) -> bool:
        """Whether they have left too little for so many threads."""
        seconds = time.perf_counter() - self._start
        capacities = [_allowed_cores(), *self._quotas.values()]
        for cores, before, after in zip(capacities, self._before, self._others_seconds(), strict=True):
            spare_cores = cores - (1 - _BUSY_SHARE) * min(threads, cores)
            if after - before > max(spare_cores * seconds, _NOISE_SECONDS):
                return True
        return False

    def _others_seconds(self) -> list[float]:
        cpus = psutil.cpu_times(percpu=True)
        if platforms.LINUX:
            # A container that shows only its own CPUs numbers them anew.
            cpus = [cpus[index] for index in os.sched_getaffinity(0) if index < len(cpus)] or cpus
        busy = sum(getattr(cpu, state, 0.0) for cpu in cpus for state in ("user", "nice", "system", "steal"))
        own = time.process_time()
        return [total - own for total in (busy, *map(cgroups.cpu_seconds, self._quotas))]


def _allowed_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if platforms.LINUX else cores
