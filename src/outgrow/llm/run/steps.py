"""The passes over the data: one step of training, one evaluation, and the task's pass before training."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
_WINDOW_ROWS = 256  # An evaluation groups so many rows at a time.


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
    clock = _StepClock(job)
    batch = _read(job.corpus.training, numbers)
    job.model.train(job.task.uses_dropout)
    micro_batches = _own_micro_batches(job, batch)
    means = _Means(job)
    reported: dict[int, dict[str, float]] = {}  # by micro-batch, since one that is run again must count once

    def loss_of(index: int) -> Tensor:
        with clock.forward():
            loss, reported[index] = _loss(job, reference, micro_batches[index])
        return loss

    weights = [_weight(job, examples) for examples in micro_batches]
    clock.start("forward")
    with job.trainable.loss.without_logits():
        losses = optimizer.accumulate(loss_of, range(len(micro_batches)), weights)
    for index, loss in enumerate(losses):
        means.add(weights[index], {"loss": loss, **reported[index]})
    with job.group.together():
        if not math.isfinite(total := means.sums["loss"]):
            raise OutgrowError(f"The loss is {total} at step {step}. {_advice_on_divergence(job, step)}")

    clock.start("optimizer")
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
    clock.stop()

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
        **clock.seconds,
    ), breach


@torch.no_grad()
def evaluate(job: PreparedJob, reference: Tensor, give_up: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """The held-out loss and the task's metrics. Empty if nothing is held out, or once `give_up` says so everywhere."""
    means = _Means(job)
    data = job.corpus.held_out
    job.model.eval()
    for start in range(0, len(data), _WINDOW_ROWS):
        for examples in _own_micro_batches(job, _read(data, range(len(data))[start : start + _WINDOW_ROWS])):
            if give_up():
                return {}
            loss, reported = _loss(job, reference, examples)
            means.add(_weight(job, examples), {"loss": loss.item(), **reported})
    return {f"eval_{name}": value for name, value in means.over_replicas().items()}


@torch.no_grad()
def compute_reference(job: PreparedJob, data: TokenCache, numbers: Sequence[int]) -> Tensor:
    """The task's reference for the rows of `data` with these numbers, from the model as it is. Alike on every rank."""
    reference = torch.zeros(len(numbers), job.task.reference_size)
    places = {number: place for place, number in enumerate(numbers)}
    job.model.eval()
    for examples in _own_micro_batches(job, _read(data, numbers)):
        values = job.task.reference(job.trainable.loss, _rows(job, examples))
        if examples and job.mesh.rank("tp") == 0:
            reference[[places[example.number] for example in examples]] = values.float().cpu()
    job.group.communicator.all_reduce(reference, tag="the task's reference")
    return reference


class _StepClock:
    """Divides a step's time among its parts. Waits for the disk are a part of their own."""

    def __init__(self, job: PreparedJob) -> None:
        self._tracer = job.tracer
        self._device = devices.interface_for(job.device)
        self._part = "data"
        self._since = time.perf_counter()
        self._waited = self._tracer.disk_wait_seconds
        self._in_forward = 0  # micro-batches
        self.seconds = defaultdict[str, float](float)

    def start(self, part: str) -> None:
        self.stop()
        self._part = part

    def stop(self) -> None:
        self._device.synchronize()
        elapsed = time.perf_counter() - self._since
        waited = min(self._tracer.disk_wait_seconds - self._waited, elapsed)
        self.seconds[f"{self._part}_seconds"] += elapsed - waited
        self.seconds["disk_seconds"] += waited
        self._since += elapsed
        self._waited = self._tracer.disk_wait_seconds

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around a micro-batch's forward pass. Those that take turns overlap, and backward follows the last."""
        if not self._in_forward:
            self.start("forward")
        self._in_forward += 1
        yield
        self._in_forward -= 1
        if not self._in_forward:
            self.start("backward")


class _Means:
    """The weighted sums of the loss and of what else the task reports."""

    def __init__(self, job: PreparedJob) -> None:
        self._job = job
        self._weight = 0
        self.sums = defaultdict[str, float](float)

    def add(self, weight: int, values: dict[str, float]) -> None:
        if weight:
            self._weight += weight
            for name, value in values.items():
                self.sums[name] += weight * value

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


def _loss(job: PreparedJob, reference: Tensor, examples: Sequence[_Example]) -> tuple[Tensor, dict[str, float]]:
    own = reference[[example.number for example in examples]] if examples else torch.zeros(1, reference.shape[1])
    return job.task.loss(job.trainable.loss, _rows(job, examples), own)


def _weight(job: PreparedJob, examples: Sequence[_Example]) -> int:
    return job.task.weight([example.row for example in examples])


def _read(data: TokenCache, numbers: Sequence[int]) -> list[_Example]:
    return [_Example(number, row := data[number], row.length) for number in numbers]


def _own_micro_batches(job: PreparedJob, batch: Sequence[_Example]) -> list[list[_Example]]:
    """For the model in its present mode, which decides whether it packs them."""

    def sequences_of(example: _Example) -> list[list[int]]:
        return [sequence.input_ids for sequence in job.task.sequences(example.row)]

    packs = None if job.trainable.loss.obstacle_to_packing() else sequences_of
    return replace(job.micro_batching, packs=packs).deal(batch, job.mesh.size("dp"))[job.mesh.rank("dp")]


def _rows(job: PreparedJob, examples: Sequence[_Example]) -> list[Any]:
    return [example.row for example in examples] or [job.task.filler]
