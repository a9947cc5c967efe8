"""Whether the job fits this machine's memory and disks, which its ranks here share equally."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from outgrow import system
from outgrow.errors import BudgetError, InputError
from outgrow.finetune.crew import Crew
from outgrow.finetune.fitting import Activations
from outgrow.finetune.options import Options
from outgrow.memory import MIB, format_size, free_bytes, parse_size

_SAFE_SHARE = 0.8
# A process's size differs a little from run to run, and a quoted budget must work the next time too.
_QUOTE_SLACK_BYTES = 16 * MIB


@dataclass(frozen=True, kw_only=True)
class Memory:
    machine_bytes: int
    """For all of the job's processes on this machine."""
    rank_bytes: int


def share_memory(options: Options, crew: Crew) -> Memory:
    free = system.available_bytes()
    total = crew.machine_bytes(system.resident_bytes() + int(_SAFE_SHARE * free / crew.local_size))
    with crew.together():
        if options.memory is not None:
            total = parse_size(options.memory, "--memory")
    return Memory(machine_bytes=total, rank_bytes=max(0, total - crew.launcher_bytes) // crew.local_size)


def rows_that_fit(options: Options, crew: Crew, memory: Memory, plan: Any, activations: Activations) -> int:
    """The sequences of a micro-batch, the same on every rank. Refuses a budget that is too small for them."""
    share = -(-options.batch_size // (crew.size // options.tp))
    on_gpu = plan.device.type == "cuda"
    if on_gpu:
        # Nothing spills there, so saved activations stay alive too.
        kept = replace(activations, live_bytes=activations.live_bytes + activations.saved_bytes)
        fitting = kept.rows_within(torch.cuda.mem_get_info(plan.device)[0] - _model_bytes(plan), share)
    else:
        fitting = activations.rows_within(memory.rank_bytes - plan.min_memory_bytes, share)
    rows: int = min(crew.gather(min(options.micro_batch_size or fitting, share)))

    own = 0 if on_gpu else max(plan.min_memory_bytes + activations.memory_bytes(rows), system.peak_resident_bytes())
    needed = max(crew.gather_on_machine(own))
    # One figure that works on every machine.
    least = max(crew.gather(crew.launcher_bytes + crew.local_size * (needed + _QUOTE_SLACK_BYTES)))
    with crew.together():
        if needed > memory.rank_bytes:
            given = f"The free memory, {format_size(memory.machine_bytes)},"
            given = f"--memory {options.memory}" if options.memory else given
            smaller = "--micro-batch-size" if rows > 1 else "--seq-len"
            fewer = ", and so do fewer ranks" if crew.local_size > 1 else ""
            raise BudgetError(
                f"{given} is too small: this job needs at least {format_size(least)}. "
                f"Pass --memory {format_size(least)} or more; a smaller {smaller} needs less{fewer}.",
                least,
            )
    return rows


def spill_bytes(plan: Any, activations: Activations, rows: int) -> int:
    """Of one rank. Once anything is evicted, everything may come to have a place on disk."""
    stored = _model_bytes(plan) + rows * activations.saved_bytes
    peak = plan.min_memory_bytes + activations.memory_bytes(rows) + stored
    return stored if plan.memory_bytes is not None and peak > plan.memory_bytes else 0


def check_disks(*needs: tuple[Path, int]) -> None:
    """Folders on one file system share its space."""
    by_device: dict[int, list[tuple[Path, int]]] = {}
    for folder, nbytes in needs:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        by_device.setdefault(os.stat(existing).st_dev, []).append((folder, nbytes))
    for sharing in by_device.values():
        needed, free = sum(nbytes for _, nbytes in sharing), free_bytes(sharing[0][0])
        if needed > free:
            folders = " and ".join(str(folder) for folder, nbytes in sharing if nbytes)
            raise InputError(
                f"The disk of {folders} is too small: this job needs at least {format_size(needed)} there, and "
                f"{format_size(free)} is free. Free some space, or put --disk or --out on another disk."
            )


def _model_bytes(plan: Any) -> int:
    return sum(placement.nbytes for placement in plan.placements)
