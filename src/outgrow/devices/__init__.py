"""What differs between kinds of device (`interface.py`), and the patches that speed up a CPU.

Each patch is a context manager that acts on the whole process. They may overlap, and end in any order.
"""

from outgrow.devices.accelerator import Accelerator
from outgrow.devices.arena import tensor_arena
from outgrow.devices.choices import get_choices, remeasure_choices, set_choices
from outgrow.devices.cuda import GPU_TYPE, Cuda, gpu_in_use, process_group_backend
from outgrow.devices.discovery import (
    ACCELERATORS,
    accelerator_for,
    gpu_random_state,
    gpus,
    interface_for,
    is_gpu,
    set_gpu_random_state,
)
from outgrow.devices.interface import DeviceInterface, Event
from outgrow.devices.overrides import override_kernels
from outgrow.devices.upcast import upcast_kernels

__all__ = [
    "ACCELERATORS",
    "GPU_TYPE",
    "Accelerator",
    "Cuda",
    "DeviceInterface",
    "Event",
    "accelerator_for",
    "get_choices",
    "gpu_in_use",
    "gpu_random_state",
    "gpus",
    "interface_for",
    "is_gpu",
    "override_kernels",
    "process_group_backend",
    "remeasure_choices",
    "set_choices",
    "set_gpu_random_state",
    "tensor_arena",
    "upcast_kernels",
]
