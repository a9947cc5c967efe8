"""`outgrow doctor`: measures this machine afresh, and says what is amiss, as text or as JSON."""

import importlib.metadata
import json
import platform
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from outgrow import devices, system
from outgrow.cli.text import print_rows
from outgrow.comm.shared import SharedMemory
from outgrow.kernels import timing
from outgrow.kernels.library import OPERATORS, available_isas, isa
from outgrow.kernels.matmul import backend
from outgrow.llm.forecast.speeds import CPU, SpeedMeter
from outgrow.memory import GIB, format_size, spill_folder
from outgrow.planning.options import DTYPES

_LITTLE_MEMORY_BYTES = GIB
_LITTLE_DISK_BYTES = 10 * GIB
_SLOW_DISK_RATE = 300e6


def print_doctor(disk: Path | None, *, as_json: bool) -> None:
    health = _examine(spill_folder(disk))
    advice = list(_advice(health))
    if as_json:
        print(json.dumps(vars(health) | {"advice": advice}, indent=2, default=vars))
    else:
        print_rows([*_rows(health), *(("Advice", line) for line in advice or ["Nothing is amiss."])])


def _examine(folder: Path) -> SimpleNamespace:
    """The keys of `--json`. What is measured replaces the cached speeds and choices of kernels, unless it is busy."""
    has_remeasured = devices.remeasure_choices()
    meter = SpeedMeter(afresh=True)
    disk_read, disk_write = meter.disk(folder) or (None, None)
    direct_io = None
    with suppress(OSError), closing(system.ScratchFile(folder)) as file:
        direct_io = file.direct
    with devices.tensor_arena() as arena:
        has_arena = arena is not None
    return SimpleNamespace(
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
        precision=devices.interface_for(CPU).fastest_precision(),
        matmul_flops={precision: meter.matmul(CPU, precision) for precision in DTYPES},
        memory_bytes=psutil.virtual_memory().total,
        available_memory_bytes=system.available_bytes(),
        container_limit_bytes=system.container_limit_bytes(),
        memory_bytes_per_second=meter.memory(CPU),
        tensor_arena=has_arena,
        disk=str(folder),
        disk_free_bytes=system.free_disk_bytes(folder),
        disk_in_ram=system.is_ram_backed(folder),
        direct_io=direct_io,
        disk_read_bytes_per_second=disk_read,
        disk_write_bytes_per_second=disk_write,
        gpus=[_examine_gpu(device, meter) for kind in devices.ACCELERATORS for device in devices.gpus(kind)],
        shared_memory=SharedMemory.create(0, 2) is not None,
        busy=meter.busy or not has_remeasured,
    )


def _examine_gpu(device: torch.device, meter: SpeedMeter) -> SimpleNamespace:
    gpu = devices.interface_for(device)
    return SimpleNamespace(
        name=gpu.name(),
        memory_bytes=gpu.total_bytes(),
        free_bytes=gpu.free_bytes(),
        precision=gpu.fastest_precision(),
        matmul_flops=meter.matmul(device, gpu.fastest_precision()),
        memory_bytes_per_second=meter.memory(device),
        link_bytes_per_second=meter.link(device),
    )


def _advice(health: SimpleNamespace) -> Iterator[str]:
    best = health.available_kernels[0]
    is_native_linux = system.LINUX and health.kernels != OPERATORS
    disk = health.disk
    if health.busy:
        yield "Other programs were too busy for a true measurement, so it was not kept. Run this again when they rest."
    if best == OPERATORS:
        yield "The native core is missing, which slows every step. Install GCC or Clang, and then outgrow again."
    if health.kernels != best:
        yield f"OUTGROW_ISA selects {health.kernels}, and {best} is faster. Unset it."
    if health.threads != health.cores:
        yield f"PyTorch runs {health.threads} threads on {health.cores} cores. Set OMP_NUM_THREADS={health.cores}."
    if health.available_memory_bytes < _LITTLE_MEMORY_BYTES:
        free = format_size(health.available_memory_bytes)
        yield f"Only {free} of memory is free. Close other programs, or raise the container's limit."
    if is_native_linux and not health.tensor_arena:
        yield (
            "Tensors do not reuse each other's memory, which slows a job under a budget. Unset OUTGROW_HEAP and any "
            "`ulimit -v`."
        )
    if health.disk_in_ram:
        yield f"{disk} is in RAM, so what is spilled there saves no memory. Pass --disk with a folder on an SSD."
    elif health.direct_io is False and system.LINUX:
        yield f"{disk} has no direct I/O, so its speed may be the page cache's. A local disk is safer."
    if health.disk_free_bytes < _LITTLE_DISK_BYTES:
        free = format_size(health.disk_free_bytes)
        yield f"{disk} has {free} free, and a spilled parameter takes 16 bytes. Free some space, or pass --disk."
    if health.disk_write_bytes_per_second is None:
        yield f"{disk} cannot be written to. Pass another --disk."
    elif health.disk_write_bytes_per_second < _SLOW_DISK_RATE:
        yield f"{disk} is slow, and a job that spills will wait for it. Pass --disk with a folder on an NVMe SSD."
    if not health.gpus and shutil.which("nvidia-smi"):
        yield (
            "An NVIDIA driver is installed, and PyTorch finds no GPU. Install a build of PyTorch for this driver's "
            "CUDA, and check CUDA_VISIBLE_DEVICES."
        )
    if is_native_linux and not health.shared_memory:
        yield (
            "Local ranks will talk through sockets, which is slower. Make room in /dev/shm, or name another mount in "
            "OUTGROW_SHM."
        )
    if not timing.can_keep():
        yield f"{system.cache_folder()} cannot be written to, so every plan measures anew. Set XDG_CACHE_HOME."


def _rows(health: SimpleNamespace) -> list[tuple[str, str]]:
    kernels = "PyTorch operators" if health.kernels == OPERATORS else "native"
    products = ", ".join(f"{precision} {flops / 1e9:,.0f}" for precision, flops in health.matmul_flops.items())
    memory = f"{format_size(health.available_memory_bytes)} free of {format_size(health.memory_bytes)}"
    if health.container_limit_bytes is not None:
        memory += f", in a container of {format_size(health.container_limit_bytes)}"
    disk = f"{health.disk}: {format_size(health.disk_free_bytes)} free"
    if health.disk_read_bytes_per_second and health.disk_write_bytes_per_second:
        disk += f"; reads {_rate(health.disk_read_bytes_per_second)}"
        disk += f", writes {_rate(health.disk_write_bytes_per_second)}"
        disk += ", with direct I/O" if health.direct_io else ", through the page cache"
    gpus = [
        f"{gpu.name}: {format_size(gpu.free_bytes)} free of {format_size(gpu.memory_bytes)}; "
        f"{gpu.matmul_flops / 1e12:.3g} TFLOP/s in {gpu.precision}; memory {_rate(gpu.memory_bytes_per_second)}, "
        f"link {_rate(gpu.link_bytes_per_second)}"
        for gpu in health.gpus
    ]
    return [
        ("Versions", ", ".join(f"{name} {version}" for name, version in health.versions.items())),
        ("Kernels", f"{health.kernels} ({kernels}), {health.threads} threads on {health.cores} cores"),
        ("Matmul", f"{health.matmul_backend} back end; GFLOP/s: {products}; auto precision is {health.precision}"),
        ("Memory", f"{memory}; {_rate(health.memory_bytes_per_second)}"),
        ("Disk", disk),
        *(("GPU", gpu) for gpu in gpus or ["none"]),
        ("Local ranks", "shared memory" if health.shared_memory else "sockets, without shared memory"),
    ]


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:,.2f} GB/s"
