"""Runs a test on every path of the kernels: this machine's own, PyTorch operators, and the rest under QEMU."""

import atexit
import ctypes
import functools
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from outgrow.kernels import library
from outgrow.kernels.table import Table

ROOT = Path(__file__).parents[2]
ARCHITECTURES = {"avx512": "x86_64", "avx2": "x86_64", "neon": "aarch64"}
PATHS = (*library.NATIVE_ISAS, library.OPERATORS)


@functools.cache
def build(architecture):
    """The driver and the core for an architecture; a foreign core is built by the project's own CMakeLists.txt."""
    compiler = f"{architecture}-linux-gnu-g++"
    missing = [tool for tool in (compiler, f"qemu-{architecture}", "cmake") if not shutil.which(tool)]
    if missing:
        packages = f"qemu-user, cmake, g++-{architecture.replace('_', '-')}-linux-gnu"
        pytest.skip(f"emulation needs {', '.join(missing)} (on Debian: {packages})")
    folder = Path(tempfile.mkdtemp(prefix="outgrow-emulation-"))
    atexit.register(shutil.rmtree, folder)
    commands = [[compiler, Path(__file__).with_name("driver.cpp"), "-o", folder / "driver", "-ldl"]]
    if architecture != platform.machine():
        target = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={architecture}"]
        commands.append(["cmake", "-S", ROOT, "-B", folder, *target, f"-DCMAKE_CXX_COMPILER={compiler}"])
        commands.append(["cmake", "--build", folder, "--parallel", "2"])
    for command in commands:
        subprocess.run(command, check=True)
    core = library._load()._name if architecture == platform.machine() else folder / library.LIBRARY_NAME
    return folder / "driver", core


class Emulator:
    """The kernels of one instruction set, on an emulated CPU."""

    def __init__(self, isa, architecture, cpu):
        root = [] if architecture == platform.machine() else ["-L", f"/usr/{architecture}-linux-gnu"]
        command = [f"qemu-{architecture}", "-cpu", cpu, *root, *build(architecture), isa]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.process.communicate)
        self.supported = self.read(1) != b"\0"

    def read(self, nbytes):
        data = self.process.stdout.read(nbytes)
        assert len(data) == nbytes, f"the emulated kernel died with status {self.process.wait()}"
        return data

    def run(self, table, name, values):
        """Stands in for `Table.run`: sends the arrays over, and copies them back."""
        sizes = np.zeros_like(table.rows)
        sizes[:, 2:] = table.array_bytes()
        arrays = list(zip(table.rows[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))
        header = struct.pack("32s3q", name.encode(), *table.rows.shape, len(values))
        numbers = [table.rows.tobytes(), sizes.tobytes(), np.array(values, np.float64).tobytes()]
        self.process.stdin.write(b"".join([header, *numbers, *(ctypes.string_at(*array) for array in arrays)]))
        self.process.stdin.flush()
        results = np.frombuffer(self.read(8 * len(values))).tolist()
        for start, nbytes in arrays:
            ctypes.memmove(start, self.read(nbytes), nbytes)
        return results


emulator = functools.cache(Emulator)


def use_emulator(monkeypatch, emulated):
    monkeypatch.setenv("OUTGROW_ISA", "scalar")
    monkeypatch.setattr(Table, "run", lambda table, name, values: emulated.run(table, name, values))


def use_path(monkeypatch, isa):
    if isa in library.available_isas():
        monkeypatch.setenv("OUTGROW_ISA", isa)
        return
    if "scalar" not in library.available_isas():
        pytest.skip("the native core is not built")
    emulated = emulator(isa, ARCHITECTURES[isa], "max")
    if not emulated.supported:
        pytest.skip(f"neither this CPU nor QEMU has {isa}")
    use_emulator(monkeypatch, emulated)


@pytest.fixture(params=PATHS, scope="class")
def path(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_path(monkeypatch, request.param)
        yield request.param


needs_core = pytest.mark.skipif("scalar" not in library.available_isas(), reason="the native core is not built")
