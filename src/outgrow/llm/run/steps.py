"""The passes over the data: one step of training, one evaluation, and the task's pass before training."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow import devices, system
from outgrow.errors import BudgetError, OutgrowError
from outgrow.llm.data.corpus import TokenCache
from outgrow.llm.events import StepMetrics
from outgrow.llm.options import JobOptions
from outgrow.llm.run.job import PreparedJob

_DEFAULT_WARMUP_SHARE = 0.03
_WINDOW_ROWS = 256  # Outside training, so many rows are grouped by length at a time.


class _Example(NamedTuple):
    """A row with its number in its data set, as micro-batching deals it out."""

    number: int
    row: Any
    length: int


def learning_rate(options: JobOptions, step: int, steps: int) -> float:
    """The rate at `step`, from 0. It is never zero: warm-up starts, and decay ends, one step away from that."""
    assert options.lr is not None
    warmup = _DEFAULT_WARMUP_SHARE if options.warmup is None else options.warmup
    if isinstance(warmup, float):
        warmup = int(round(warmup * steps, 6))  # 0.29 * 100 is a hair below 29
    if step < warmup:
        return options.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * shares[options.schedule]


def train(
    job: PreparedJob, reference: Tensor, numbers: Sequence[int], step: int, lr: float
) -> tuple[StepMetrics, BudgetError | None]:
    """One optimizer step on the training rows with these numbers.

    That the step passed the budget may come to light only once it is finished. That error is returned, not raised.
    """
    began = time.perf_counter()
    tracer, optimizer = job.tracer, job.optimizer
    seconds = defaultdict[str, float](float)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        start = time.perf_counter()
        waited = tracer.disk_wait_seconds
        yield
        elapsed = time.perf_counter() - start
        waited = min(tracer.disk_wait_seconds - waited, elapsed)
        seconds[f"{part}_seconds"] += elapsed - waited
        seconds["disk_seconds"] += waited

    with timed("data"):
        batch = _read(job.corpus.training, numbers)
        micro_batches = _own_micro_batches(job, batch)
        job.model.train()
    means = _Means(job, reference)
    for examples in micro_batches:
        with timed("forward"):
            loss = means.loss_of(examples)
        with timed("backward"):
            optimizer.backward(loss, weight=means.weight_of(examples))
            del loss
            devices.interface_for(job.device).synchronize()
    with job.group.together():
        if not math.isfinite(total := means.sums["loss"]):
            raise OutgrowError(f"The loss is {total} at step {step}. {_advice_on_divergence(job, step)}")
    with timed("optimizer"):
        for group in optimizer.param_groups:
            group["lr"] = lr
        breach = None
        finished_steps = optimizer.finished_steps
        try:
            optimizer.step()
        except BudgetError as error:
            if optimizer.finished_steps == finished_steps:
                raise
            breach = error
        optimizer.zero_grad()

    own = [system.peak_resident_bytes(), tracer.peak("host"), tracer.peak("device"), tracer.peak("disk")]
    resident, host, device, disk = zip(*job.group.gather_on_machine(own), strict=True)
    sequences = [sequence for example in batch for sequence in job.task.sequences(example.row)]
    metrics = means.over_replicas()
    return StepMetrics(
        step=step,
        loss=metrics.pop("loss"),
        task_metrics=metrics,
        grad_norm=float(optimizer.grad_norm),
        lr=lr,
        tokens=sum(sequence.targets for sequence in sequences),
        input_tokens=sum(sequence.length for sequence in sequences),
        peak_memory_bytes=job.memory.launcher_bytes + sum(resident),
        peak_host_bytes=sum(host),
        peak_device_bytes=max(device),
        peak_disk_bytes=sum(disk),
        seconds=time.perf_counter() - began,
        **seconds,
    ), breach


@torch.no_grad()
def evaluate(job: PreparedJob, reference: Tensor, give_up: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """The held-out loss and the task's metrics. Empty if nothing is held out, or once `give_up` says so everywhere."""
    means = _Means(job, reference)
    for examples in _sweep(job, job.corpus.held_out):
        if give_up():
            return {}
        means.loss_of(examples)
    return {f"eval_{name}": value for name, value in means.over_replicas().items()}


@torch.no_grad()
def compute_reference(job: PreparedJob, data: TokenCache) -> Tensor:
    """The task's reference numbers for each row of `data`, from the model as it is now. Alike on every rank."""
    reference = torch.zeros(len(data), job.task.reference_size)
    if reference.numel():
        for examples in _sweep(job, data):
            values = job.task.reference(job.trainable.loss, _rows(job, examples))
            if examples and job.mesh.rank("tp") == 0:
                reference[[example.number for example in examples]] = values.float().cpu()
        job.group.communicator.all_reduce(reference, tag="the task's reference")
    return reference


class _Means:
    """Runs micro-batches through the task, and keeps the weighted sums of what it reports."""

    def __init__(self, job: PreparedJob, reference: Tensor) -> None:
        self._job = job
        self._reference = reference
        self._weight = 0
        self.sums = defaultdict[str, float](float)

    def weight_of(self, examples: Sequence[_Example]) -> int:
        return self._job.task.weight([example.row for example in examples])

    def loss_of(self, examples: Sequence[_Example]) -> Tensor:
        job = self._job
        reference = self._reference[[example.number for example in examples] or [0]]
        loss, metrics = job.task.loss(job.trainable.loss, _rows(job, examples), reference)
        if weight := self.weight_of(examples):
            self._weight += weight
            for name, value in {"loss": loss.item(), **metrics}.items():
                self.sums[name] += weight * value
        return loss

    def over_replicas(self) -> dict[str, float]:
        """The means over all ranks. Tensor-parallel ranks have run the same rows, which count once."""
        own = (self._weight, self.sums) if self._job.mesh.rank("tp") == 0 else (0, {})
        weights, sums = zip(*self._job.group.gather(own), strict=True)
        names = dict.fromkeys(name for each in sums for name in each)
        return {name: sum(each.get(name, 0) for each in sums) / sum(weights) for name in names}


def _advice_on_divergence(job: PreparedJob, step: int) -> str:
    """Only what can help this run."""
    precision = job.optimizer.plan.precision
    if step == 1:
        advice = "No weight has changed yet, so check the model's files"
    else:
        advice = "Try a lower --lr" if job.options.max_grad_norm else "Try a lower --lr, or --max-grad-norm 1"
    wider = {"fp32": "", "bf16": ", or pass --precision fp32", "fp16": ", or pass --precision bf16 or fp32"}
    return f"{advice}{wider[precision]}."


def _sweep(job: PreparedJob, data: TokenCache) -> Iterator[list[_Example]]:
    """This rank's micro-batches of all of `data`, with dropout off."""
    job.model.eval()
    for start in range(0, len(data), _WINDOW_ROWS):
        yield from _own_micro_batches(job, _read(data, range(len(data))[start : start + _WINDOW_ROWS]))


def _read(data: TokenCache, numbers: Sequence[int]) -> list[_Example]:
    return [_Example(number, row := data[number], row.length) for number in numbers]


def _own_micro_batches(job: PreparedJob, batch: Sequence[_Example]) -> list[list[_Example]]:
    return job.micro_batching.deal(batch, job.mesh.size("dp"))[job.mesh.rank("dp")]


def _rows(job: PreparedJob, examples: Sequence[_Example]) -> list[Any]:
    return [example.row for example in examples] or [job.task.filler]
