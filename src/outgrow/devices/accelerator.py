"""Any device that `torch.accelerator` knows. Its copies block, because PyTorch cannot pin pages in place for it."""

import functools
from dataclasses import dataclass

import torch

from outgrow.devices.interface import DeviceInterface, Event, Precision, Undo


@dataclass
class StreamEvent(Event):
    event: torch.Event
    accelerator: "Accelerator"

    def done(self) -> bool:
        return bool(self.event.query())

    def synchronize(self) -> None:
        self.event.synchronize()

    def precede_compute(self) -> None:
        self.accelerator.current_stream().wait_event(self.event)


class Accelerator(DeviceInterface):
    # PyTorch's allocator holds more than its tensors do, because it cannot join holes across its segments.
    slack = 1 / 16

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return str(self.device)

    def fastest_precision(self) -> Precision:
        return "fp32"

    def generator(self) -> torch.Generator:
        module = torch.get_device_module(self.device)
        module.init()  # until then its tuple of generators is empty
        index = module.current_device() if self.device.index is None else self.device.index
        generator: torch.Generator = module.default_generators[index]
        return generator

    def used_bytes(self) -> int:
        return torch.accelerator.memory_allocated(self.device)

    def peak_bytes(self) -> int:
        return torch.accelerator.max_memory_allocated(self.device)

    def free_bytes(self) -> int:
        return torch.accelerator.get_memory_info(self.device)[0]

    def total_bytes(self) -> int:
        return torch.accelerator.get_memory_info(self.device)[1]

    def ceiling_bytes(self) -> int:
        return self.free_bytes() + torch.accelerator.memory_reserved(self.device)

    def limit(self, limit_bytes: int) -> Undo:
        module = torch.get_device_module(self.device)
        if not hasattr(module, "get_per_process_memory_fraction"):  # `torch.accelerator` has no such call
            return lambda: None
        before = module.get_per_process_memory_fraction(self.device)
        module.empty_cache()
        module.set_per_process_memory_fraction(min(before, limit_bytes / self.total_bytes()), self.device)
        return functools.partial(module.set_per_process_memory_fraction, before, self.device)

    def make_current(self) -> None:
        if self.device.index is not None:
            torch.accelerator.set_device_index(self.device)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device)

    def record_event(self) -> Event:
        return StreamEvent(self.current_stream().record_event(), self)
