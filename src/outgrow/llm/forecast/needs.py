"""What a job needs of a machine and of its disks, and the refusal where that is missing."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from outgrow import devices, system
from outgrow.errors import BudgetError, InputError
from outgrow.llm.data.batches import BatchOrder
from outgrow.llm.forecast.choice import JobPlan
from outgrow.llm.forecast.wear import Wear
from outgrow.llm.options import CHECKPOINTS_FOLDER, JobOptions
from outgrow.memory import MIB, format_size, parse_size
from outgrow.planning.options import DTYPES
from outgrow.planning.planner import GPU_SHARE
from outgrow.planning.plans import Plan

SAFE_SHARE = 0.8
# A process's size differs a little from run to run, and a quoted budget must work the next time too.
_QUOTE_SLACK_BYTES = 16 * MIB
_SMALL_FILES_BYTES = MIB


@dataclass(frozen=True, kw_only=True)
class Memory:
    """One machine's budget, which its ranks share equally once their launcher has had its part."""

    machine_bytes: int
    launcher_bytes: int
    local_ranks: int

    @property
    def rank_bytes(self) -> int:
        return max(0, self.machine_bytes - self.launcher_bytes) // self.local_ranks

    def for_all(self, rank_bytes: int) -> int:
        return self.launcher_bytes + self.local_ranks * rank_bytes

    def quote(self, rank_bytes: int) -> int:
        """A budget for the machine that gives each rank this much."""
        return math.ceil(self.for_all(rank_bytes + _QUOTE_SLACK_BYTES) / MIB) * MIB


def given_memory(options: JobOptions) -> int | None:
    """`--memory`, or the container's limit if that is lower."""
    if options.memory is None:
        return None
    given = parse_size(options.memory, "--memory")
    return min(given, system.container_limit_bytes() or given)


def memory_remarks(options: JobOptions) -> list[str]:
    """What the user should know about `--memory`."""
    ram_bytes = psutil.virtual_memory().total
    if (given_memory(options) or 0) <= ram_bytes:
        return []
    return [
        f"--memory {options.memory} is more than this machine's {format_size(ram_bytes)} of RAM. A job that uses it "
        "all will swap or be killed. Pass less, or leave it out."
    ]


def device_memory(options: JobOptions, device: torch.device) -> int | None:
    """`--device-memory`, or most of what the GPU has free. None on a CPU."""
    if options.device_memory is None:
        return int(GPU_SHARE * devices.interface_for(device).free_bytes()) if devices.is_gpu(device) else None
    given = parse_size(options.device_memory, "--device-memory")
    if not devices.is_gpu(device):
        raise InputError("--device-memory bounds a GPU, and this job runs on the CPU. Use --memory alone.")
    return given


def least_device_bytes(job: JobPlan) -> int:
    """The allocator's slack and the slabs grow with the budget, by an eighth of it at most."""
    return 0 if job.size.device is None else math.ceil(job.size.device.least_bytes * 8 / 7 / MIB) * MIB


def budget_refusal(job: JobPlan, memory: Memory, rank_bytes: int, least_bytes: int) -> BudgetError | None:
    """Why a job whose ranks need `rank_bytes` does not fit, if it does not. `least_bytes` is the `--memory` to name."""
    options = job.options
    smaller = f"a smaller {'--micro-batch-size' if job.passes.rows > 1 else '--seq-len'} needs less"
    if options.activations in ("keep", "recompute"):
        smaller = "--activations spill needs less"
    if rank_bytes > memory.rank_bytes:
        given = f"--memory {options.memory}"
        if options.memory is None:
            given = f"The free memory, {format_size(memory.machine_bytes)},"
        elif memory.machine_bytes < parse_size(options.memory):
            given = f"This container's limit, {format_size(memory.machine_bytes)},"
        least = format_size(least_bytes)
        fewer = ", and so do fewer ranks" if memory.local_ranks > 1 else ""
        message = f"{given} is too small: this job needs at least {least}. Pass --memory {least} or more; {smaller}"
        return BudgetError(f"{message}{fewer}.", least_bytes)
    limit = job.plan.device_memory_bytes
    if job.size.device is None or limit is None or job.size.device.least_bytes <= limit:
        return None
    given = f"--device-memory {options.device_memory}"
    if options.device_memory is None:
        given = f"The GPU's free memory, {format_size(limit)},"
    least = format_size(least_device_bytes(job))
    return BudgetError(f"{given} is too small: this job needs at least {least}; {smaller}.", least_device_bytes(job))


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a job writes to `--out`."""

    parameters: int
    trained_parameters: int
    export_bytes: int
    checkpoint_bytes: int  # of what trains; for the rest a checkpoint names the base

    def checkpoints_bytes(self, options: JobOptions, saves: float) -> int:
        """A new checkpoint is complete before the oldest goes. Those of a resumed run have their place already."""
        there = len(list((options.out / CHECKPOINTS_FOLDER).glob("step-*[0-9]"))) if options.resume else 0
        count = int(min(saves, max(1, options.keep_checkpoints + 1 - there)))
        return count * self.checkpoint_bytes


def export_dtype(options: JobOptions, source: torch.dtype) -> torch.dtype:
    if options.export_dtype:
        return DTYPES[options.export_dtype]
    return torch.float32 if options.lora and not options.merge else source


def output_of(options: JobOptions, model: Any, plan: Plan, dtype: torch.dtype) -> Output:
    """The sizes of an export in `dtype` and of the checkpoints, which hold the whole model however it is sharded."""
    trained = frozen = 0
    checkpoint_bytes = 0.0
    for parameter, entry, placement in zip(model.parameters(), plan.inventory.entries, plan.placements, strict=True):
        if placement.trains:
            trained += parameter.numel()
            itemsize = torch.float32.itemsize if placement.has_master else placement.dtype.itemsize
            checkpoint_bytes += parameter.numel() * (itemsize + entry.state_bytes_per_element)
        else:
            frozen += parameter.numel()
    return Output(
        parameters=trained + frozen,
        trained_parameters=trained,
        export_bytes=(frozen if options.merge else trained) * dtype.itemsize + _SMALL_FILES_BYTES,
        checkpoint_bytes=math.ceil(checkpoint_bytes) + _SMALL_FILES_BYTES,
    )


def count_steps(options: JobOptions, sequences: int | None) -> int | None:
    if options.steps or sequences is None:
        return options.steps
    return BatchOrder(count=sequences, batch_size=options.batch_size, seed=None).steps_until(options.epochs or 1)


def wear_of(options: JobOptions, memory: Memory, output: Output, sequences: int | None) -> Wear:
    return Wear(
        options=options,
        steps=count_steps(options, sequences),
        local_ranks=memory.local_ranks,
        export_bytes=output.export_bytes,
        checkpoint_bytes=output.checkpoint_bytes,
    )


def disk_refusal(needs: Iterable[tuple[Path, int]], space_bytes: float | None = None) -> InputError | None:
    """Folders on one file system share its space. With `space_bytes`, they are all on one that has so much free."""
    by_device: dict[int, list[tuple[Path, int]]] = {}
    for folder, nbytes in needs:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        by_device.setdefault(os.stat(existing).st_dev if space_bytes is None else 0, []).append((folder, nbytes))
    for sharing in by_device.values():
        needed = sum(nbytes for _, nbytes in sharing)
        if needed > (free := system.free_disk_bytes(sharing[0][0].absolute()) if space_bytes is None else space_bytes):
            folders = " and ".join(str(folder) for folder, nbytes in sharing if nbytes)
            return InputError(
                f"The disk of {folders} is too small: this job needs at least {format_size(needed)} there, and "
                f"{format_size(free)} is free. Free some space, or put --disk or --out on another disk."
            )
    return None
