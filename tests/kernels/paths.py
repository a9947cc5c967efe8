"""Runs a test on every path of the kernels: this machine's own, PyTorch operators, and the rest under QEMU."""

import atexit
import contextlib
import ctypes
import functools
import platform
import shutil
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from outgrow.kernels import attention, layers, library, matmul
from outgrow.kernels.overlap import span_bytes
from outgrow.kernels.table import Table

ROOT = Path(__file__).parents[2]
# QEMU has no AVX-512. This build runs that path's source, though not its machine code.
HALVES = Path(__file__).with_name("halves")
ARCHITECTURES = {"avx512": "x86_64", "avx2": "x86_64", "neon": "aarch64"}
PATHS = (*library.NATIVE_ISAS, library.OPERATORS)


@functools.cache
def build(architecture, project):
    """The driver for an architecture, and the core that a folder's CMakeLists.txt builds for it."""
    compiler = f"{architecture}-linux-gnu-g++"
    missing = [tool for tool in (compiler, f"qemu-{architecture}", "cmake") if not shutil.which(tool)]
    if missing:
        packages = f"qemu-user, cmake, g++-{architecture.replace('_', '-')}-linux-gnu"
        pytest.skip(f"emulation needs {', '.join(missing)} (on Debian: {packages})")
    folder = Path(tempfile.mkdtemp(prefix="outgrow-emulation-"))
    atexit.register(shutil.rmtree, folder)
    subprocess.run([compiler, Path(__file__).with_name("driver.cpp"), "-o", folder / "driver", "-ldl"], check=True)
    installed = (architecture, project) == (platform.machine(), ROOT)
    return folder / "driver", library._load()._name if installed else cross_compiled(architecture, project, compiler)


def cross_compiled(architecture, project, compiler):
    """Shared by all test processes and runs. CMake builds what has changed, and refuses a folder that was moved."""
    folder = ROOT / "build" / f"emulation-{architecture}-{zlib.crc32(bytes(project)):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    target = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={architecture}"]
    with FileLock(folder / "lock"):
        subprocess.run(["cmake", "-S", project, "-B", folder, *target, f"-DCMAKE_CXX_COMPILER={compiler}"], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / library.LIBRARY_NAME


class Emulator:
    """The kernels of one instruction set, on an emulated CPU."""

    def __init__(self, isa, architecture, cpu, project=ROOT):
        root = [] if architecture == platform.machine() else ["-L", f"/usr/{architecture}-linux-gnu"]
        command = [f"qemu-{architecture}", "-cpu", cpu, *root, *build(architecture, project), isa]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.process.communicate)
        self.supported = self.read(1) != b"\0"

    def read(self, nbytes):
        data = self.process.stdout.read(nbytes)
        assert len(data) == nbytes, f"the emulated kernel died with status {self.process.wait()}"
        return data

    def call(self, name, cells, sizes, values):
        """Sends over the arrays whose sizes are given. Returns the values, and each array's address and new bytes."""
        arrays = list(zip(cells[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))
        header = struct.pack("32s3q", name.encode(), *cells.shape, len(values))
        numbers = [cells.tobytes(), sizes.tobytes(), np.array(values, np.float64).tobytes()]
        self.process.stdin.write(b"".join([header, *numbers, *(ctypes.string_at(*array) for array in arrays)]))
        self.process.stdin.flush()
        results = np.frombuffer(self.read(8 * len(values))).tolist()
        return results, [(start, self.read(nbytes)) for start, nbytes in arrays]

    def run(self, table, name, values):
        """Stands in for `Table.run`."""
        sizes = np.zeros_like(table.rows)
        sizes[:, 2:] = table.array_bytes()
        results, arrays = self.call(name, table.rows, sizes, values)
        for start, data in arrays:
            ctypes.memmove(start, data, len(data))
        return results

    def launch(self, name, written, read, sizes, values=()):
        """Stands in for `launch`."""
        spans = [(0, 0) if tensor is None else (tensor.data_ptr(), span_bytes(tensor)) for tensor in (*written, *read)]
        cells, nbytes = np.array([*spans, *((size, 0) for size in sizes)], np.int64).T[:, None]
        _, arrays = self.call(name, cells, nbytes, values)
        for start, data in arrays[: sum(tensor is not None for tensor in written)]:
            ctypes.memmove(start, data, len(data))


emulator = functools.cache(Emulator)


def use_emulator(monkeypatch, emulated):
    monkeypatch.setenv("OUTGROW_ISA", "scalar")
    monkeypatch.setattr(Table, "run", lambda table, name, values: emulated.run(table, name, values))
    for module in (attention, layers, matmul):
        monkeypatch.setattr(module, "launch", emulated.launch)


def use_path(monkeypatch, isa):
    if isa in library.available_isas():
        monkeypatch.setenv("OUTGROW_ISA", isa)
        return
    if "scalar" not in library.available_isas():
        pytest.skip("the native core is not built")
    emulated = emulator(isa, ARCHITECTURES[isa], "max")
    if not emulated.supported and isa == "avx512" and emulator("avx2", "x86_64", "max").supported:
        emulated = emulator(isa, "x86_64", "max", HALVES)
    elif not emulated.supported:
        pytest.skip(f"neither this CPU nor QEMU has {isa}")
    use_emulator(monkeypatch, emulated)


def use_pairs(monkeypatch):
    """The AVX-512 path with its bf16 instruction, which the build of halves spells out."""
    if "avx512" in library.available_isas() and library._has_pairs():
        monkeypatch.setenv("OUTGROW_ISA", "avx512")
    elif "scalar" in library.available_isas() and emulator("avx2", "x86_64", "max").supported:
        use_emulator(monkeypatch, emulator("avx512", "x86_64", "max", HALVES))
        monkeypatch.setattr(matmul, "multiplies_pairs", lambda: True)
    else:
        pytest.skip("needs the native core, and a QEMU with AVX2")


@pytest.fixture(params=PATHS, scope="class")
def path(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_path(monkeypatch, request.param)
        yield request.param


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def examples(path, count):
    """Fewer examples where each is emulated."""
    return settings(max_examples=count if path in library.available_isas() else count // 3)


needs_core = pytest.mark.skipif("scalar" not in library.available_isas(), reason="the native core is not built")
