"""The plan of a job that is about to run: one for all of its ranks, or the same refusal on each."""

import functools
from dataclasses import asdict, replace
from pathlib import Path

import torch

import outgrow as og
from outgrow import system
from outgrow.comm import Group
from outgrow.formats import open_weights
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, job_with
from outgrow.llm.forecast.costs import Passes
from outgrow.llm.forecast.speeds import SpeedMeter, Speeds
from outgrow.llm.forecast.wear import count_saves
from outgrow.llm.forecast.workload import Lengths, trace_workload
from outgrow.llm.models.trainable import TrainableModel, prepare_options
from outgrow.llm.options import JobOptions
from outgrow.memory import spill_folder
from outgrow.planning.inputs import agreed
from outgrow.planning.plans import Turns


def share_memory(options: JobOptions, group: Group, launcher_bytes: int) -> needs.Memory:
    """This machine's budget: `--memory`, or else what its ranks hold and a safe share of what is free."""
    own_bytes = system.resident_bytes() + int(needs.SAFE_SHARE * system.available_bytes() / group.local_size)
    free_bytes = launcher_bytes + sum(group.gather_on_machine(own_bytes))
    with group.together():
        given = needs.given_memory(options)
    machine_bytes = free_bytes if given is None else given
    return needs.Memory(machine_bytes=machine_bytes, launcher_bytes=launcher_bytes, local_ranks=group.local_size)


def agreed_plan(
    options: JobOptions,
    group: Group,
    memory: needs.Memory,
    trainable: TrainableModel,
    lengths: Lengths,
    *,
    device: torch.device,
    weights: Path,
    sequences: int | None = None,
    rows: int | None = None,
    turns: dict[str, int] | None = None,
) -> JobPlan:
    """The plan that all ranks follow, for `sequences` rows of data. A resumed run passes its `rows` and `turns`."""
    with group.together():
        plan = og.plan(
            trainable.model,
            trainable.optimizer,
            device=device,
            memory=memory.rank_bytes,
            device_memory=needs.device_memory(options, device),
            disk=options.disk,
            mesh=og.Mesh({"dp": group.size // options.tp, "tp": options.tp}),
            weights=weights,
            **prepare_options(options),
        )
    plan = agreed(plan)
    with group.together():
        work = trace_workload(trainable, plan, lengths)
        with open_weights(weights) as files:
            output = needs.output_of(options, trainable.model, plan, needs.export_dtype(options, files.dtype))
    wear = needs.wear_of(options, memory, output, sequences)

    @functools.cache
    def speeds() -> Speeds:
        return SpeedMeter().speeds(plan.device, plan.precision, spill_folder(options.disk), group.local_size)

    # A machine's first rank measures alone. The others then find its figures in the cache.
    is_first = group.gather_on_machine(group.index)[0] == group.index
    for its_turn in (is_first, not is_first):
        with group.together():
            if its_turn:
                job = choose(options, plan, work, speeds, wear, rows=rows, turns=Turns(**turns) if turns else None)
                time = job.step_time(speeds()) if job.size.fits and job.size.spill_bytes else None
    if group.size > 1:
        # The choice that needs least has room on every rank.
        fixed_bytes = plan.min_device_memory_bytes or plan.min_memory_bytes
        choices = group.gather([job.size.fastest.least_bytes - fixed_bytes, asdict(job.passes)])
        _, fields = min(choices, key=lambda choice: choice[0])
        job = job_with(options, plan, work, Passes(**fields | {"turns": Turns(**fields["turns"])}))
    job = replace(job, remarks=wear.remarks(wear.run_bytes(job.size, time)))

    needed = max(group.gather_on_machine(max(job.size.host.least_bytes, system.peak_resident_bytes())))
    least = max(group.gather(memory.quote(needed)))  # One figure that works on every machine.
    with group.together():
        if refusal := needs.budget_refusal(job, memory, needed, least):
            raise refusal
    return job


def check_disks(job: JobPlan, group: Group, disk: Path, output: needs.Output, sequences: int) -> int:
    """Refuses disks that are too small. Returns how much this machine's ranks may spill."""
    options = job.options
    spill_bytes = int(sum(group.gather_on_machine(job.size.spill_bytes)))
    with group.together():
        uses = [(disk, spill_bytes)]
        if group.index == 0:
            saves = count_saves(options, needs.count_steps(options, sequences))
            uses.append((options.out, output.export_bytes + output.checkpoints_bytes(options, saves)))
        if refusal := needs.disk_refusal(uses):
            raise refusal
    return spill_bytes
