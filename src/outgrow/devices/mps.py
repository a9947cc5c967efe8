"""Apple's GPUs. The memory calls of `torch.accelerator` fail for them before PyTorch 2.13, so `torch.mps` answers."""

import functools
import os

import torch

from outgrow import _torch, system
from outgrow.devices.accelerator import Accelerator
from outgrow.devices.interface import Precision, Undo

_DEFAULT_FRACTION = 1.7  # of the allocator's ceiling, which PyTorch has no call to read


class Mps(Accelerator):
    _peak_bytes = 0

    def name(self) -> str:
        return torch.backends.mps.get_name()

    def fastest_precision(self) -> Precision:
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp32"

    def shares_ram(self) -> bool:
        return True

    def generator(self) -> torch.Generator:
        return _torch.get_default_mps_generator()  # type: ignore[no-any-return]

    def used_bytes(self) -> int:
        used_bytes = torch.mps.current_allocated_memory()
        self._peak_bytes = max(self._peak_bytes, used_bytes)
        return used_bytes

    def peak_bytes(self) -> int:
        """The most that `used_bytes` has seen, since `torch.mps` keeps no record."""
        return max(self.used_bytes(), self._peak_bytes)

    def total_bytes(self) -> int:
        return torch.mps.recommended_max_memory()

    def free_bytes(self) -> int:
        return max(0, min(self.total_bytes() - torch.mps.driver_allocated_memory(), system.available_bytes()))

    def ceiling_bytes(self) -> int:
        return min(self.total_bytes(), system.available_bytes() + torch.mps.driver_allocated_memory())

    def limit(self, limit_bytes: int) -> Undo:
        # Without it the allocator keeps freed buffers, in the process's footprint, until RAM is full.
        before = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _DEFAULT_FRACTION))
        torch.mps.empty_cache()
        torch.mps.set_per_process_memory_fraction(min(before or _DEFAULT_FRACTION, limit_bytes / self.total_bytes()))
        return functools.partial(torch.mps.set_per_process_memory_fraction, before)

    def allocate(self, nbytes: int) -> torch.Tensor:
        try:
            return super().allocate(nbytes)
        except RuntimeError as error:  # the allocator does not raise the class on which the store makes room
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(str(error)) from None

    def make_current(self) -> None:
        """There is only one."""

    def synchronize(self) -> None:
        torch.mps.synchronize()
