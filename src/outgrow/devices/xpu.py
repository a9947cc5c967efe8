"""Intel's GPUs."""

import torch

from outgrow import system
from outgrow.devices.accelerator import Accelerator
from outgrow.devices.interface import Precision


class Xpu(Accelerator):
    def name(self) -> str:
        return torch.xpu.get_device_name(self.device)

    def fastest_precision(self) -> Precision:
        return "bf16" if torch.xpu.is_bf16_supported(including_emulation=False) else "fp32"

    def shares_ram(self) -> bool:
        # Older releases of PyTorch do not say.
        return bool(getattr(torch.xpu.get_device_properties(self.device), "is_integrated_gpu", False))

    def total_bytes(self) -> int:
        return int(torch.xpu.get_device_properties(self.device).total_memory)

    def free_bytes(self) -> int:
        try:
            free_bytes = super().free_bytes()
        except RuntimeError:  # not every driver can tell what other processes hold
            free_bytes = self.total_bytes() - torch.accelerator.memory_reserved(self.device)
        return min(free_bytes, system.available_bytes()) if self.shares_ram() else free_bytes
