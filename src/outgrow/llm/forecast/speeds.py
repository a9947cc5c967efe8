"""This machine's speeds, measured once and then remembered in the user's cache."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from outgrow.kernels.choices import cache_folder
from outgrow.kernels.library import isa
from outgrow.kernels.matmul import backend
from outgrow.llm.forecast import probes
from outgrow.memory import MIB, trim_heap
from outgrow.params.layers import matmul_dtype
from outgrow.planning.options import DTYPES

_MOST_ENTRIES = 200
# A slow spell of a shared core or disk can outlast one probe.
_TRIES_AFRESH = 3
# Figures from a busy machine serve this long, and are then measured again.
_BUSY_SECONDS = 300
# Other programs count as a disturbance once they take this share of the cores that the measurement needs.
_BUSY_SHARE = 0.25
# For a disk too full to be measured: a SATA SSD.
_UNKNOWN_DISK_RATE = 500e6


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """One rank's share, in a second: floating-point operations for `matmul`, and bytes for the rest."""

    matmul: float
    memory: float
    disk_read: float
    disk_write: float
    device_memory: float = math.inf
    link: float = math.inf
    network: float = math.inf
    """To other machines. Infinite where all ranks are on one."""
    cores: float = math.inf
    """That compute, for all of a machine's ranks."""


class Gauge:
    """Measures with `threads` threads. `busy` says whether any figure that it gave was taken on a busy machine."""

    def __init__(self, threads: int, *, afresh: bool = False) -> None:
        self.busy = False
        self._threads, self._afresh = threads, afresh
        self._given: dict[str, list[float]] = {}

    def speeds(self, device: torch.device, precision: str, folder: Path, local_ranks: int) -> Speeds:
        read, write = self.disk(folder) or (_UNKNOWN_DISK_RATE, _UNKNOWN_DISK_RATE)
        on_gpu = device.type == "cuda"
        # Where 16 bits are widened, the rate is fp32's, and a second measurement would differ only by its noise.
        widened = matmul_dtype(DTYPES[precision], device) == torch.float32
        return Speeds(
            matmul=self.matmul(device, "fp32" if widened else precision),
            memory=self.memory(torch.device("cpu")),
            disk_read=read / local_ranks,
            disk_write=write / local_ranks,
            device_memory=self.memory(device) if on_gpu else math.inf,
            link=self.link(device) if on_gpu else math.inf,
            cores=self._threads * local_ranks,
        )

    def matmul(self, device: torch.device, precision: str) -> float:
        name = f"{precision} matmul on {self._name(device)}"
        return self._figures(name, 1, lambda: [probes.matmul_flops(device, DTYPES[precision])])[0]

    def memory(self, device: torch.device) -> float:
        return self._figures(f"memory of {self._name(device)}", 1, lambda: [probes.memory_rate(device)])[0]

    def link(self, device: torch.device) -> float:
        return self._figures(f"link to {self._name(device)}", 1, lambda: [probes.link_rate(device)])[0]

    def disk(self, folder: Path) -> Sequence[float] | None:
        """Read and write; None for a disk that takes no data. A file system's folders share their figures."""
        mount = next(path for path in (folder.resolve(), *folder.resolve().parents) if os.path.ismount(path))
        try:
            return self._figures(f"disk at {mount}", 2, lambda: probes.disk_rates(folder))
        except OSError:
            return None

    def _name(self, device: torch.device) -> str:
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        return f"{self._threads} threads, {isa()}, {backend()}"

    def _figures(self, name: str, count: int, probe: Callable[[], Sequence[float]]) -> list[float]:
        versions = f"outgrow {importlib.metadata.version('outgrow')}, torch {torch.__version__}"
        key = f"{name}; {platform.node()}, {platform.machine()}, {os.cpu_count()} CPUs; {versions}"
        if key not in self._given:
            known = _checked(_read().get(key), count)
            if known is None or self._afresh or (known["busy"] and abs(time.time() - known["at"]) > _BUSY_SECONDS):
                fresh = self._measure(probe)
                _write(key, best := _better(known, fresh))
                known = fresh if self._afresh else best
            self._given[key] = known["rates"]
            self.busy |= known["busy"]
        return self._given[key]

    def _measure(self, probe: Callable[[], Sequence[float]]) -> dict[str, Any]:
        with _threads(self._threads):
            began, others = time.perf_counter(), _others_seconds()
            tries = [probe() for _ in range(_TRIES_AFRESH if self._afresh else 1)]
            rates = [max(each) for each in zip(*tries, strict=True)]
            cores_taken = (_others_seconds() - others) / (time.perf_counter() - began)
        trim_heap()
        busy = cores_taken > (os.cpu_count() or 1) - (1 - _BUSY_SHARE) * min(self._threads, os.cpu_count() or 1)
        return {"rates": rates, "busy": busy, "at": time.time()}


def cache_file() -> Path:
    return cache_folder() / "speeds.json"


def _better(known: dict[str, Any] | None, fresh: dict[str, Any]) -> dict[str, Any]:
    """A disturbance only ever slows a measurement."""
    if known is None or not fresh["busy"]:
        return fresh
    return fresh | {"rates": list(map(max, known["rates"], fresh["rates"]))} if known["busy"] else known


def _checked(entry: Any, count: int) -> dict[str, Any] | None:
    if not isinstance(entry, dict) or [type(entry.get(key)) for key in ("rates", "busy", "at")] != [list, bool, float]:
        return None
    plausible = (isinstance(rate, float) and 1e3 < rate < 1e18 for rate in entry["rates"])
    return entry if len(entry["rates"]) == count and all(plausible) else None


def _read() -> dict[str, Any]:
    try:
        with cache_file().open("rb") as file:
            entries = json.loads(file.read(MIB))
    except (OSError, ValueError, RecursionError):
        return {}
    return entries if isinstance(entries, dict) else {}


def _write(key: str, entry: dict[str, Any]) -> None:
    """A cache that cannot be written costs a measurement each time, and nothing else."""
    path = cache_file()
    entries = [*((other, value) for other, value in _read().items() if other != key), (key, entry)]
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_text(json.dumps(dict(entries[-_MOST_ENTRIES:]), indent=1))
        staged.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            staged.unlink()


def _others_seconds() -> float:
    """The CPU time that all other processes have had."""
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0)) - time.process_time()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
