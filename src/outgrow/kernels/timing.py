"""The one timer of this machine's speeds, and the one cache of what it finds.

Other programs can slow a measurement several times over, so one that they disturbed is never kept.
"""

import contextlib
import hashlib
import json
import math
import platform
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from outgrow import system

T = TypeVar("T")
_LEAST_ROUNDS = 2  # the first may only warm up
_LONGEST_ENTRY_BYTES = 4096


@dataclass(frozen=True)
class Measurement(Generic[T]):
    value: T
    busy: bool  # whether other programs disturbed it


def best_seconds(
    runs: Sequence[Callable[[], object]], seconds: float, synchronize: Callable[[], None] = lambda: None
) -> list[float]:
    """Each run's best time, after about `seconds` in all. They take turns, so that a slow spell hits them alike."""
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + seconds
    rounds = 0
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for index, run in enumerate(runs):
                start = time.perf_counter()
                run()
                synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def measure(
    name: str, probe: Callable[[], T], is_valid: Callable[[Any], bool], *, afresh: bool = False
) -> Measurement[T]:
    """What is kept under `name` for this kind of machine, else what `probe` gives now, which must be JSON.

    `is_valid` tells a damaged entry from a sound one. `afresh` measures in any case, and replaces what is kept.
    """
    path = _folder() / f"{_digest(name, machine_key())}.json"
    if not afresh and is_valid(kept := _read(path)):
        return Measurement(kept, busy=False)
    load = system.CpuLoad()
    value = probe()
    if load.has_crowded(torch.get_num_threads()):
        return Measurement(value, busy=True)
    if not afresh and is_valid(kept := _read(path)):  # another process was first
        return Measurement(kept, busy=False)
    # A cache that cannot be written costs a measurement each time, and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, "draft")
            draft.write_text(json.dumps({"name": name, "value": value}))
            draft.replace(path)
    return Measurement(value, busy=False)


def can_keep() -> bool:
    """Whether the cache can be written to."""
    return system.can_create(_folder())


def cpu_capabilities() -> Mapping[str, Any]:
    """The CPU's name and instruction sets. Empty with a PyTorch that cannot tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def cpu_name() -> str:
    return str(cpu_capabilities().get("cpu_name", platform.machine()))


def machine_key() -> str:
    """Equal where the same kernels run on the same kind of CPU. Machines of different kinds may share a home folder."""
    # In a virtual machine the name may be only the maker's.
    instructions = sorted(name for name, value in cpu_capabilities().items() if value is True)
    return _digest(platform.machine(), cpu_name(), instructions, str(torch.__version__))


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _folder() -> Path:
    return system.cache_folder() / "measurements"


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return json.loads(file.read(_LONGEST_ENTRY_BYTES))["value"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
