"""The branches for macOS and Windows, forced on this system, with stand-ins for the calls that it lacks."""

import ctypes
import fcntl
import os
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from outgrow import system
from outgrow.comm.stores import private_store
from outgrow.errors import DiskError
from outgrow.formats.staging import staged
from outgrow.memory import GIB, MIB


def force(monkeypatch, name):
    for module in (system, system.platforms):
        for each in ("LINUX", "MACOS", "WINDOWS"):
            monkeypatch.setattr(module, each, each == name)


@pytest.fixture
def windows(monkeypatch):
    force(monkeypatch, "WINDOWS")
    monkeypatch.setattr(system.files, "_RETRY_SECONDS", (0, 0, 0))


def test_macos_counts_the_physical_footprint(monkeypatch):
    def proc_pid_rusage(pid, flavor, into):
        """The size and offsets of `rusage_info_v4` are those that a compiler finds in Apple's header."""
        if pid not in (os.getpid(), 7) or flavor != 4:
            return -1
        assert ctypes.sizeof(into._obj) == 296
        usage = bytearray(b"\xff" * 296)
        struct.pack_into("Q", usage, 72, 5 * GIB if pid == 7 else 6 * GIB)
        struct.pack_into("Q", usage, 240, 9 * GIB)
        ctypes.memmove(into, bytes(usage), len(usage))
        return 0

    with monkeypatch.context() as patch:
        force(patch, "MACOS")
        patch.setattr(system.platforms, "libc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
        found = system.resident_bytes(), system.resident_bytes(7), system.peak_resident_bytes()
        with pytest.raises(OSError, match="process 8"):
            system.resident_bytes(8)
    assert found == (6 * GIB, 5 * GIB, 9 * GIB)


@pytest.mark.parametrize("has_preadv", [True, False])
def test_macos_spills_past_the_cache(tmp_path, monkeypatch, has_preadv):
    calls = []
    force(monkeypatch, "MACOS")
    monkeypatch.setattr(fcntl, "fcntl", lambda _, *command: calls.append(command))
    for name in ["posix_fadvise", "posix_fallocate", "fdatasync", "O_DIRECT", *([] if has_preadv else ["preadv"])]:
        monkeypatch.delattr(os, name, raising=False)
    file = system.ScratchFile(tmp_path)
    data, back = memoryview(os.urandom(MIB)), memoryview(system.map_pages(MIB))
    file.reserve(0, 2 * MIB)
    assert file.write(data, MIB) == file.read(back, MIB) == MIB and back == data
    assert file.direct and calls == [(48, 1)]  # F_NOCACHE
    file.close()


def test_zeros_take_no_memory():
    before = system.resident_bytes()
    maps = [torch.frombuffer(system.map_zeros(16 * GIB), dtype=torch.uint8) for _ in range(8)]
    assert not any(each[-1] for each in maps) and system.resident_bytes() - before < 64 * MIB


@pytest.mark.parametrize("refusals", [2, 100], ids=["for a moment", "for good"])
def test_windows_replaces_all_files_or_none_while_one_is_open(tmp_path, monkeypatch, windows, refusals):
    left = iter(range(refusals))

    def refusing(move):
        def call(source, target):
            if Path(target) == tmp_path / "weights" and next(left, None) is not None:
                raise PermissionError(13, "The file is being used by another process")
            move(source, target)

        return call

    def write(text):
        with staged(tmp_path, 100) as stage:
            (stage / "config").write_text(text)
            (stage / "weights").write_text(text * 2)

    write("old")
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    if refusals == 2:
        write("new")
    else:
        with pytest.raises(DiskError, match="weights: a program has it open"):
            write("new")
    word = "new" if refusals == 2 else "old"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"config": word, "weights": word * 2}


def test_windows_has_a_store_for_a_world_of_one(windows):
    store = private_store()
    store.set("key", "value")
    assert store.get("key") == b"value" and not store.libuvBackend


@pytest.mark.parametrize(
    ("text", "word"), [(r"run\model.gguf", r"run\model.gguf"), (r"C:\my runs", r'"C:\my runs"'), ("R&D", '"R&D"')]
)
def test_windows_gets_commands_that_its_shells_read(windows, text, word):
    assert system.shell_word(text) == word
