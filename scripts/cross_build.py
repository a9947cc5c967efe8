"""Builds every platform's wheel on x86-64 Linux, with Zig: python -m scripts.cross_build [--test] [PLATFORM ...]

It needs the [wheels] extra, and puts the wheels in dist/. With --test it runs the kernels' tests on each wheel's core:
Arm's under QEMU and Windows's under Wine (on Debian: qemu-user, g++-aarch64-linux-gnu, wine). Nothing runs macOS's.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "cross"
CORE = "outgrow/kernels/liboutgrow_core.so"


class Platform(NamedTuple):
    tag: str
    zig_target: str
    cmake_system: str
    isa: str  # whose kernels are tested
    emulator: list[str] | None  # what runs its programs here


_QEMU = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
# The oldest glibc and macOS are those of pyproject.toml's settings for cibuildwheel.
PLATFORMS = {
    "linux": Platform("manylinux_2_28_x86_64", "x86_64-linux-gnu.2.28", "Linux", "avx2", []),
    "linux-arm": Platform("manylinux_2_28_aarch64", "aarch64-linux-gnu.2.28", "Linux", "neon", _QEMU),
    "macos": Platform("macosx_13_0_arm64", "aarch64-macos.13.0", "Darwin", "neon", None),
    "windows": Platform("win_amd64", "x86_64-windows-gnu", "Windows", "avx2", ["wine"]),
}


def compiler(platform):
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    # Zig builds its C++ library once for each mode, so CMake's trials had better use the final one.
    return [str(zig), "c++", "-target", platform.zig_target, "-O3", "-g0"]


def build_wheel(platform):
    settings = {
        "build-dir": BUILD / platform.tag,
        "wheel.tags": f"py3-none-{platform.tag}",
        "install.strip": "false",  # this machine's tool knows no other's files
        "cmake.define.CMAKE_CXX_COMPILER": ";".join(compiler(platform)),
        "cmake.define.CMAKE_INSTALL_NAME_TOOL": "true",  # macOS's; the core is loaded by its path and needs no name
        "cmake.define.CMAKE_SYSTEM_NAME": platform.cmake_system,
        "cmake.define.CMAKE_SYSTEM_PROCESSOR": platform.zig_target.partition("-")[0],
    }
    options = [f"--config-setting={name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", *options, ROOT]
    subprocess.run(command, check=True)
    wheel = max((ROOT / "dist").glob(f"*-{platform.tag}.whl"), key=os.path.getmtime)
    if platform.cmake_system == "Linux":
        audit = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
        print(audit)
        glibc = re.search(r'tag:\s+"manylinux_2_(\d+)_', audit)
        if glibc is None or int(glibc[1]) > 28:
            sys.exit(f"cross_build: {wheel.name} needs more than its tag allows.")
    return wheel


def test_kernels(platform, core):
    """Runs the tests of one instruction set, with every kernel call sent to a driver that has loaded `core`."""
    import pytest

    from tests.kernels import paths

    driver = core.with_name("driver.exe")
    subprocess.run([*compiler(platform), ROOT / "tests/kernels/driver.cpp", "-o", driver], check=True)
    command = [*platform.emulator, driver, core, platform.isa]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        emulated = paths.Emulator.__new__(paths.Emulator)
        emulated.process = process
        assert emulated.read(1) != b"\0", f"{platform.isa} cannot run here"
        paths.use_path = lambda monkeypatch, _: paths.use_emulator(monkeypatch, emulated)
        return pytest.main(["-q", str(ROOT / "tests/kernels"), "-k", f"{platform.isa} and not older_cpu"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platforms", nargs="*", metavar="PLATFORM", help=f"of {', '.join(PLATFORMS)}; by default all")
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.platforms) - set(PLATFORMS):
        parser.error(f"there is no platform {unknown.pop()!r}. Choose from {', '.join(PLATFORMS)}.")
    for name in arguments.platforms or PLATFORMS:
        platform = PLATFORMS[name]
        with zipfile.ZipFile(build_wheel(platform)) as wheel:
            core = Path(wheel.extract(CORE, BUILD / platform.tag / "unpacked"))
        if arguments.test and platform.emulator is not None:
            with ProcessPoolExecutor(1) as fresh:  # pytest runs once in a process
                if fresh.submit(test_kernels, platform, core).result():
                    sys.exit(f"cross_build: the kernels' tests failed for {name}.")


if __name__ == "__main__":
    main()
