"""Which devices there are, the interface of each, and the random state of those in use."""

from collections.abc import Mapping
from typing import Any

import torch

from outgrow.devices.accelerator import Accelerator
from outgrow.devices.cpu import Cpu
from outgrow.devices.cuda import GPU_TYPE, Cuda, gpu_in_use
from outgrow.devices.interface import DeviceInterface
from outgrow.devices.mps import Mps
from outgrow.devices.xpu import Xpu

ACCELERATORS: dict[str, type[Accelerator]] = {GPU_TYPE: Cuda, "mps": Mps, "xpu": Xpu}
"""By type of device. Any other gets `Accelerator` itself."""
_interfaces: dict[torch.device, DeviceInterface] = {}


def gpus(kind: str = GPU_TYPE) -> list[torch.device]:
    """The devices of that type that PyTorch finds."""
    module = getattr(torch, kind, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    return [torch.device(kind, index) for index in range(count)]


def is_gpu(device: torch.device) -> bool:
    """Whether the device has an allocator of its own."""
    return device.type not in ("cpu", "meta")


def interface_for(device: torch.device) -> DeviceInterface:
    if (interface := _interfaces.get(device)) is None:
        interface = ACCELERATORS.get(device.type, Accelerator)(device) if is_gpu(device) else Cpu()
        interface = _interfaces.setdefault(device, interface)
    return interface


def accelerator_for(device: torch.device) -> DeviceInterface | None:
    """The interface of a device that gets a tier of its own in the store, else None."""
    return interface_for(device) if is_gpu(device) else None


def gpu_random_state() -> dict[str, torch.Tensor]:
    """By type of device, the state of the current GPU's generator. Empty if no GPU is in use."""
    kinds = {device.type for device in _interfaces if device.type != GPU_TYPE}
    if gpu_in_use() is not None:
        kinds.add(GPU_TYPE)
    present = [kind for kind in ACCELERATORS if kind in kinds and gpus(kind)]
    return {kind: torch.get_device_module(kind).get_rng_state() for kind in present}


def set_gpu_random_state(state: Mapping[str, Any]) -> None:
    for kind in ACCELERATORS:
        if kind in state and gpus(kind):
            torch.get_device_module(kind).set_rng_state(state[kind])
