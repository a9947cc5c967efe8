"""One step of training, and one evaluation."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

import outgrow as og
from outgrow import system
from outgrow.errors import OutgrowError
from outgrow.llm.data.examples import Tokens
from outgrow.llm.events import Step
from outgrow.llm.run.crew import Crew
from outgrow.llm.run.job import Job

_EVAL_WINDOW = 256  # sequences that are grouped by length at a time
# What a rank runs, with no weight, to keep in step when it has no rows.
_FILLER = (Tokens([0, 0], [0, 0]),)


def train(job: Job, crew: Crew, tracer: og.MemoryTracer, sequences: Sequence[int], step: int, lr: float) -> Step:
    began, seconds = time.perf_counter(), defaultdict[str, float](float)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        start, waited = time.perf_counter(), tracer.disk_wait_seconds
        yield
        elapsed = time.perf_counter() - start
        waited = min(tracer.disk_wait_seconds - waited, elapsed)
        seconds[part] += elapsed - waited
        seconds["disk"] += waited

    with timed("data"):
        batch = [job.training[sequence] for sequence in sequences]
        micro_batches = _own_micro_batches(job, batch)
        job.model.train()
    total = 0.0
    for rows in micro_batches:
        targets = _targets(rows)
        with timed("forward"):
            loss = job.loss(rows or _FILLER)
            total += loss.item() * targets if targets else 0
        with timed("backward"):
            job.optimizer.backward(loss, weight=targets)
            del loss
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    with timed("optimizer"):
        for group in job.optimizer.param_groups:
            group["lr"] = lr
        job.optimizer.step()
        job.optimizer.zero_grad()
        grad_norm = float(job.optimizer.grad_norm)
    with crew.together():
        if not math.isfinite(total):
            raise OutgrowError(f"The loss is {total} at step {step}. Try a lower --lr, or --precision fp32.")
    own = [system.peak_resident_bytes(), tracer.peak("host"), tracer.peak("device"), tracer.peak("disk")]
    resident, host, device, disk = zip(*crew.gather_on_machine(own), strict=True)
    return Step(
        step=step,
        loss=_sum_over_replicas(job, crew, total) / _targets(batch),
        grad_norm=grad_norm,
        lr=lr,
        tokens=_targets(batch),
        seconds=time.perf_counter() - began,
        data_seconds=seconds["data"],
        forward_seconds=seconds["forward"],
        backward_seconds=seconds["backward"],
        optimizer_seconds=seconds["optimizer"],
        disk_seconds=seconds["disk"],
        input_tokens=sum(len(row.input_ids) for row in batch),
        peak_memory_bytes=crew.launcher_bytes + sum(resident),
        peak_host_bytes=sum(host),
        peak_device_bytes=max(device),
        peak_disk_bytes=sum(disk),
    )


@torch.no_grad()
def evaluate(job: Job, crew: Crew, give_up: Callable[[], bool] = lambda: False) -> float | None:
    """The mean loss over all held-out targets. None if there are none, or once `give_up` says so on all ranks."""
    job.model.eval()
    total, count = 0.0, len(job.held_out)
    for start in range(0, count, _EVAL_WINDOW):
        window = [job.held_out[index] for index in range(start, min(start + _EVAL_WINDOW, count))]
        for rows in _own_micro_batches(job, window):
            if give_up():
                return None
            loss = job.loss(rows or _FILLER)
            total += loss.item() * targets if (targets := _targets(rows)) else 0
    return _sum_over_replicas(job, crew, total) / job.held_out.targets if count else None


def _own_micro_batches(job: Job, batch: Sequence[Tokens]) -> list[list[Tokens]]:
    return job.micro_batching.deal(batch, job.mesh.size("dp"))[job.mesh.rank("dp")]


def _sum_over_replicas(job: Job, crew: Crew, value: float) -> float:
    """Tensor-parallel ranks have run the same rows, which count once."""
    return float(sum(crew.gather(value if job.mesh.rank("tp") == 0 else 0)))


def _targets(rows: Sequence[Tokens]) -> int:
    return sum(row.targets for row in rows)
