"""The plan of a job that is about to run: one for all of its ranks, or the same refusal on each."""

from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow import system
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, planned
from outgrow.llm.forecast.speeds import Gauge, Speeds
from outgrow.llm.forecast.workload import Lengths, read_workload
from outgrow.llm.models.trainable import TrainableModel
from outgrow.llm.options import Options
from outgrow.llm.run.crew import Crew
from outgrow.memory import trim_heap


def share_memory(options: Options, crew: Crew) -> needs.Memory:
    free = system.available_bytes()
    total = crew.machine_bytes(system.resident_bytes() + int(needs.SAFE_SHARE * free / crew.local_size))
    with crew.together():
        given = needs.given_memory(options)
    total = total if given is None else given
    return needs.Memory(machine_bytes=total, launcher_bytes=crew.launcher_bytes, local_ranks=crew.local_size)


def plan_job(
    options: Options,
    crew: Crew,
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
        # Machines differ, and the figures below must be those of the plan that all will follow.
        agreed = {"precision": crew.gather(model.precision)[0], "zero": max(crew.gather(model.zero))}
        model = og.plan(trainee.model, trainee.optimizer, **settings | agreed)
    work = read_workload(trainee.model, model, lengths, tp_size=options.tp, chunked=trainee.loss.chunked)

    def speeds() -> Speeds:
        gauge = Gauge(torch.get_num_threads())
        return gauge.speeds(model.device, model.precision, settings["disk"], crew.local_size)

    # A machine's first rank measures alone. The others then find its figures in the cache.
    first = crew.gather_on_machine(crew.rank)[0] == crew.rank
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


def check_disks(job: JobPlan, crew: Crew, disk: Path, output: needs.Output, sequences: int) -> int:
    """Refuses disks that are too small. Returns how much this machine's ranks may spill."""
    options = job.options
    spill_bytes = sum(crew.gather_on_machine(job.size.spill_bytes))
    with crew.together():
        saves = needs.asked_saves(options, needs.count_steps(options, sequences))
        written = output.export_bytes + output.checkpoints_bytes(options, saves)
        if refusal := needs.disk_refusal([(disk, spill_bytes), *[(options.out, written)] * (crew.rank == 0)]):
            raise refusal
    return int(spill_bytes)
