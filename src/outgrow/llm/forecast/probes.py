"""Short measurements of this machine. Each takes a few tenths of a second and at most 64 MiB of host memory."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from outgrow import system
from outgrow.kernels.matmul import addmm_
from outgrow.memory import MIB
from outgrow.params.layers import matmul_dtype

_SECONDS = 0.15  # for one operator, unless two tries take longer
_DISK_SECONDS = 0.25
_SLAB_BYTES = 8 * MIB
_MOST_DISK_BYTES = 256 * MIB


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Over the three products of a linear layer, on one slab of its weight."""
    tokens, inputs, outputs = (1024, 1024, 2048) if device.type == "cpu" else (4096, 2048, 4096)
    x, weight, y = (
        torch.full(shape, 0.5, dtype=dtype, device=device)
        for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    wide = matmul_dtype(dtype, device)
    products = [
        partial(addmm_, a.new_empty(len(a), b.shape[1], dtype=wide), a.to(wide), b, beta=0)
        for a, b in ((x, weight.T), (y, weight), (y.T, x))
    ]
    return 3 * 2 * tokens * inputs * outputs / _best_seconds(device, *products)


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
    buffers = [memoryview(system.map_pages(_SLAB_BYTES)) for _ in range(2)]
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
    """The sum of each run's best time. They take turns, so that a slow spell does not hit all tries of one."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + _SECONDS * len(runs)
    with torch.no_grad():
        while len(times[0]) < 2 or time.perf_counter() < deadline:
            for run, own in zip(runs, times, strict=True):
                began = time.perf_counter()
                run()
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                own.append(time.perf_counter() - began)
    return sum(map(min, times))
