"""`og.save`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import nn

from outgrow import system
from outgrow.checkpoint import pending
from outgrow.checkpoint.setting import Setting, unwrapped
from outgrow.checkpoint.snapshot import Snapshot
from outgrow.comm.world import world
from outgrow.errors import InputError
from outgrow.formats import folders
from outgrow.formats.files import has_appeared
from outgrow.formats.rendezvous import Rendezvous
from outgrow.formats.spool import SPOOL_BYTES, Spool
from outgrow.formats.staging import Stage, files_in, writing_to
from outgrow.formats.writing import Contents, Written, manifest_of

PathLike = str | os.PathLike[str]
Optimizer = torch.optim.Optimizer | None


@overload
def save(
    path: PathLike, model: nn.Module, optimizer: Optimizer, extra: Any = None, wait: Literal[True] = True
) -> None: ...
@overload
def save(path: PathLike, model: nn.Module, optimizer: Optimizer, extra: Any = None, *, wait: bool) -> Any: ...
def save(
    path: PathLike, model: nn.Module, optimizer: Optimizer = None, extra: Any = None, wait: bool = True
) -> Future[None] | None:
    """Writes all that the next step depends on to the folder `path`, atomically. Every rank calls it, between steps.

    `extra` may hold numbers, text, bytes and tensors, in lists, tuples and dicts; the first rank's is kept. With
    `wait=False` it returns a future as soon as the state is copied, and training may go on.
    """
    setting = Setting("og.save()", model := unwrapped(model))
    with contextlib.ExitStack() as undo:
        with setting.together():
            pending.finish_earlier_saves()
            folder = folders.folder_named(path)
            snapshot = Snapshot(model, optimizer, extra, setting.index)
            stage = None
            if setting.index == 0:
                with writing_to(folder, snapshot.nbytes):
                    stage = folders.begin(folder)
                undo.callback(stage.remove)
        job = _Job(setting, folder, stage, snapshot)
        with setting.together(), job.writing():
            setting.begin(SPOOL_BYTES)
            spool = Spool() if wait else Spool(max(SPOOL_BYTES, setting.spare_bytes()), setting.borrow)
            undo.callback(spool.close)
            job.copy(model, spool)
            if wait:
                job.flush(spool)
        if not wait:
            cleanup = undo.pop_all()
            return pending.Pending(lambda: job.finish_alone(model, spool, cleanup.close))
        with setting.together():
            job.commit()
            undo.close()
        job.remember(model)
    return None


class _Job:
    """One save, as one rank sees it."""

    def __init__(self, setting: Setting, folder: Path, stage: Stage | None, snapshot: Snapshot) -> None:
        self._folder, self._index = folder, setting.index
        self._state, self._report = snapshot.state, {"tensors": snapshot.tensors, "random": snapshot.random}
        mine = {"host": system.host_identity(), "pid": os.getpid(), "holds": snapshot.holdings(), "name": folder.name}
        if stage is not None:
            mine |= {"stage": stage.root.name, "inside": stage.root.parent == folder, "id": os.urandom(8).hex()}
        self._first, *_ = everyone = setting.gather(mine)
        pids = [other["pid"] if other["host"] == mine["host"] else None for other in everyone]
        root = (folder if self._first["inside"] else folder.parent) / self._first["stage"]
        self._meeting = Rendezvous(root, setting.index, pids, world().links.timeout)
        frozen, others = snapshot.sources([other["holds"] for other in everyone])
        stem = f"{self._first['id']}-rank{setting.index}"
        self._frozen = f"{stem}-frozen.safetensors"
        by_name = {self._frozen: frozen, f"{stem}.safetensors": others}
        with setting.together():
            self._files = {name: Contents(sources) for name, sources in by_name.items() if sources}

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing_to(self._folder, sum(contents.nbytes for contents in self._files.values()))

    def copy(self, model: nn.Module, spool: Spool) -> None:
        """After this, nothing refers to the model's state."""
        target = files_in(self._meeting.stage)
        if self._folder.name != self._first["name"] or not has_appeared(target):
            raise InputError(
                f"og.save(): {self._folder} is not the folder that the first rank saves to. Pass the same path on "
                "every rank, on a file system that all of them share."
            )
        earlier = pending.frozen_file_to_share(model, self._folder)
        for name, contents in self._files.items():
            if not (name == self._frozen and earlier and contents.link(earlier, target / name)):
                contents.write(spool, target / name)
        self._report["files"] = [contents.report(name) for name, contents in self._files.items()]
        for contents in self._files.values():
            contents.sources = []

    def flush(self, spool: Spool) -> None:
        spool.finish()
        self._meeting.report(self._report)

    def commit(self) -> None:
        if self._index == 0:
            with self.writing():
                folders.publish(self._meeting.stage, self._folder, manifest_of(self._meeting.reports(), self._state))

    def remember(self, model: nn.Module) -> None:
        if contents := self._files.get(self._frozen):
            pending.note_frozen_file(model, Written.of(self._folder / self._frozen, contents))

    def finish_alone(self, model: nn.Module, spool: Spool, clean_up: Callable[[], None]) -> None:
        """The rest of a save, without collectives."""
        with contextlib.ExitStack() as stack, self.writing():
            stack.callback(clean_up)
            try:
                with self.writing():
                    self.flush(spool)
            except Exception as error:
                spool.close()
                if not self._meeting.report_failure(error):
                    raise
            self._meeting.conclude(self.commit)
        self.remember(model)
