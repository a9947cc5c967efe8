"""A run's checkpoints: when one is due, how many stay, and which one a resumed run starts from."""

import dataclasses
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow.comm import Group
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, is_checkpoint, read_extra, remove_checkpoint
from outgrow.llm.data.batches import BatchOrder
from outgrow.llm.data.files import Notify
from outgrow.llm.events import StepMetrics
from outgrow.llm.models.pretrained import saved_names
from outgrow.llm.options import CHECKPOINT_SECONDS, CHECKPOINTS_FOLDER, JobOptions
from outgrow.llm.run.folder import Identity, seen_by_all
from outgrow.llm.run.job import Choices, PreparedJob

_MOST_SHARE_OF_TIME = 0.05
_NAME = re.compile(r"step-([0-9]{1,18})")
_KEY = "outgrow.run"
_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

Reference = dict[str, torch.Tensor]
"""What the task computed before training, for the "training" rows and the "held_out" ones. NaN if not needed."""


@dataclass(frozen=True, kw_only=True)
class Progress(Choices):
    """What a checkpoint holds beside model, optimizer and random state. The rate follows from the step."""

    step: StepMetrics
    """The last that was taken. Its evaluation may be yet to come."""
    epoch: int
    offset: int
    """The sequences of this epoch that are done."""
    identity: Identity
    reference: Reference | None = None


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where a run starts in its data, and where it will end."""

    order: BatchOrder
    done: int
    """Steps."""
    taken: int
    """Rows, over all epochs."""
    steps: int
    """Of the whole run."""

    @classmethod
    def of(cls, job: PreparedJob, saved: Progress | None) -> "Position":
        options = job.options
        count = len(job.corpus.training)
        order = BatchOrder(count=count, batch_size=options.batch_size, seed=options.seed if options.shuffle else None)
        done = saved.step.step if saved else 0
        taken = saved.epoch * count + min(saved.offset, count) if saved else 0
        steps = options.steps or done + order.steps_until(options.epochs or 1, taken)
        return cls(order=order, done=done, taken=taken, steps=max(done, steps))


class Checkpoints:
    """The checkpoints in --out. Every rank calls each method."""

    def __init__(self, options: JobOptions, group: Group, notify: Notify) -> None:
        self._options = options
        self._group = group
        self._notify = notify
        self._folder = options.out / CHECKPOINTS_FOLDER
        self.tensor_names: list[str] = []
        """Of the model in the checkpoint that `peek` has found."""
        self._damaged: dict[Path, str] = {}
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        with group.together():
            names = _list(self._folder) if group.index == 0 else []
        self._paths = [self._folder / name for name in group.gather(names)[0]]  # oldest first, none known as damaged
        self.possible = seen_by_all(options.out, group)
        if not self.possible:
            cause = "Checkpoints need an --out that every machine shares, and these machines do not share it."
            with group.together():
                if options.save_every or self._paths:
                    raise InputError(f"{cause} Put it on a network file system.")
            notify(f"{cause} This run saves none.")

    def peek(self) -> Progress | None:
        """Where the newest checkpoint says that the run stands. Only `resume` finds out whether it is whole."""
        while self._paths:
            cause = None
            with self._group.together():
                try:
                    if not is_checkpoint(self._paths[-1]):
                        raise DamagedCheckpointError(f"{self._paths[-1]} holds none of its files.")
                    progress = _progress(read_extra(self._paths[-1]), self._paths[-1])
                    self.tensor_names = saved_names(self._paths[-1])
                except DamagedCheckpointError as error:
                    cause = str(error)
            if not (causes := list(filter(None, self._group.gather(cause)))):
                return progress
            self._pass_over(causes[0])
        return None

    def resume(self, job: PreparedJob, identity: Identity, notify: Notify) -> Progress | None:
        """Loads the newest whole checkpoint, if there is one, and says what has changed since."""
        while self._paths:
            decays = [group["weight_decay"] for group in job.optimizer.param_groups]
            try:
                extra = og.load(self._paths[-1], job.model, job.optimizer)
            except DamagedCheckpointError as error:
                self._pass_over(str(error))
                self.peek()
                continue
            for group, decay in zip(job.optimizer.param_groups, decays, strict=True):
                group["weight_decay"] = decay
            with self._group.together():
                if self._group.index == 0:
                    self._set_damaged_aside()
            progress = _progress(extra, self._paths[-1])
            notify(f"Resuming after step {progress.step.step}, from {self._paths[-1]}.")
            for change in identity.changes_since(progress.identity).values():
                notify(f"Changed since the checkpoint: {change}.")
            if progress.rows != job.micro_batching.rows:
                notify(f"Micro-batches had {progress.rows} sequences, and now have {job.micro_batching.rows}.")
            return progress
        if self._options.resume:
            notify(f"{self._options.out} holds no checkpoint yet, so the run starts at its first step.")
        return None

    def is_due(self, job: PreparedJob, step: int, steps: int) -> bool:
        """Whether to save after `step`.

        A run that has saved saves its last step too, and so can be made longer. So does any run of adapters, whose
        checkpoints are small.
        """
        if (every := self._options.save_every) is not None:
            return every > 0 and (step % every == 0 or step == steps)
        keeps_last = bool(self._paths or job.options.lora)
        return bool(self._group.gather(time.monotonic() >= self._due or (step == steps and keeps_last))[0])

    def save(self, job: PreparedJob, step: StepMetrics, taken: int, identity: Identity, reference: Reference) -> Path:
        """Saves the run as it is after `step` and `taken` rows."""
        began = time.monotonic()
        path = self._folder / f"step-{step.step:06d}"
        epoch, offset = divmod(taken, len(job.corpus.training))
        turns = job.optimizer.plan.turns
        progress = Progress(
            step=step,
            epoch=epoch,
            offset=offset,
            precision=job.optimizer.plan.precision,
            rows=job.micro_batching.rows,
            turns=None if turns is None else dataclasses.asdict(turns),
            identity=identity,
            reference=reference if job.task.reference_size else None,
        )
        export = {
            "files": job.tokenizer_files,
            "dtype": _DTYPE_NAMES.get(job.export_dtype),
            "merge": job.options.merge,
        }
        extra = {_KEY: dataclasses.asdict(progress), "outgrow.export": export}
        try:
            with self._group.together():
                og.save(path, job.model, job.optimizer, extra, standalone=not job.options.lora)
        finally:
            now = time.monotonic()
            self._due = now + max(CHECKPOINT_SECONDS, (now - began) / _MOST_SHARE_OF_TIME)
        self._paths.append(path)
        return path

    def remove_old(self) -> None:
        keep = self._options.keep_checkpoints
        old = self._paths[:-keep]
        del self._paths[:-keep]
        for each in old if self._group.index == 0 else ():
            try:
                if os.path.lexists(each):
                    remove_checkpoint(each)
            except (OSError, InputError) as error:
                self._notify(f"Cannot remove the old checkpoint {each}: {error}")

    def _pass_over(self, cause: str) -> None:
        path = self._paths.pop()
        self._damaged[path] = cause
        with self._group.together():
            if not self._paths:
                raise InputError(
                    f"Every checkpoint in {self._folder} is damaged. {next(iter(self._damaged.values()))} "
                    "To start again from the first step, move that folder away and pass --resume."
                )
        self._notify(f"Passing over the damaged checkpoint {path}. {cause}")

    def _set_damaged_aside(self) -> None:
        """Renames them, so that they do not count among those kept. They stay, since the fault may be the disk's."""
        for path in self._damaged:
            aside = path.with_name(f"{path.name}.damaged")
            while os.path.lexists(aside):
                aside = aside.with_name(f"{aside.name}+")
            with suppress(FileNotFoundError):
                path.rename(aside)


def _list(folder: Path) -> list[str]:
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return [match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def _progress(extra: Any, path: Path) -> Progress:
    try:
        stored = extra[_KEY]
        return Progress(**stored | {"step": StepMetrics(**stored["step"]), "identity": Identity(**stored["identity"])})
    except (KeyError, TypeError):
        raise InputError(
            f"{path} was not saved by this command, or by a newer version of it. Choose another --out."
        ) from None
