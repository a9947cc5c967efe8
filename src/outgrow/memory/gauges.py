"""What a budget measures: this process's resident memory, or its memory on a GPU."""

from __future__ import annotations

from outgrow import system
from outgrow.memory.heap import release_idle_tensor_memory, reuse_tensor_memory, trim_heap


class Process:
    option = "memory"
    confiner = "its container"
    slack = 0.0

    def __init__(self) -> None:
        self._reusing = reuse_tensor_memory()
        if self._reusing is None:
            system.keep_heap_small()
        self._contained = system.container_limit_bytes() is not None

    def used_bytes(self) -> int:
        return system.resident_bytes()

    def peak_bytes(self) -> int:
        return system.peak_resident_bytes()

    def ceiling_bytes(self) -> int | None:
        return system.container_ceiling_bytes() if self._contained else None

    def release_idle(self, nbytes: int) -> None:
        release_idle_tensor_memory(nbytes)

    def trim(self) -> None:
        trim_heap()
