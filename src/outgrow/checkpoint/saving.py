"""`og.save`.

Each rank takes a snapshot, writes its own boxes into a hidden stage, and reports what it wrote. The first rank makes
the manifest of those reports and publishes the stage. With `wait=False`, all after the copying runs on a thread.
"""

import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import comm, devices, system
from outgrow._nested import tensors_in
from outgrow.checkpoint.base import base_to_name
from outgrow.checkpoint.context import BufferMemory, ranks_of, unwrapped
from outgrow.checkpoint.optimizers import Optimizers, named_optimizers, optimizer_section
from outgrow.checkpoint.randomness import random_state
from outgrow.checkpoint.shares import Share, share_of
from outgrow.errors import InputError
from outgrow.formats import checkpoint_writer, values
from outgrow.formats.checkpoint_writer import BoxToWrite, DataFile, Rendezvous
from outgrow.formats.files import SPOOL_BYTES, Spool, has_appeared
from outgrow.formats.huggingface import description_of
from outgrow.formats.manifest import BaseRecord, checksum, folder_named
from outgrow.formats.safetensors import DTYPE_NAMES
from outgrow.formats.staging import files_in, writing_to
from outgrow.formats.values import Reference


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    wait: bool = True,
    *,
    standalone: bool = True,
) -> Any:
    """Writes all that the next step depends on to the folder `path`, atomically. Every rank calls it, between steps.

    `optimizer` may be a list of them. `extra` may hold numbers, text, bytes and tensors, in lists, tuples and dicts;
    the first rank's is kept. With `wait=False` it returns a future once the state is copied, and training may go on.
    With `standalone=False`, frozen weights that are as their files have them are left out, and those files named.
    """
    model = unwrapped("og.save()", model)
    group, _ = ranks_of("og.save()", model)
    memory = BufferMemory("og.save()", model)
    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        with group.together():
            history.finish_running_saves()
            folder = folder_named(path)
        base = None
        if not standalone:
            with group.together():
                memory.make_room(SPOOL_BYTES)
            base = base_to_name(model, group)
        with group.together():
            snapshot = Snapshot(model, optimizer, extra, group.index, base)
        job = _SaveJob(group, folder, snapshot)
        job.open_stage(undo)
        with group.together(), job.writing():
            memory.begin(SPOOL_BYTES)
            spool = Spool() if wait else Spool(max(SPOOL_BYTES, memory.spare_bytes()), memory.borrow)
            undo.callback(spool.close)
            job.copy(model, spool)
            if wait:
                job.flush(spool)
        if not wait:
            cleanup = undo.pop_all()
            return BackgroundSave(lambda: job.finish_alone(model, spool, cleanup.close))
        with group.together():
            job.commit()
            undo.close()
        job.remember(model)
    return None


class Snapshot:
    """All that the next step depends on: a tree of values, and this rank's shares of the tensors in it.

    It copies nothing, so its boxes are to be read before anything changes.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, extra: Any, index: int, base: BaseRecord | None
    ) -> None:
        self.base = base
        self._index = index
        self._optimizers = named_optimizers("og.save()", model, optimizer)
        self._shares: dict[str, Share] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}  # holds the tensor, so that its id stays its own
        prepared = [named.prepared for named in self._optimizers if named.prepared]
        if any(each.torn for each in prepared):
            raise InputError(
                "og.save(): a step failed half-way, so only some of the weights have taken it. Go back to an earlier "
                "checkpoint with og.load()."
            )
        if any(each.has_unused_gradients() for each in prepared):
            raise InputError(
                "og.save(): there are gradients that no step has used yet, and a checkpoint holds none. Save after "
                "optimizer.step(), or drop them with optimizer.zero_grad()."
            )
        state = {"model": model.state_dict(keep_vars=True), "optimizer": None, "extra": extra}
        state["export"] = None if index else description_of(model, state["model"])
        for key in base.keys if base else ():
            del state["model"][key]
        state["optimizer"] = optimizer_section(self._optimizers, self._add)
        self.state = {key: values.encode(value, key, self._keep) for key, value in state.items()}
        shared = set(self._shares)
        self.random = values.encode(random_state() | {"kernels": devices.get_choices()}, f"random/{index}", self._keep)
        if index:
            self._shares = {name: share for name, share in self._shares.items() if share.common or name not in shared}
        frozen = (id(parameter) for parameter in model.parameters() if not parameter.requires_grad)
        self._frozen = {self._names[key][0] for key in frozen if key in self._names}
        self.tensors = {name: {"dtype": DTYPE_NAMES[s.dtype], "shape": s.shape} for name, s in self._shares.items()}

    def _keep(self, tensor: Tensor, path: str) -> str:
        if id(tensor) not in self._names:
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise InputError(f"og.save(): {path} has no values yet. Pass weights= to og.prepare(), or run it once.")
            masters = (optimizer.master_of(tensor) for optimizer in self._optimizers)
            master = next((master for master in masters if master is not None), None)
            self._names[id(tensor)] = self._add(share_of(tensor, master), path).name, tensor
        return self._names[id(tensor)][0]

    def _add(self, share: Share, path: str) -> Reference:
        candidates = itertools.chain([path], (f"{path}#{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._shares)
        self._shares[name] = share
        return Reference(name)

    def holdings(self) -> dict[str, str]:
        """For each common tensor, a mark that is equal between the ranks that keep the same boxes of it."""
        common = ((name, share) for name, share in self._shares.items() if share.common)
        return {name: checksum(repr([part.box for part in share.parts]).encode())[:16] for name, share in common}

    def sources(self, holdings: Sequence[Mapping[str, str]]) -> tuple[list[BoxToWrite], list[BoxToWrite]]:
        """What this rank writes, of the frozen weights and of the rest. Ranks that keep the same boxes take turns."""
        frozen: list[BoxToWrite] = []
        others: dict[tuple[int, int], list[BoxToWrite]] = defaultdict(list)
        places = self._places(holdings[0])
        for name, share in self._shares.items():
            place = places.get(name, 0)
            mark = holdings[self._index].get(name)
            holders = [at for at, held in enumerate(holdings) if held.get(name) == mark] if mark else [self._index]
            for at, part in enumerate(share.parts):
                if holders[(place + at) % len(holders)] == self._index:
                    boxes = frozen if name in self._frozen else others[place, at]
                    boxes.append(BoxToWrite(name, share.dtype, part.box, part.read))
        return frozen, [box for key in sorted(others) for box in others[key]]

    def _places(self, common: Mapping[str, str]) -> dict[str, int]:
        """The order of writing. State goes beside its weight, since an update has just had both in memory."""
        places = {name: place for place, name in enumerate(common)}
        for parameter, state in (item for named in self._optimizers for item in named.inner.state.items()):
            if (weight := self._names.get(id(parameter))) and weight[0] in places:
                for tensor in tensors_in(state):
                    if kept := self._names.get(id(tensor)):
                        places[kept[0]] = places[weight[0]]
        return places


class _SaveJob:
    """One save, as one rank sees it."""

    def __init__(self, group: comm.Group, folder: Path, snapshot: Snapshot) -> None:
        self._group = group
        self._folder = folder
        self._state = snapshot.state
        self._base = snapshot.base
        self._report = {"tensors": snapshot.tensors, "random": snapshot.random}
        everyone = group.gather({"holds": snapshot.holdings(), "name": folder.name, "id": os.urandom(8).hex()})
        self._first = everyone[0]
        frozen, others = snapshot.sources([other["holds"] for other in everyone])
        stem = f"{self._first['id']}-rank{group.index}"
        self._frozen = f"{stem}-frozen.safetensors"
        by_name = {self._frozen: frozen, f"{stem}.safetensors": others}
        with group.together():
            self._files = {name: DataFile(sources) for name, sources in by_name.items() if sources}
        described = [self._state, self._report, self._base and self._base.as_json()]
        own_bytes = checkpoint_writer.disk_bytes(self._files.values(), described)
        self._needed_bytes = sum(group.gather(own_bytes))

    def open_stage(self, undo: contextlib.ExitStack) -> None:
        """The first rank makes the stage, and tells the others where it is."""
        mine = {"host": system.host_identity(), "pid": os.getpid()}
        with self._group.together(), self.writing():
            if self._group.index == 0:
                stage = checkpoint_writer.begin(self._folder)
                undo.callback(stage.remove)
                mine |= {"stage": stage.root.name, "inside": stage.root.parent == self._folder}
        everyone = self._group.gather(mine)
        pids = [other["pid"] if other["host"] == mine["host"] else None for other in everyone]
        parent = self._folder if everyone[0]["inside"] else self._folder.parent
        self._meeting = Rendezvous(parent / everyone[0]["stage"], self._group.index, pids, comm.timeout())

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing_to(self._folder, self._needed_bytes)

    def copy(self, model: nn.Module, spool: Spool) -> None:
        """Hands this rank's boxes to the spool. After this, nothing refers to the model's state."""
        target = files_in(self._meeting.stage)
        if self._folder.name != self._first["name"] or not has_appeared(target):
            raise InputError(
                f"og.save(): {self._folder} is not the folder that the first rank saves to. Pass the same path on "
                "every rank, on a file system that all of them share."
            )
        earlier = history.frozen_file_to_share(model, self._folder)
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
        if self._group.index == 0:
            with self.writing():
                manifest = checkpoint_writer.manifest_of(self._meeting.reports(), self._state, self._base)
                checkpoint_writer.publish(self._meeting.stage, self._folder, manifest)

    def remember(self, model: nn.Module) -> None:
        if contents := self._files.get(self._frozen):
            earlier = [file for file in history.frozen_files.get(model, []) if file.path.parent != self._folder]
            history.frozen_files[model] = [*earlier[-1:], contents]
            contents.published_as(self._folder / self._frozen)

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


class BackgroundSave(futures.Future[None]):
    """Runs `work` on a thread that the interpreter waits for before it exits. It cannot be cancelled."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self.seen = False
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(work,), name="outgrow-save", daemon=False).start()
        history.running.append(self)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            # The process may end without asking, or saving again.
            logging.getLogger("outgrow").error("A save in the background has failed: %s", error)
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class SaveHistory:
    """The saves that are still running in the background, and the files of frozen weights that earlier ones wrote."""

    def __init__(self) -> None:
        self.running: list[BackgroundSave] = []
        self.frozen_files: weakref.WeakKeyDictionary[nn.Module, list[DataFile]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def finish_running_saves(self) -> None:
        """Waits for them, and raises a failure that nobody has asked about."""
        with self._lock:
            while self.running:
                futures.wait(self.running[:1])
                saving = self.running.pop(0)
                if not saving.seen and (error := saving.exception()):
                    error.add_note("An earlier og.save(wait=False) failed so. The present call has done nothing.")
                    raise error

    def frozen_file_to_share(self, model: nn.Module, folder: Path) -> DataFile | None:
        """The file to link to. Not the last checkpoint's, unless this replaces it: damage must not cost both."""
        earlier = self.frozen_files.get(model, [])
        if earlier and earlier[-1].path.parent == folder:
            return earlier[-1]
        return earlier[0] if len(earlier) == 2 else None


# One for the process, since any model may load what another is saving, and a plain model has no engine to own it.
history = SaveHistory()
