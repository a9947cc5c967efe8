"""All that outgrow asks of a kind of device. To add a kind, subclass this and list the class in `discovery.py`.

The defaults describe a device that does its work in the order of the calls, and whose copies block.
"""

from collections.abc import Callable
from typing import Literal, Protocol

import torch

Precision = Literal["fp32", "bf16", "fp16"]
Undo = Callable[[], None]


class Event:
    """The end of some work that was queued on a device. This base class stands for work that has ended already."""

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Makes the host wait for the work."""

    def precede_compute(self) -> None:
        """Makes the operators that are queued from now on wait for the work. The host does not wait."""


class DeviceInterface(Protocol):
    """One device. Its memory counts are of this process: resident memory on a CPU, tensors on any other device."""

    device: torch.device
    slack: float
    """The share of a budget that is lost to the allocator."""

    def name(self) -> str: ...

    def fastest_precision(self) -> Precision: ...

    def generator(self) -> torch.Generator:
        """The generator that operators on this device draw from by default."""

    def used_bytes(self) -> int: ...

    def peak_bytes(self) -> int: ...

    def free_bytes(self) -> int: ...

    def total_bytes(self) -> int: ...

    def ceiling_bytes(self) -> int | None:
        """The most that other processes now leave this one, whatever its budget. May be slow."""

    def shares_ram(self) -> bool:
        """Whether this is a GPU whose memory is part of the machine's RAM: unified memory."""
        return False

    def uuid(self) -> str | None:
        """Tells apart the GPUs between which ranks can communicate directly. None for any other device."""
        return None

    def make_current(self) -> None:
        """Sends this thread's calls that name no device to this one."""
        return

    def synchronize(self) -> None:
        """Waits for all work that is queued."""
        return

    def release_idle(self, nbytes: int | None = None) -> None:
        """Gives back up to `nbytes`, or all, of the memory that counts as used but is only kept for reuse."""
        return

    def limit(self, limit_bytes: int) -> Undo:
        """Makes allocations past the limit fail, where the allocator can."""
        return lambda: None

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, host: torch.Tensor) -> Undo:
        """Locks a tensor's pages, so that copies run beside the host. Undo it before they are unmapped."""
        return lambda: None

    def record_event(self) -> Event:
        """The end of what is queued on the current stream."""
        return Event()

    def run_aside(self, job: Callable[[], None], after: Event) -> Event:
        """For a background thread: queues `job`'s operators behind `after`, on a side stream if there is one."""
        self.make_current()
        after.precede_compute()
        job()
        return self.record_event()

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        """Copies to the device once the operators queued so far have ended. Uploads end in the order of the calls."""
        target.copy_(source)
        return Event()

    def download(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        """Copies to the host, in the same way as `upload`."""
        target.copy_(source)
        return Event()
