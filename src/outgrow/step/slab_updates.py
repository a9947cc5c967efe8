"""The update of one slab, which can be put off until the slab is next touched.

On a CPU a deferred update runs at that touch. Beside a GPU it runs earlier, on the store's own thread, so that the
thread that launches kernels only waits for the result, and the new weight is uploaded before it is needed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from outgrow.errors import OutgrowError
from outgrow.memory import Access, DeviceStore, StoreBlock
from outgrow.optim import pieces
from outgrow.params import Stored

_AHEAD_SHARE = 4  # where blocks spill to disk, updates run ahead by one part in so many of the cache in RAM


@dataclass(eq=False)
class SlabUpdate:
    """One slab's update, with everything that it depends on captured at `step()`, so that it can run later."""

    algorithm: pieces.Algorithm
    settings: pieces.Settings
    step: int
    multiplier: float
    weight: Stored
    grad: Stored
    state: dict[str, Stored]
    on_tear: Callable[[], None]
    index: int = 0
    noise: int | None = None

    @property
    def _touched(self) -> list[Stored]:
        return [self.weight, self.grad, *self.state.values(), *filter(None, [self.weight.master])]

    @property
    def blocks(self) -> list[StoreBlock]:
        """The weight's, the gradient's, and then those of the state."""
        return [slabs.blocks[self.index] for slabs in self._touched]

    @property
    def extra_bytes(self) -> int:
        """The memory that the update needs beside the weight."""
        return sum(block.page_bytes for block in self.blocks[1:])

    def defer(self, finish: Callable[[], None] | None = None) -> None:
        """Has the next use of its slab call `finish`, which by default runs the update."""
        for slabs in self._touched:
            slabs.finish_update(self.index)
        self.mark(finish or self._run)
        weight, *others = self.blocks
        for block in others:
            block.partner = weight.key

    def mark(self, finish: Callable[[], None]) -> None:
        for slabs in self._touched:
            slabs.deferred[self.index] = finish

    def unmark(self) -> None:
        for slabs in self._touched:
            del slabs.deferred[self.index]

    def fetch(self, *, to_host: bool = False) -> pieces.Piece:
        def slab(slabs: Stored, access: Access = Access.UPDATE) -> torch.Tensor:
            return slabs.geometry.shaped(self.index, slabs.fetch(self.index, access, to_host=to_host))

        master = None if self.weight.master is None else slab(self.weight.master)
        state = {name: slab(slabs) for name, slabs in self.state.items()}
        weight = slab(self.weight)
        return pieces.Piece(weight, slab(self.grad, Access.READ), master, state, self.step, self.settings, self.noise)

    def fetch_deferred(self) -> pieces.Piece:
        """The update's operands in RAM. It is then no longer deferred, unless this raises."""
        finish = self.weight.deferred[self.index]
        self.unmark()
        try:
            return self.fetch(to_host=True)
        except BaseException:
            self.defer(finish)
            raise

    def _run(self) -> None:
        piece = self.fetch_deferred()
        try:
            self.algorithm.update([piece], self.multiplier)
        except BaseException:
            self.on_tear()
            raise


class HostUpdates:
    """Those of one step's updates that the host makes while a GPU computes. They start in the order of their use.

    Only the kernel runs on the store's thread. All else, and any error, happens on the thread that touches a slab.
    """

    def __init__(self, store: DeviceStore) -> None:
        self._store = store
        self._waiting: dict[SlabUpdate, None] = {}  # in the order in which they are to start
        self._jobs: dict[SlabUpdate, Future[None]] = {}
        self._ahead: dict[SlabUpdate, int] = {}  # the bytes of the started ones that the model has not yet passed
        self._ahead_bytes = 0
        self._has_failed = False

    def start(self, updates: Iterable[SlabUpdate]) -> None:
        for update in updates:
            update.defer(functools.partial(self._finish, update))
            self._waiting[update] = None
        self._waiting = dict.fromkeys(sorted(self._waiting, key=lambda each: self._store.next_read(each.blocks[0])))
        self._run_ahead()

    def _run_ahead(self) -> None:
        most_bytes = self._store.capacity_bytes // _AHEAD_SHARE
        # A lack of room, or a failing disk, is raised where the slab is needed. It can be tried again from there.
        with contextlib.suppress(OutgrowError, OSError):
            while self._waiting and self._ahead_bytes < most_bytes:
                update = next(iter(self._waiting))
                self._submit(update)
                self._ahead[update] = nbytes = sum(block.page_bytes for block in update.blocks)
                self._ahead_bytes += nbytes

    def _submit(self, update: SlabUpdate) -> None:
        operands = [update.fetch_deferred()]
        update.mark(functools.partial(self._finish, update))
        run = functools.partial(_run_once, update.algorithm, operands, update.multiplier)
        weight, grad, *state = update.blocks
        self._jobs[update] = self._store.run_on_host(run, [weight, grad, *state])
        del self._waiting[update]
        grad.partner = weight.key  # as a rule it is freed when the weight is used, so it is not worth a write to disk

    def _finish(self, update: SlabUpdate) -> None:
        if update in self._waiting:
            self._submit(update)
        while update in self._ahead:  # those before it were passed over, as an embedding's rows may be
            self._ahead_bytes -= self._ahead.pop(next(iter(self._ahead)))
        self._run_ahead()
        error = self._jobs[update].exception()
        del self._jobs[update]
        update.unmark()
        # One cause may fail many updates. They must not stand in the way of loading a checkpoint.
        if error is not None and not self._has_failed:
            self._has_failed = True
            update.on_tear()
            raise error


def _run_once(algorithm: pieces.Algorithm, operands: list[pieces.Piece], multiplier: float) -> None:
    """Empties `operands`: their memory can only be moved or reused once no tensor refers to it."""
    with torch.inference_mode():  # in which they may have been fetched
        algorithm.update([operands.pop()], multiplier)
