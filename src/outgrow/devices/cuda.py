"""NVIDIA's and AMD's GPUs. No other module calls `torch.cuda`."""

import contextlib
import functools
from collections.abc import Callable

import torch

from outgrow.devices.accelerator import Accelerator, StreamEvent
from outgrow.devices.interface import Event, Precision, Undo

GPU_TYPE = "cuda"
"""The type of device that is chosen when the user names none."""
_REGISTER_PORTABLE = 1


def gpu_in_use() -> torch.device | None:
    """The current GPU, or None if this process has not yet used any."""
    return torch.device(GPU_TYPE, torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def process_group_backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and torch.distributed.is_nccl_available() else "gloo"


class Cuda(Accelerator):
    _can_pin = True

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def shares_ram(self) -> bool:
        return bool(torch.cuda.get_device_properties(self.device).is_integrated)

    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def fastest_precision(self) -> Precision:
        with torch.cuda.device(self.device):
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return "bf16"
        return "fp16" if torch.cuda.get_device_capability(self.device) >= (7, 0) else "fp32"

    def _allocated(self, figure: str) -> int:
        # `memory_allocated` would flatten and sort all the statistics first.
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return int(statistics["allocated_bytes"]["all"][figure]) if statistics else 0

    def used_bytes(self) -> int:
        return self._allocated("current")

    def peak_bytes(self) -> int:
        return self._allocated("peak")

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def ceiling_bytes(self) -> int:
        return self.free_bytes() + torch.cuda.memory_reserved(self.device)

    def make_current(self) -> None:
        if self.device.index is not None:
            torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def current_stream(self) -> torch.Stream:
        return torch.cuda.current_stream(self.device)

    def pin(self, host: torch.Tensor) -> Undo:
        # In place: `pin_memory()` would copy into a second pool, which rounds sizes up to powers of two.
        address = host.data_ptr()
        with torch.cuda.device(self.device):
            if self._can_pin:
                if int(torch.cuda.cudart().cudaHostRegister(address, host.nbytes, _REGISTER_PORTABLE)) == 0:
                    return functools.partial(self._unpin, address)
                # Copies of pageable memory are slower, and as correct. CUDA keeps the failure for the check after
                # the next launch, so one is spent on that.
                self._can_pin = False
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self.device)
        return self._wait_for_copies

    def _wait_for_copies(self) -> None:
        for stream in self._copy_streams:  # a store may die with copies in flight
            stream.synchronize()

    def _unpin(self, address: int) -> None:
        self._wait_for_copies()
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @functools.cached_property
    def _copy_streams(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        """One each way, because the bus carries both at once."""
        return torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)

    def run_aside(self, job: Callable[[], None], after: Event) -> Event:
        self.make_current()
        with torch.cuda.stream(self._side_stream):
            return super().run_aside(job, after)

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        return self._copy(self._copy_streams[0], target, source)

    def download(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        return self._copy(self._copy_streams[1], target, source)

    def _copy(self, stream: torch.cuda.Stream, target: torch.Tensor, source: torch.Tensor) -> Event:
        # Also for a fresh target: the allocator hands out memory that queued operators may still be using.
        stream.wait_stream(self.current_stream())
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return StreamEvent(stream.record_event(), self)
