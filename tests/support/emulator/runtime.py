"""The bindings that `torch.cuda` lacks in a build without CUDA. Its own Python, with its checks, runs above them."""

from types import SimpleNamespace

import torch

from tests.support.emulator.library import library, state

NAME = "Emulated GPU"
_SUCCESS, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 712, 713


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **(identity or {"device": "cuda"}))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _identity(stream_id):
    return stream_id, 0, int(torch._C._autograd.DeviceType.CUDA)


def _set_stream(stream_id, device_index, device_type):
    torch._C._accelerator_setStream(torch.Stream(stream_id, device_index, device_type))


def _exchange_device(index):
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return min(index, 0)


def _properties(index):
    sizes = {"total_memory": state().capacity, "multi_processor_count": 1, "is_integrated": 0}
    memory = {"memory_clock_rate": 7_000_000, "memory_bus_width": 192}
    return SimpleNamespace(name=NAME, uuid="emulated", major=8, minor=6, **sizes, **memory)


def _set_fraction(fraction, index):
    state().allowed = round(fraction * state().capacity)


def _register(address, nbytes, flags):
    return _SUCCESS if library().emulator_pin(address, nbytes) else _ALREADY_REGISTERED


def _unregister(address):
    return _SUCCESS if library().emulator_unpin(address) else _NOT_REGISTERED


def _resize(storage, nbytes):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, nbytes)
    if not library().emulator_resize(storage._cdata, nbytes):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
    return storage


def install():
    bindings = {
        "getDeviceCount": lambda: 1,
        "getDevice": lambda: 0,
        "setDevice": _exchange_device,
        "synchronize": lambda: torch._C._accelerator_synchronizeDevice(0),
        "sleep": lambda cycles: torch.zeros(1, device="cuda"),
        "getCurrentStream": lambda index: _identity(torch._C._accelerator_getStream(0).stream_id),
        "getCurrentRawStream": lambda index: torch._C._accelerator_getStream(0).stream_id,
        "getDefaultStream": lambda index: _identity(0),
        "setStream": _set_stream,
        "emptyCache": lambda: None,
        "memoryStats": torch._C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
        "getMemoryFraction": lambda index: state().allowed / state().capacity,
        "setMemoryFraction": _set_fraction,
    }
    for name, binding in bindings.items():
        setattr(torch._C, f"_cuda_{name}", binding)
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        is_bf16_supported=lambda including_emulation=True: True,
        _initialized=True,
        _exchange_device=lambda index: _exchange_device(index),  # torch.compile refuses one function under two names
        _maybe_exchange_device=lambda index: _exchange_device(index),
        _get_device_properties=_properties,
        _cudart=SimpleNamespace(
            cudaHostRegister=_register,
            cudaHostUnregister=_unregister,
            cudaMemGetInfo=lambda index: (max(0, state().capacity - state().used), state().capacity),
        ),
    )
    torch.cuda.default_generators = (torch.Generator("cuda"),)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.resize_ = _resize
    torch.empty(1, pin_memory=True)  # until PyTorch has pinned something itself, it takes nothing for pinned
