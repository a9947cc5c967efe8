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
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, is_checkpoint, read_extra, remove_checkpoint
from outgrow.llm.events import Step, Watcher
from outgrow.llm.options import CHECKPOINTS_FOLDER, Options
from outgrow.llm.run.crew import Crew
from outgrow.llm.run.identity import Identity
from outgrow.llm.run.job import Job

INTERVAL_SECONDS = 1800.0
_MOST_SHARE_OF_TIME = 0.05
_NAME = re.compile(r"step-([0-9]{1,18})")
_KEY = "outgrow.run"
_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a checkpoint holds beside model, optimizer and random state. The rate follows from the step."""

    step: Step
    """The last that was taken. Its evaluation may be yet to come."""
    epoch: int
    offset: int
    """The sequences of this epoch that are done."""
    precision: str
    rows: int
    identity: Identity


class Checkpoints:
    """Every rank calls each method."""

    def __init__(self, options: Options, crew: Crew, watch: Watcher) -> None:
        self._options, self._crew, self._watch = options, crew, watch
        self._folder = options.out / CHECKPOINTS_FOLDER
        self._damaged: dict[Path, str] = {}
        self._due = time.monotonic() + INTERVAL_SECONDS
        with crew.together():
            names = _list(self._folder) if crew.rank == 0 else []
        self.paths: list[Path] = [self._folder / name for name in crew.gather(names)[0]]
        """Oldest first, without those found to be damaged."""

    def peek(self) -> Progress | None:
        """The newest that says where it stands. Only `load` finds out whether all of it is whole."""
        while self.paths:
            cause = None
            with self._crew.together():
                try:
                    if not is_checkpoint(self.paths[-1]):
                        raise DamagedCheckpointError(f"{self.paths[-1]} holds none of its files.")
                    progress = _progress(read_extra(self.paths[-1]), self.paths[-1])
                except DamagedCheckpointError as error:
                    cause = str(error)
            if not (causes := list(filter(None, self._crew.gather(cause)))):
                return progress
            self._pass_over(causes[0])
        return None

    def load(self, job: Job) -> Progress | None:
        while self.paths:
            decays = [group["weight_decay"] for group in job.optimizer.param_groups]
            try:
                extra = og.load(self.paths[-1], job.model, job.optimizer)
            except DamagedCheckpointError as error:
                self._pass_over(str(error))
                self.peek()
                continue
            for group, decay in zip(job.optimizer.param_groups, decays, strict=True):
                group["weight_decay"] = decay
            with self._crew.together():
                if self._crew.rank == 0:
                    self._set_damaged_aside()
            return _progress(extra, self.paths[-1])
        return None

    def is_due(self, step: int, steps: int) -> bool:
        """A run that has saved before saves its last step too, from which it can be made longer."""
        if (every := self._options.save_every) is not None:
            return every > 0 and (step % every == 0 or step == steps)
        return bool(self._crew.gather(time.monotonic() >= self._due or (step == steps and bool(self.paths)))[0])

    def save(self, job: Job, progress: Progress) -> Path:
        path, began = self._folder / f"step-{progress.step.step:06d}", time.monotonic()
        export = {
            "files": job.tokenizer_files,
            "dtype": _DTYPE_NAMES.get(job.export_dtype),
            "merge": self._options.merge,
        }
        extra = {_KEY: dataclasses.asdict(progress), "outgrow.export": export}
        try:
            with self._crew.together():
                og.save(path, job.model, job.optimizer, extra)
        finally:
            now = time.monotonic()
            self._due = now + max(INTERVAL_SECONDS, (now - began) / _MOST_SHARE_OF_TIME)
        self.paths.append(path)
        keep = self._options.keep_checkpoints
        old, self.paths = self.paths[:-keep], self.paths[-keep:]
        for each in old if self._crew.rank == 0 else ():
            try:
                if os.path.lexists(each):
                    remove_checkpoint(each)
            except (OSError, InputError) as error:
                self._watch(f"Cannot remove the old checkpoint {each}: {error}")
        return path

    def _pass_over(self, cause: str) -> None:
        path = self.paths.pop()
        self._damaged[path] = cause
        with self._crew.together():
            if not self.paths:
                raise InputError(
                    f"Every checkpoint in {self._folder} is damaged. {next(iter(self._damaged.values()))} "
                    "To start again from the first step, move that folder away and pass --resume."
                )
        self._watch(f"Passing over the damaged checkpoint {path}. {cause}")

    def _set_damaged_aside(self) -> None:
        """They must not count among those that are kept. Nor are they deleted: the fault may be the disk's."""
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
        return Progress(**stored | {"step": Step(**stored["step"]), "identity": Identity(**stored["identity"])})
    except (KeyError, TypeError):
        raise InputError(
            f"{path} was not saved by this command, or by a newer version of it. Choose another --out."
        ) from None
