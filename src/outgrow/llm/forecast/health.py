"""What `outgrow doctor` finds on this machine, and what it advises."""

import importlib.metadata
import os
import platform
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from outgrow import system
from outgrow.comm.shared import SharedMemory
from outgrow.devices.upcast import fastest_precision
from outgrow.kernels.library import OPERATORS, available_isas, isa
from outgrow.kernels.matmul import backend
from outgrow.llm.forecast.speeds import Gauge, cache_file
from outgrow.memory import GIB, format_size, free_bytes, reuse_tensor_memory, spill_folder
from outgrow.planning.options import DTYPES

_LITTLE_MEMORY_BYTES = GIB
_LITTLE_DISK_BYTES = 10 * GIB
_SLOW_DISK_RATE = 300e6


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    memory_bytes: int
    free_bytes: int
    precision: str
    matmul_flops: float
    memory_bytes_per_second: float
    link_bytes_per_second: float


@dataclass(frozen=True, kw_only=True)
class Health:
    versions: dict[str, str]
    kernels: str
    available_kernels: tuple[str, ...]
    matmul_backend: str
    threads: int
    cores: int
    precision: str
    matmul_flops: dict[str, float]
    memory_bytes: int
    available_memory_bytes: int
    container_limit_bytes: int | None
    memory_bytes_per_second: float
    tensor_arena: bool
    disk: str
    disk_free_bytes: int
    disk_in_ram: bool
    direct_io: bool | None
    """None where no file can be made, as the two speeds are where none can be filled."""
    disk_read_bytes_per_second: float | None
    disk_write_bytes_per_second: float | None
    gpus: tuple[Gpu, ...]
    shared_memory: bool
    busy: bool
    """Whether other programs disturbed the measurements."""


def examine(disk: Path | None) -> Health:
    """Measures afresh, and replaces the figures that plans use."""
    cpu, folder = torch.device("cpu"), spill_folder(disk)
    gauge = Gauge(torch.get_num_threads(), afresh=True)
    direct, disk_rates = None, gauge.disk(folder)
    with suppress(OSError), closing(system.ScratchFile(folder)) as file:
        direct = file.direct
    return Health(
        versions={
            "outgrow": importlib.metadata.version("outgrow"),
            "PyTorch": str(torch.__version__),
            "transformers": importlib.metadata.version("transformers"),
            "Python": platform.python_version(),
            platform.system(): platform.machine(),
        },
        kernels=isa(),
        available_kernels=available_isas(),
        matmul_backend=backend(),
        threads=torch.get_num_threads(),
        cores=system.usable_cores(),
        precision=fastest_precision(cpu),
        matmul_flops={precision: gauge.matmul(cpu, precision) for precision in DTYPES},
        memory_bytes=psutil.virtual_memory().total,
        available_memory_bytes=system.available_bytes(),
        container_limit_bytes=system.container_limit_bytes(),
        memory_bytes_per_second=gauge.memory(cpu),
        tensor_arena=reuse_tensor_memory() is not None,
        disk=str(folder),
        disk_free_bytes=free_bytes(folder),
        disk_in_ram=system.is_ram_backed(folder),
        direct_io=direct,
        disk_read_bytes_per_second=disk_rates[0] if disk_rates else None,
        disk_write_bytes_per_second=disk_rates[1] if disk_rates else None,
        gpus=tuple(_gpu(index, gauge) for index in range(torch.cuda.device_count() * torch.cuda.is_available())),
        shared_memory=SharedMemory.create(0, 2) is not None,
        busy=gauge.busy,
    )


def _gpu(index: int, gauge: Gauge) -> Gpu:
    device = torch.device("cuda", index)
    (free, total), precision = torch.cuda.mem_get_info(device), fastest_precision(device)
    return Gpu(
        name=torch.cuda.get_device_name(device),
        memory_bytes=total,
        free_bytes=free,
        precision=precision,
        matmul_flops=gauge.matmul(device, precision),
        memory_bytes_per_second=gauge.memory(device),
        link_bytes_per_second=gauge.link(device),
    )


def advice_on(health: Health) -> list[str]:
    best, written = health.available_kernels[0], health.disk_write_bytes_per_second
    findings = {
        "The native core is missing, which slows every step. Install GCC or Clang, and then outgrow again.": (
            best == OPERATORS
        ),
        f"OUTGROW_ISA selects {health.kernels}, and {best} is faster. Unset it.": health.kernels != best,
        f"PyTorch runs {health.threads} threads on {health.cores} cores. Set OMP_NUM_THREADS={health.cores}.": (
            health.threads != health.cores
        ),
        f"Only {format_size(health.available_memory_bytes)} of memory is free. Close other programs, or raise the "
        "container's limit.": health.available_memory_bytes < _LITTLE_MEMORY_BYTES,
        "Tensors do not reuse each other's memory, which slows a job under a budget. Unset OUTGROW_HEAP and any "
        "`ulimit -v`.": not health.tensor_arena and system.LINUX and health.kernels != OPERATORS,
        f"{health.disk} is in RAM, so what is spilled there saves no memory. Pass --disk with a folder on an SSD.": (
            health.disk_in_ram
        ),
        f"{health.disk} has {format_size(health.disk_free_bytes)} free, and a spilled parameter takes 16 bytes. Free "
        "some space, or pass --disk.": health.disk_free_bytes < _LITTLE_DISK_BYTES,
        f"{health.disk} cannot be written to. Pass another --disk.": written is None,
        f"{health.disk} is slow, and a job that spills will wait for it. Pass --disk with a folder on an NVMe SSD.": (
            written is not None and written < _SLOW_DISK_RATE
        ),
        f"{health.disk} has no direct I/O, so its speed may be the page cache's. A local disk is safer.": (
            health.direct_io is False and system.LINUX and not health.disk_in_ram
        ),
        "An NVIDIA driver is installed, and PyTorch finds no GPU. Install a build of PyTorch for this driver's CUDA, "
        "and check CUDA_VISIBLE_DEVICES.": not health.gpus and shutil.which("nvidia-smi") is not None,
        "Local ranks will talk through sockets, which is slower. Make room in /dev/shm, or name another mount in "
        "OUTGROW_SHM.": not health.shared_memory and system.LINUX and health.kernels != OPERATORS,
        "Other programs were busy, so the speeds may be too low. Run this again when the machine is idle.": health.busy,
        f"{cache_file().parent} cannot be written to, so every plan measures anew. Set XDG_CACHE_HOME.": (
            not os.access(cache_file().parent, os.W_OK)
        ),
    }
    return [advice for advice, applies in findings.items() if applies]
