"""This machine's speeds. Each probe takes a few tenths of a second and at most 64 MiB of host memory."""

import importlib.metadata
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outgrow import devices, system
from outgrow.kernels import timing
from outgrow.kernels.int8 import Int8Matrix, add_int8_product, round_rows
from outgrow.kernels.library import isa
from outgrow.kernels.matmul import addmm_, backend
from outgrow.memory import MIB, trim_heap
from outgrow.params.layers import matmul_dtype
from outgrow.planning.options import DTYPES

CPU = torch.device("cpu")
# A slow spell of a shared core or disk can outlast one probe.
_TRIES_AFRESH = 3
# For a disk too full to be measured: a SATA SSD.
_UNKNOWN_DISK_RATE = 500e6
_OPERATOR_SECONDS = 0.15
_DISK_SECONDS = 0.25
_SLAB_BYTES = 8 * MIB
_MOST_DISK_BYTES = 256 * MIB


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """One rank's share, in a second: floating-point operations for `matmul`, and bytes for the rest."""

    matmul: float
    int8_matmul: float | None = None  # with a weight in 8 bits, where that has been measured
    memory: float
    disk_read: float
    disk_write: float
    device_memory: float = math.inf
    link: float = math.inf
    network: float = math.inf  # to other machines; infinite where all ranks are on one
    cores: float = math.inf  # that compute, for all of a machine's ranks


class SpeedMeter:
    """Gives speeds from the user's cache, and measures those that are missing, or with `afresh` all.

    `busy` says whether other programs disturbed a measurement. Such a figure lasts only as long as this object.
    """

    def __init__(self, *, afresh: bool = False) -> None:
        self.busy = False
        self._afresh = afresh
        self._given: dict[str, list[float]] = {}

    def speeds(self, device: torch.device, precision: str, folder: Path, local_ranks: int) -> Speeds:
        """Those of one of `local_ranks` ranks, each with as many threads as PyTorch has now."""
        read, write = self.disk(folder) or (_UNKNOWN_DISK_RATE, _UNKNOWN_DISK_RATE)
        # Where 16 bits are upcast, the rate is fp32's, and a second measurement would differ only by its noise.
        if matmul_dtype(DTYPES[precision], device) == torch.float32:
            precision = "fp32"
        return Speeds(
            matmul=self.matmul(device, precision),
            memory=self.memory(CPU),
            disk_read=read / local_ranks,
            disk_write=write / local_ranks,
            device_memory=self.memory(device) if devices.is_gpu(device) else math.inf,
            link=self.link(device) if devices.is_gpu(device) else math.inf,
            cores=torch.get_num_threads() * local_ranks,
        )

    def matmul(self, device: torch.device, precision: str) -> float:
        dtype = DTYPES[precision]
        name = f"{precision} matmul as {matmul_dtype(dtype, device)} on {_name(device)}"
        return self._rates(name, 1, lambda: [matmul_flops(device, dtype)])[0]

    def int8_matmul(self) -> float:
        return self._rates(f"int8 matmul on {_name(CPU)}", 1, lambda: [int8_matmul_flops()])[0]

    def memory(self, device: torch.device) -> float:
        return self._rates(f"memory of {_name(device)}", 1, lambda: [memory_rate(device)])[0]

    def link(self, device: torch.device) -> float:
        return self._rates(f"link to {_name(device)}", 1, lambda: [link_rate(device)])[0]

    def disk(self, folder: Path) -> Sequence[float] | None:
        """Read and write; None for a disk that takes no data. A file system's folders share their figures."""
        mount = next(path for path in (folder.resolve(), *folder.resolve().parents) if os.path.ismount(path))
        try:
            return self._rates(f"disk at {mount}", 2, lambda: disk_rates(folder))
        except OSError:
            return None

    def _rates(self, name: str, count: int, probe: Callable[[], Sequence[float]]) -> list[float]:
        def best() -> list[float]:
            tries = [probe() for _ in range(_TRIES_AFRESH if self._afresh else 1)]
            trim_heap()
            return [max(rates) for rates in zip(*tries, strict=True)]

        def is_valid(kept: Any) -> bool:
            return type(kept) is list and len(kept) == count and all(type(x) is float and 1e3 < x < 1e18 for x in kept)

        if name not in self._given:
            machine = f"{platform.node()}, outgrow {importlib.metadata.version('outgrow')}"
            measurement = timing.measure(f"{name}; {machine}", best, is_valid, afresh=self._afresh)
            self._given[name] = measurement.value
            self.busy |= measurement.busy
        return self._given[name]


def _name(device: torch.device) -> str:
    if devices.is_gpu(device):
        return devices.interface_for(device).name()
    return f"{torch.get_num_threads()} threads, {isa()}, {backend()}"


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Over the three products of a linear layer, on one slab of its weight."""
    tokens, inputs, outputs = (1024, 1024, 2048) if device.type == "cpu" else (4096, 2048, 4096)
    x, weight, y = (
        torch.full(shape, 0.5, dtype=dtype, device=device)
        for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    product_dtype = matmul_dtype(dtype, device)
    products = [
        partial(addmm_, a.new_empty(len(a), b.shape[1], dtype=product_dtype), a.to(product_dtype), b, beta=0)
        for a, b in ((x, weight.T), (y, weight), (y.T, x))
    ]
    return 3 * 2 * tokens * inputs * outputs / _best_seconds(device, *products)


def int8_matmul_flops() -> float:
    """On the CPU, over the two products of a frozen linear layer."""
    x, y = torch.full((2, 1024, 1024), 0.5, dtype=torch.float32, device=CPU)
    weight = Int8Matrix(*round_rows(x))
    products = [partial(add_int8_product, y, x, b, 1, 0) for b in (weight.T, weight)]
    return 2 * 2 * 1024**3 / _best_seconds(CPU, *products)


def memory_rate(device: torch.device) -> float:
    """Bytes read and written in a second, by an elementwise operator on more than the caches hold."""
    target, source = torch.ones(2, 8 * MIB if device.type == "cpu" else 16 * MIB, device=device, dtype=torch.float32)
    return 3 * int(source.nbytes) / _best_seconds(device, lambda: target.add_(source))


def link_rate(device: torch.device) -> float:
    """Between pinned host memory and a GPU, the mean of both ways."""
    host = torch.ones(32 * MIB, dtype=torch.uint8, device="cpu", pin_memory=True)
    there = host.to(device)
    return 2 * host.nbytes / _best_seconds(device, lambda: host.copy_(there.copy_(host, non_blocking=True)))


def disk_rates(folder: Path) -> tuple[float, float]:
    """Read and write, as the store does them: whole slabs, two at a time, past the page cache where that can be."""
    folder.mkdir(parents=True, exist_ok=True)
    buffers = [system.map_pages(_SLAB_BYTES) for _ in range(2)]
    for buffer in buffers:  # Some disks and file systems compress.
        torch.frombuffer(buffer, dtype=torch.int64).random_(generator=torch.Generator())
    pair = len(buffers) * _SLAB_BYTES
    with closing(system.ScratchFile(folder)) as file, ThreadPoolExecutor(len(buffers)) as threads:

        def rates(move: Callable[[memoryview, int], int], end: int) -> list[float]:
            found, deadline = [], time.perf_counter() + _DISK_SECONDS
            for offset in range(0, end, pair):
                began = time.perf_counter()
                moved = sum(threads.map(move, buffers, (offset, offset + _SLAB_BYTES)))
                found.append(moved / (time.perf_counter() - began))
                if time.perf_counter() > deadline:
                    break
            return found

        file.reserve(0, _MOST_DISK_BYTES)
        written = rates(file.write, _MOST_DISK_BYTES)
        return statistics.median(rates(file.read, pair * len(written))), statistics.median(written)


def _best_seconds(device: torch.device, *runs: Callable[[], object]) -> float:
    return sum(timing.best_seconds(runs, _OPERATOR_SECONDS * len(runs), devices.interface_for(device).synchronize))
