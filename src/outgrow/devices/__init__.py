"""What differs between kinds of device (`interface.py`), and the patches that speed up a CPU.

Each patch is a context manager that acts on the whole process. They may overlap, and end in any order.
"""

import functools

import torch

from outgrow.devices.accelerator import Accelerator
from outgrow.devices.arena import tensor_arena
from outgrow.devices.choices import get_choices, remeasure_choices, set_choices
from outgrow.devices.cpu import Cpu
from outgrow.devices.cuda import (
    GPU_TYPE,
    Cuda,
    gpu_in_use,
    gpu_random_state,
    gpus,
    process_group_backend,
    set_gpu_random_state,
)
from outgrow.devices.interface import DeviceInterface, Event
from outgrow.devices.overrides import override_kernels
from outgrow.devices.upcast import upcast_kernels

__all__ = [
    "GPU_TYPE",
    "Accelerator",
    "DeviceInterface",
    "Event",
    "get_choices",
    "gpu_in_use",
    "gpu_random_state",
    "gpus",
    "override_kernels",
    "process_group_backend",
    "remeasure_choices",
    "set_choices",
    "set_gpu_random_state",
    "tensor_arena",
    "upcast_kernels",
]

_ACCELERATORS: dict[str, type[Accelerator]] = {GPU_TYPE: Cuda}


def is_gpu(device: torch.device) -> bool:
    """Whether the device has memory of its own."""
    return device.type not in ("cpu", "meta")


@functools.cache
def interface_for(device: torch.device) -> DeviceInterface:
    return _ACCELERATORS.get(device.type, Accelerator)(device) if is_gpu(device) else Cpu()


def accelerator_for(device: torch.device) -> DeviceInterface | None:
    """The interface of a device that gets a tier of its own in the store, else None."""
    return interface_for(device) if is_gpu(device) else None
