"""Compiles backend.cpp against the installed PyTorch, once for each version of either, and loads it."""

import ctypes
import functools
import hashlib
import os
import subprocess
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from filelock import FileLock

HERE = Path(__file__).parent
OnOperator = ctypes.CFUNCTYPE(None, c_char_p)
OnWait = ctypes.CFUNCTYPE(None)


class State(ctypes.Structure):
    """The card's live counts and settings: `State` of card.h."""

    _fields_ = (
        ("capacity", c_int64),
        ("allowed", c_int64),  # by `set_per_process_memory_fraction`
        ("used", c_int64),
        ("peak", c_int64),
        ("rounding", c_int64),  # of each allocation's size
        ("operators", c_int64),  # kernels, and copies within the device
        ("waits", c_int64),  # calls that block the host until the device has caught up
        ("uploaded_bytes", c_int64),
        ("downloaded_bytes", c_int64),
        ("pageable_bytes", c_int64),  # of those two, the bytes whose host memory was not pinned
        ("statistics_calls", c_int64),
        ("timed", c_int64),
        ("haste", c_double),
        ("flops", c_double),
        ("memory_bytes_per_second", c_double),
        ("bus_bytes_per_second", c_double),
        ("launch_seconds", c_double),
        ("compute_seconds", c_double),
        ("upload_seconds", c_double),
        ("download_seconds", c_double),
        ("on_operator", OnOperator),
        ("on_wait", OnWait),
    )


_SIGNATURES = {
    "install": (None,),
    "state": (POINTER(State),),
    "time": (POINTER(c_double),),
    "use_time": (None, POINTER(c_double)),
    "drain": (None,),
    "start_afresh": (None,),
    "pin": (c_bool, c_void_p, c_size_t),
    "unpin": (c_bool, c_void_p),
    "resize": (c_bool, c_void_p, c_size_t),
    "take_faults": (c_char_p,),
}


def build():
    sources = (HERE / "backend.cpp").read_bytes() + (HERE / "card.h").read_bytes()
    digest = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    target = HERE.parents[2] / "build" / "emulator" / f"{digest}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            root = Path(torch.__file__).parent
            partial = target.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC"]
            command += ["-isystem", root / "include", HERE / "backend.cpp", "-o", partial]
            subprocess.run([*command, "-L", root / "lib", "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(target)
    return target


@functools.cache
def library():
    loaded = ctypes.CDLL(build())
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"emulator_{name}")
        function.restype = result
        function.argtypes = arguments
    return loaded


def state():
    return library().emulator_state().contents
