"""Everything that the device tier asks of a GPU, and CUDA's answers. No other part of the store calls CUDA."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Protocol

import torch

_REGISTER_PORTABLE = 1


class Copy(Protocol):
    """A copy in flight. Copies in one direction end in the order in which they began."""

    def done(self) -> bool: ...

    def synchronize(self) -> None:
        """The host waits for it."""

    def precede_compute(self) -> None:
        """Operators that are queued from now on wait for it. The host does not."""


class Gauge(Protocol):
    option: str  # that sets the budget
    confiner: str  # what may leave less than that
    slack: float  # the share of a budget that is lost to the allocator

    def used_bytes(self) -> int: ...

    def peak_bytes(self) -> int: ...

    def ceiling_bytes(self) -> int | None:
        """The most that others now leave this process, whatever its budget. May be slow."""

    def release_idle(self, nbytes: int) -> None:
        """Gives back up to `nbytes` that count as used, but are only kept for reuse."""

    def trim(self) -> None:
        """Gives back all that it can."""


class Accelerator(Gauge, Protocol):
    """As a gauge it measures the memory of this process's tensors on the device."""

    device: torch.device

    def free_bytes(self) -> int: ...

    def confine(self, limit_bytes: int) -> Callable[[], None]:
        """Makes allocations past the limit fail. Returns what undoes that."""

    def allocate(self, nbytes: int) -> torch.Tensor: ...

    def pin(self, host: torch.Tensor) -> Callable[[], None]:
        """Locks pages, so that copies run beside the host. Returns what must be called before they are unmapped."""

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> Copy:
        """Starts once the operators that are queued so far have ended, as `download` does."""

    def download(self, target: torch.Tensor, source: torch.Tensor) -> Copy: ...


def accelerator_for(device: torch.device) -> Accelerator | None:
    return _cuda(device) if device.type == "cuda" else None


class _CudaCopy:
    def __init__(self, event: torch.cuda.Event, device: torch.device) -> None:
        self._event, self._device = event, device

    def done(self) -> bool:
        return bool(self._event.query())

    def synchronize(self) -> None:
        self._event.synchronize()

    def precede_compute(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)


class Cuda:
    option = "device_memory"
    confiner = "the GPU"
    # PyTorch's allocator holds more than its tensors do, because it cannot join holes across its segments.
    slack = 1 / 16

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pins = True

    @functools.cached_property
    def _streams(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        """One each way, because the bus carries both at once."""
        return torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)

    def _allocated(self, figure: str) -> int:
        # `memory_allocated` would flatten and sort all the statistics first.
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return int(statistics["allocated_bytes"]["all"][figure]) if statistics else 0

    def used_bytes(self) -> int:
        return self._allocated("current")

    def peak_bytes(self) -> int:
        return self._allocated("peak")

    def ceiling_bytes(self) -> int:
        return self.free_bytes() + torch.cuda.memory_reserved(self.device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_idle(self, nbytes: int) -> None:
        """What the allocator caches is not counted, and it gives that up by itself before it fails."""

    def trim(self) -> None:
        """As `release_idle`."""

    def confine(self, limit_bytes: int) -> Callable[[], None]:
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(before, limit_bytes / total), self.device)
        return functools.partial(torch.cuda.set_per_process_memory_fraction, before, self.device)

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, host: torch.Tensor) -> Callable[[], None]:
        # In place: `pin_memory()` would copy into a second pool, which rounds sizes up to powers of two.
        runtime, address = torch.cuda.cudart(), host.data_ptr()
        with torch.cuda.device(self.device):
            if self._pins and int(runtime.cudaHostRegister(address, host.nbytes, _REGISTER_PORTABLE)) == 0:
                return functools.partial(self._unpin, address)
            if self._pins:
                # Copies of pageable memory are slower, and as correct. CUDA keeps the failure for the check after
                # the next launch, so one is spent on that.
                self._pins = False
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self.device)
        return self._drain

    def _drain(self) -> None:
        for stream in self._streams:  # a store may die with copies in flight
            stream.synchronize()

    def _unpin(self, address: int) -> None:
        self._drain()
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> Copy:
        return self._copy(self._streams[0], target, source)

    def download(self, target: torch.Tensor, source: torch.Tensor) -> Copy:
        return self._copy(self._streams[1], target, source)

    def _copy(self, stream: torch.cuda.Stream, target: torch.Tensor, source: torch.Tensor) -> Copy:
        # Also for a fresh target: the allocator hands out memory that queued operators may still be using.
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return _CudaCopy(stream.record_event(), self.device)


_cuda = functools.cache(Cuda)
