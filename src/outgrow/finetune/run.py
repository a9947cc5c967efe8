"""The training loop."""

import dataclasses
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import outgrow as og
from outgrow import system
from outgrow.errors import DiskError, OutgrowError
from outgrow.finetune.crew import Crew
from outgrow.finetune.data.batches import Order
from outgrow.finetune.data.examples import Tokens
from outgrow.finetune.events import Started, Step, Watcher
from outgrow.finetune.job import Job, prepared_job
from outgrow.finetune.options import METRICS_FILE, Options
from outgrow.finetune.schedule import learning_rate
from outgrow.memory import format_size

_EVAL_WINDOW = 256  # sequences that are grouped by length at a time
# What a rank runs, with no weight, to keep in step when it has no rows.
_FILLER = (Tokens([0, 0], [0, 0]),)


def finetune(options: Options, watch: Watcher, launcher_bytes: int = 0) -> None:
    """Every rank of the world calls this. Only the first tells `watch` anything, and only it writes to `--out`."""
    og.init(timeout=options.timeout)
    crew = Crew(launcher_bytes)
    with crew.naming_the_rank():
        _finetune(options, crew, watch if crew.rank == 0 else lambda event: None)


def _finetune(options: Options, crew: Crew, watch: Watcher) -> None:
    with prepared_job(options, crew, watch) as job:
        seed = options.seed if options.shuffle else None
        order = Order(count=len(job.training), batch_size=options.batch_size, seed=seed)
        steps = options.steps or max(1, math.ceil(round((options.epochs or 1) * order.steps_per_epoch, 6)))
        if (initial := _evaluate(job, crew)) is not None:
            watch(f"Held-out loss before training: {initial:.4f}")
        watch(Started(steps=steps, memory_bytes=job.memory_bytes))
        for index in range(steps):
            batch = [job.training[sequence] for sequence in order.batch(index)]
            step = _train(job, crew, batch, index + 1, learning_rate(options, index, steps))
            if step.step == 1:
                step = dataclasses.replace(step, initial_eval_loss=initial)
            if step.step == steps or step.step % (options.eval_every or order.steps_per_epoch) == 0:
                step = dataclasses.replace(step, eval_loss=_evaluate(job, crew))
            if crew.rank == 0:
                _log(step, options.out / METRICS_FILE)
            watch(step)
        with crew.together():
            og.export(job.model, options.out, job.export_dtype)
    peak = format_size(crew.machine_bytes(system.peak_resident_bytes()))
    watch(f"Saved the model to {options.out}. Peak memory: {peak} of {format_size(job.memory_bytes)}.")


def _train(job: Job, crew: Crew, batch: Sequence[Tokens], step: int, lr: float) -> Step:
    began = time.perf_counter()
    job.model.train()
    for group in job.optimizer.param_groups:
        group["lr"] = lr
    total = 0.0
    for loss, targets in _losses(job, batch):
        job.optimizer.backward(loss, weight=targets)
        total += loss.item() * targets if targets else 0
    job.optimizer.step()
    job.optimizer.zero_grad()
    with crew.together():
        if not math.isfinite(total):
            raise OutgrowError(f"The loss is {total} at step {step}. Try a lower --lr, or --precision fp32.")
    return Step(
        step=step,
        loss=_sum_over_replicas(job, crew, total) / _targets(batch),
        grad_norm=float(job.optimizer.grad_norm),
        lr=lr,
        tokens=_targets(batch),
        seconds=time.perf_counter() - began,
        input_tokens=sum(len(row.input_ids) for row in batch),
        peak_memory_bytes=crew.machine_bytes(system.peak_resident_bytes()),
    )


@torch.no_grad()
def _evaluate(job: Job, crew: Crew) -> float | None:
    """The mean loss over all held-out targets, if there are any."""
    job.model.eval()
    total, count = 0.0, len(job.held_out)
    for start in range(0, count, _EVAL_WINDOW):
        window = [job.held_out[index] for index in range(start, min(start + _EVAL_WINDOW, count))]
        total += sum(loss.item() * targets for loss, targets in _losses(job, window) if targets)
    return _sum_over_replicas(job, crew, total) / job.held_out.targets if count else None


def _losses(job: Job, batch: Sequence[Tokens]) -> Iterator[tuple[torch.Tensor, int]]:
    """The mean loss and the count of targets for each of this rank's micro-batches."""
    for rows in job.micro_batching.deal(batch, job.mesh.size("dp"))[job.mesh.rank("dp")]:
        yield job.loss(rows or _FILLER), _targets(rows)


def _sum_over_replicas(job: Job, crew: Crew, value: float) -> float:
    """Tensor-parallel ranks have run the same rows, which count once."""
    return float(sum(crew.gather(value if job.mesh.rank("tp") == 0 else 0)))


def _targets(rows: Sequence[Tokens]) -> int:
    return sum(row.targets for row in rows)


def _log(step: Step, path: Path) -> None:
    fields = {
        name: value for name, value in dataclasses.asdict(step).items() if value is not None or "eval" not in name
    }
    # JSON has no spelling for a value that is not finite.
    line = json.dumps({name: value if math.isfinite(value or 0) else None for name, value in fields.items()})
    try:
        with path.open("a") as metrics:
            metrics.write(line + "\n")
    except OSError as error:
        raise DiskError(f"Cannot write {len(line)} bytes to {path}: {error.strerror}. Free some space.") from error
