"""The plan of a job that is about to run: one for all of its ranks, or the same refusal on each."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow import system
from outgrow.comm import Group
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, planned
from outgrow.llm.forecast.speeds import Gauge, Speeds
from outgrow.llm.forecast.workload import Lengths, read_workload
from outgrow.llm.models.trainable import TrainableModel
from outgrow.llm.options import Options
from outgrow.memory import spill_folder, trim_heap
from outgrow.planning.inputs import agreed, replanned


def share_memory(options: Options, group: Any, launcher_bytes: int | None = None) -> needs.Memory:
    """This machine's budget: `--memory`, or else what its ranks hold and a safe share of what is free."""
    launcher_bytes = group.launcher_bytes if launcher_bytes is None else launcher_bytes  # SHIM, with `Any`
    own_bytes = system.resident_bytes() + int(needs.SAFE_SHARE * system.available_bytes() / group.local_size)
    free_bytes = launcher_bytes + sum(group.gather_on_machine(own_bytes))
    with group.together():
        given = needs.given_memory(options)
    machine_bytes = free_bytes if given is None else given
    return needs.Memory(machine_bytes=machine_bytes, launcher_bytes=launcher_bytes, local_ranks=group.local_size)


def agreed_plan(
    options: Options,
    group: Group,
    memory: needs.Memory,
    trainee: TrainableModel,
    lengths: Lengths,
    *,
    device: torch.device,
    weights: Any,
    rows: int | None = None,
) -> JobPlan:
    """The plan that all ranks follow. `rows` is the micro-batch to prefer."""
    with group.together():
        settings = trainee.settings | {
            "device": device,
            "memory": memory.rank_bytes,
            "device_memory": needs.device_memory(options, device),
            "disk": spill_folder(options.disk),
            "mesh": og.Mesh({"dp": group.size // options.tp, "tp": options.tp}),
            "weights": weights,
        }
    job = plan_job(options, group, memory, trainee, settings, lengths, rows)
    return replace(job, model=replanned(job.model, activations=job.passes.activations))


def plan_job(  # SHIM
    options: Options,
    crew: Any,
    memory: needs.Memory,
    trainee: TrainableModel,
    settings: dict[str, Any],
    lengths: Lengths,
    rows: int | None,
) -> JobPlan:
    """`settings` are those for `og.prepare`, and `rows` is the micro-batch to prefer."""
    with crew.together():
        trim_heap()
        model = og.plan(trainee.model, trainee.optimizer, **settings)
    if crew.size > 1:
        model = agreed(model)
    work = read_workload(trainee.model, model, lengths, tp_size=options.tp, chunked=trainee.loss.chunked)

    def speeds() -> Speeds:
        gauge = Gauge(torch.get_num_threads())
        return gauge.speeds(model.device, model.precision, settings["disk"], crew.local_size)

    # A machine's first rank measures alone. The others then find its figures in the cache.
    first = crew.gather_on_machine(og.rank())[0] == og.rank()
    for turn in (first, not first):
        with crew.together():
            if turn:
                own = choose(options, model, work, speeds, rows)
    # Neither fewer rows nor "auto" ever needs more memory than a rank's own choice.
    way, *others = set(crew.gather(own.passes.activations))
    job = planned(options, model, work, min(crew.gather(own.passes.rows)), "auto" if others else way)

    needed = max(crew.gather_on_machine(max(job.size.host.least_bytes, system.peak_resident_bytes())))
    least = max(crew.gather(memory.quote(needed)))  # One figure that works on every machine.
    with crew.together():
        if needed > memory.rank_bytes:
            raise needs.memory_refusal(job, memory, least)
        if refusal := needs.device_refusal(job):
            raise refusal
    return job


def check_disks(job: JobPlan, crew: Any, disk: Path, output: needs.Output, sequences: int) -> int:
    """Refuses disks that are too small. Returns how much this machine's ranks may spill."""
    options = job.options
    spill_bytes = sum(crew.gather_on_machine(job.size.spill_bytes))
    with crew.together():
        saves = needs.asked_saves(options, needs.count_steps(options, sequences))
        written = output.export_bytes + output.checkpoints_bytes(options, saves)
        if refusal := needs.disk_refusal([(disk, spill_bytes), *[(options.out, written)] * (og.rank() == 0)]):
            raise refusal
    return int(spill_bytes)
