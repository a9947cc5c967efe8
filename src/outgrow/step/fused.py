"""The step for the optimizers that the native kernels run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from outgrow._nested import map_tensors
from outgrow.memory import MIB, Access, DeviceStore, Store
from outgrow.optim import fused, pieces, state_dicts
from outgrow.optim.replay import Repeater
from outgrow.optim.state import STEP, Group, advance_counters, complete_state, counts_steps, groups_of, step_counter
from outgrow.parallel.joined import exact_source
from outgrow.parallel.layouts import local_part, shaped_like
from outgrow.parallel.shared import Replicated, Sharded
from outgrow.params import Geometry, Handle, Slabs, Stored, stored_gradient, storing_results, whole_source
from outgrow.step.generic import on_masters
from outgrow.tensor import DTensor

_BATCH_BYTES = 32 * MIB


@dataclass(eq=False)
class _Update:
    """One slab's update, with everything that it depends on captured at `step()`, so that it can run later."""

    algorithm: pieces.Algorithm
    settings: pieces.Settings
    step: int
    multiplier: float
    index: int
    weight: Stored
    grad: Stored
    state: dict[str, Stored]

    @property
    def _touched(self) -> list[Stored]:
        return [self.weight, self.grad, *self.state.values(), *filter(None, [self.weight.master])]

    def defer(self) -> None:
        """Leaves the update to whoever next touches its slab, as a rule the next forward pass.

        It then runs on the host, while a GPU is busy with the layers before.
        """
        for slabs in self._touched:
            if earlier := slabs.due.get(self.index):
                earlier()
        for slabs in self._touched:
            slabs.due[self.index] = self
        for slabs in self._touched[1:]:
            slabs.blocks[self.index].partner = self.weight.blocks[self.index].key

    def __call__(self) -> None:
        for slabs in self._touched:
            del slabs.due[self.index]
        try:
            piece = self.fetch(to_host=True)
        except BaseException:
            self.defer()
            raise
        self.algorithm.update([piece], self.multiplier)

    @property
    def extra_bytes(self) -> int:
        """What it needs beside the weight."""
        return sum(slabs.blocks[self.index].page_bytes for slabs in self._touched[1:])

    def fetch(self, *, to_host: bool = False) -> pieces.Piece:
        def slab(slabs: Stored, access: Access = Access.UPDATE) -> torch.Tensor:
            return slabs.geometry.shaped(self.index, slabs.fetch(self.index, access, to_host=to_host))

        master = None if self.weight.master is None else slab(self.weight.master)
        state = {name: slab(slabs) for name, slabs in self.state.items()}
        return pieces.Piece(slab(self.weight), slab(self.grad, Access.READ), master, state, self.step, self.settings)


def _owned(slabs: Slabs) -> Stored:
    owned = slabs.owned
    assert isinstance(owned, Stored)
    return owned


def _as_one_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return Handle(source) if isinstance(tensor, DTensor) and (source := exact_source(tensor)) else tensor


class FusedStep:
    """Keeps its state in the user's optimizer, under `torch.optim`'s names: handles for a stored parameter."""

    def __init__(self, optimizer: torch.optim.Optimizer, algorithm: pieces.Algorithm, store: Store) -> None:
        self._optimizer, self._algorithm, self._store = optimizer, algorithm, store
        self._repeater = Repeater()

    def update(self, multiplier: float) -> None:
        groups = groups_of(self._optimizer, self._algorithm)
        if not self._repeater.repeat(groups, self._optimizer.state, multiplier):
            self._update(groups, multiplier)

    @torch.no_grad()
    def _update(self, groups: Sequence[Group], multiplier: float) -> None:
        ready: list[pieces.Piece] = []
        updates: list[_Update] = []
        replicated: list[Replicated] = []
        for params, grads, settings, counted, needed in groups:
            names = self._algorithm.state_specs(settings, 0).keys()
            for param, grad in zip(params, grads, strict=True):
                state = self._optimizer.state[param] if names else {}
                complete = state.keys() >= needed
                step = 2 if complete else 1  # SGD only tells its first step from the rest
                if (weight := whole_source(local_part(param))) is not None:
                    arrays = self._stored_state(param, weight, state, settings)
                elif not complete:
                    self._store.make_compute_room(len(names) * param.nbytes, "The optimizer's state")
                    complete_state(state, param, self._algorithm, settings)
                if counted:
                    step = int(state[STEP].item()) + 1
                if weight is not None:
                    given = whole_source(local_part(grad))
                    gradient = given if isinstance(given, Sharded) else stored_gradient(weight, local_part(grad))
                    first = _Update(
                        self._algorithm, settings, step, multiplier, 0, _owned(weight), _owned(gradient), arrays
                    )
                    replicated += [weight] if isinstance(weight, Replicated) else []
                    updates.extend(replace(first, index=index) for index in range(len(weight.geometry)))
                    torch.autograd.graph.increment_version(param)
                else:
                    ready.append(pieces.Piece(param, grad.to_dense(), state.get("master"), state, step, settings))
        call = None
        if isinstance(self._store, DeviceStore):
            self._run_on_device(self._store, ready, updates, multiplier)
        else:
            call = self._algorithm.update(ready, multiplier)
            self._run(updates, multiplier)
        if replicated:
            slabs = (parts for weight in replicated for parts in weight.slabs_to_exchange())
            replicated[0].replicas.exchange(slabs, "the updated weights")
        advance_counters(groups, self._optimizer.state)
        self._repeater.remember(None if updates else call, groups, self._optimizer.state)

    def _run(self, updates: Sequence[_Update], multiplier: float) -> None:
        batch: list[pieces.Piece] = []
        nbytes, limit = 0, min(_BATCH_BYTES, self._store.capacity_bytes // 16)
        for update in updates:
            if self._store.has_evicted and update.weight.pinned is None:
                update.defer()
                continue
            batch.append(update.fetch())
            nbytes += batch[-1].grad.nbytes
            if nbytes > limit and self._store.disk is not None:
                self._algorithm.update(batch, multiplier)
                batch, nbytes = [], 0
        self._algorithm.update(batch, multiplier)

    @staticmethod
    def _run_on_device(
        store: DeviceStore, batch: list[pieces.Piece], updates: Sequence[_Update], multiplier: float
    ) -> None:
        """The first slabs stay on the GPU, as many as fit: it then has work while the host begins on the rest."""
        if store.device_budget is not None:
            store.device_budget.end_survey()
        room, numel = store.update_room_bytes, sum(piece.param.numel() for piece in batch)

        def run() -> None:
            store.make_compute_room(fused.scratch_bytes(numel), "The optimizer's update")
            fused.update(batch, multiplier)
            batch.clear()

        for update in updates:
            room -= update.extra_bytes
            if room < 0 and update.weight.pinned is None:
                update.defer()
                continue
            batch.append(update.fetch())
            numel += batch[-1].param.numel()
            if 4 * numel > min(_BATCH_BYTES, room // 16):
                run()
                numel = 0
        if batch:
            run()

    def _stored_state(
        self, param: torch.Tensor, weight: Slabs, state: dict[str, Any], settings: pieces.Settings
    ) -> dict[str, Stored]:
        """Creates what `state` lacks, and moves into the store what was put there from outside."""
        if counts_steps(self._algorithm, settings):
            state.setdefault(STEP, step_counter(0))
        arrays = {}
        for name, spec in self._algorithm.state_specs(settings, pieces.QUANT_BLOCK, weight.dtype).items():
            source = None if (given := state.get(name)) is None else whole_source(local_part(given))
            if source is None or source.key != (weight.key, name) or source.dtype != spec.dtype:
                geometry = self._state_geometry(weight.geometry, settings, name)
                source = weight.state(geometry, spec.dtype, (weight.key, name), spec.fill)
                fresh = shaped_like(param, Handle(source))
                state[name] = fresh if given is None else fresh.copy_(given)
            arrays[name] = _owned(source)
        return arrays

    def _state_geometry(self, geometry: Geometry, settings: pieces.Settings, name: str) -> Geometry:
        if settings.state_bits == 32:
            return geometry
        if self._algorithm.state_specs(settings, pieces.QUANT_BLOCK)[name].numel != pieces.QUANT_BLOCK:
            return Geometry.runs([self._algorithm.state_specs(settings, b.numel)[name].numel for b in geometry.boxes])
        # The blocks of 8-bit state follow the indices, not the weight's order in memory.
        return replace(geometry, stride=torch.empty(geometry.shape, device="meta").stride())

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._optimizer
        with on_masters(optimizer):
            live = optimizer.state
            optimizer.state = defaultdict(dict, {**live, **state_dicts.export_all(optimizer, self._algorithm)})
            try:
                return map_tensors(_as_one_tensor, torch.optim.Optimizer.state_dict(optimizer))  # type: ignore[no-any-return]
            finally:
                optimizer.state = live

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer, imported = self._optimizer, dict[torch.Tensor, dict[str, Any]]()
        with on_masters(optimizer), storing_results():
            rest = state_dicts.import_all(optimizer, self._algorithm, saved, imported)
            torch.optim.Optimizer.load_state_dict(optimizer, rest)
            optimizer.state.update(imported)
        self.adopt_state()

    @torch.no_grad()
    def adopt_state(self) -> None:
        """Puts state from before `prepare`, or from a state dict, where its parameter is."""
        for group in self._optimizer.param_groups:
            for param in group["params"]:
                if state := self._optimizer.state.get(param):
                    if (weight := whole_source(local_part(param))) is not None:
                        state.pop("master", None)
                        self._stored_state(param, weight, state, self._algorithm.settings(group))
                    else:
                        for name in state.keys() - {STEP}:
                            state[name] = state[name].to(param.device)
