"""The CPU as a device."""

import psutil
import torch

from outgrow import system
from outgrow.devices import arena, upcast
from outgrow.devices.interface import DeviceInterface, Precision
from outgrow.kernels.timing import cpu_name


class Cpu(DeviceInterface):
    device = torch.device("cpu")
    slack = 0.0

    def name(self) -> str:
        return cpu_name()

    def fastest_precision(self) -> Precision:
        return "bf16" if upcast.speed_against_fp32(torch.bfloat16) == "faster" else "fp32"

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def used_bytes(self) -> int:
        return system.resident_bytes()

    def peak_bytes(self) -> int:
        return system.peak_resident_bytes()

    def free_bytes(self) -> int:
        return system.available_bytes()

    def total_bytes(self) -> int:
        return int(psutil.virtual_memory().total)

    def ceiling_bytes(self) -> int | None:
        return system.container_ceiling_bytes()

    def release_idle(self, nbytes: int | None = None) -> None:
        if nbytes is None:
            arena.trim_heap()
        else:
            arena.release_idle(nbytes)
