"""Runs commands in a real memory cgroup, made below this process's own and removed afterwards. Linux only."""

import contextlib
import os
import signal
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


class Unavailable(Exception):
    """This process may not make a memory cgroup."""


@dataclass(frozen=True)
class Group:
    folder: Path
    unified: bool

    def command(self, arguments: Sequence[object]) -> list[str]:
        """`arguments`, to be run inside the group from its first instruction on."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs"), *map(str, arguments)]

    def limit(self, nbytes: int) -> None:
        (self.folder / ("memory.max" if self.unified else "memory.limit_in_bytes")).write_text(str(nbytes))
        with contextlib.suppress(OSError):  # no swap accounting; swap would hide what the limit is there to show
            (self.folder / ("memory.swap.max" if self.unified else "memory.swappiness")).write_text("0")

    @property
    def peak_bytes(self) -> int:
        """Page cache included."""
        return int((self.folder / ("memory.peak" if self.unified else "memory.max_usage_in_bytes")).read_text())

    @property
    def kills(self) -> int:
        """How many processes the kernel has ended for want of memory."""
        lines = (self.folder / ("memory.events" if self.unified else "memory.oom_control")).read_text().splitlines()
        return int(dict(line.split() for line in lines)["oom_kill"])


@contextlib.contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[Group]:
    try:
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
        parent = _ROOT / "memory" / own["memory"] if "memory" in own else _ROOT / own[""]
        group = Group(parent / f"outgrow-{uuid.uuid4().hex[:8]}", unified="memory" not in own)
        group.folder.mkdir()
    except (OSError, KeyError) as error:
        raise Unavailable(f"cannot make a memory cgroup: {error}") from error
    try:
        try:
            group.limit(limit_bytes)
        except OSError as error:
            raise Unavailable(f"the memory controller is not delegated to {parent}: {error}") from error
        yield group
    finally:
        # Only what `command` started, and its children, can be in there.
        while members := (group.folder / "cgroup.procs").read_text().split():
            for pid in members:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.05)
        group.folder.rmdir()
