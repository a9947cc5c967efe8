"""`outgrow doctor`: this machine's health, as text or as JSON."""

import dataclasses
import json
from pathlib import Path

from outgrow.cli.text import print_rows
from outgrow.kernels.library import OPERATORS
from outgrow.llm.forecast.health import Health, advice_on, examine
from outgrow.memory import format_size


def print_doctor(disk: Path | None, *, as_json: bool) -> None:
    health = examine(disk)
    advice = advice_on(health)
    if as_json:
        print(json.dumps(dataclasses.asdict(health) | {"advice": advice}, indent=2))
    else:
        print_rows([*_rows(health), *(("Advice", line) for line in advice or ["Nothing is amiss."])])


def _rows(health: Health) -> list[tuple[str, str]]:
    kernels = "PyTorch operators" if health.kernels == OPERATORS else "native"
    products = ", ".join(f"{precision} {flops / 1e9:,.0f}" for precision, flops in health.matmul_flops.items())
    memory = f"{format_size(health.available_memory_bytes)} free of {format_size(health.memory_bytes)}"
    if health.container_limit_bytes is not None:
        memory += f", in a container of {format_size(health.container_limit_bytes)}"
    disk = f"{health.disk}: {format_size(health.disk_free_bytes)} free"
    if health.disk_read_bytes_per_second and health.disk_write_bytes_per_second:
        disk += (
            f"; reads {_rate(health.disk_read_bytes_per_second)}, writes {_rate(health.disk_write_bytes_per_second)}"
        )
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
