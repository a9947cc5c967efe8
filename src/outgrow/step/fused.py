"""The update rule for the optimizers that the native kernels run.

A parameter in the store is updated slab by slab. While the store spills, a slab's update is deferred to whoever next
touches the slab, as a rule the next forward pass, which has to read the weight anyway (`slab_updates.py`).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from outgrow.memory import MIB, DeviceStore, Store
from outgrow.optim import fused, pieces, state_dicts
from outgrow.optim.algorithms import family_of
from outgrow.optim.classes import runs_natively
from outgrow.optim.replay import RecordedStep
from outgrow.optim.state import (
    MASTER,
    STEP,
    GroupTensors,
    ParamGroup,
    advance_counters,
    counts_steps,
    groups_of,
    next_piece,
    next_step,
    step_counter,
)
from outgrow.parallel import Replicated, Sharded, local_part, shaped_like
from outgrow.params import Geometry, Handle, Slabs, Stored, stored_gradient, storing_results, whole_source
from outgrow.step import eight_bit
from outgrow.step.rounding import StochasticRounding
from outgrow.step.slab_updates import HostUpdates, SlabUpdate

_BATCH_BYTES = 32 * MIB


def _owned(slabs: Slabs) -> Stored:
    owned = slabs.owned
    assert isinstance(owned, Stored)
    return owned


class FusedStep:
    """An `UpdateRule` whose state has `torch.optim`'s names. That of a stored parameter is in handles."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, store: Store, rounding: StochasticRounding, on_tear: Callable[[], None]
    ) -> None:
        self._optimizer = optimizer
        self._store = store
        self._on_tear = on_tear
        self._rounding = rounding
        self._replay = RecordedStep(follow_edits=False)

    @functools.cached_property
    def _algorithm(self) -> pieces.Algorithm:
        return family_of(self._optimizer)

    def accepts(self, group: ParamGroup) -> bool:
        return runs_natively(self._optimizer, group)

    def update(self, groups: Sequence[ParamGroup], grad_multiplier: float) -> None:
        present = groups_of(groups, self._algorithm)
        on_host = not isinstance(self._store, DeviceStore)
        if not on_host or not self._replay.run(present, self._optimizer.state, grad_multiplier):
            self._update(present, grad_multiplier)

    @torch.no_grad()
    def _update(self, groups: Sequence[GroupTensors], multiplier: float) -> None:
        states = self._optimizer.state
        plain: list[pieces.Piece] = []
        updates: list[SlabUpdate] = []
        replicated: list[Replicated] = []
        for group in groups:
            for param, grad in zip(group.params, group.grads, strict=True):
                weight = whole_source(local_part(param))
                if weight is None:
                    if group.needed and not states.get(param):
                        arrays = len(group.needed - {STEP})
                        self._store.make_compute_room(arrays * param.nbytes, "The optimizer's state")
                    plain.append(next_piece(states, param, grad.to_dense(), group))
                    continue
                updates += self._slab_updates(param, weight, local_part(grad), group, multiplier)
                if isinstance(weight, Replicated):
                    replicated.append(weight)
        if isinstance(self._store, DeviceStore):
            self._run_on_device(self._store, plain, updates, multiplier)
        else:
            self._algorithm.update(plain, multiplier)
            self._run(updates, multiplier)
        if replicated:
            slabs = (parts for weight in replicated for parts in weight.slabs_to_exchange())
            replicated[0].replicas.exchange(slabs, "the updated weights")
        advance_counters(groups, states)

    def _slab_updates(
        self, param: torch.Tensor, weight: Slabs, grad: torch.Tensor, group: GroupTensors, multiplier: float
    ) -> list[SlabUpdate]:
        state = self._optimizer.state[param] if group.needed else {}
        step = next_step(state, group)
        arrays = self.stored_state(param, weight, state, group.settings)
        gradient = whole_source(grad)
        if not isinstance(gradient, Sharded):
            gradient = stored_gradient(weight, grad)
        torch.autograd.graph.increment_version(param)
        first = SlabUpdate(
            self._algorithm, group.settings, step, multiplier, _owned(weight), _owned(gradient), arrays, self._on_tear
        )
        return [replace(first, index=index, noise=noise) for index, noise in enumerate(self._rounding.noises(weight))]

    def _run(self, updates: Sequence[SlabUpdate], multiplier: float) -> None:
        batch: list[pieces.Piece] = []
        nbytes = 0
        limit = min(_BATCH_BYTES, self._store.capacity_bytes // 16)
        for update in updates:
            if self._store.has_evicted and update.weight.pinned is None:
                update.defer()
                continue
            batch.append(update.fetch())
            nbytes += batch[-1].grad.numel() * update.grad.dtype.itemsize
            if nbytes > limit and self._store.disk is not None:
                self._algorithm.update(batch, multiplier)
                batch = []
                nbytes = 0
        self._algorithm.update(batch, multiplier)

    @staticmethod
    def _run_on_device(
        store: DeviceStore, batch: list[pieces.Piece], updates: Sequence[SlabUpdate], multiplier: float
    ) -> None:
        """The first slabs stay on the GPU, as many as fit: it then has work while the host begins on the rest."""
        if store.device_budget is not None:
            store.device_budget.end_profiling()
        room = store.update_room_bytes
        numel = sum(piece.param.numel() for piece in batch)

        def run() -> None:
            if (scratch_bytes := fused.scratch_bytes(numel)) > store.spare_bytes:
                store.make_compute_room(scratch_bytes, "The optimizer's update")
            fused.update(batch, multiplier, roomy=store.device_budget is None)
            batch.clear()

        on_host = []
        for update in updates:
            room -= update.extra_bytes
            if room < 0 and update.weight.pinned is None:
                on_host.append(update)
                continue
            batch.append(update.fetch())
            numel += batch[-1].param.numel()
            if store.device_budget is not None and 4 * numel > min(_BATCH_BYTES, room // 16):
                run()
                numel = 0
        if batch:
            run()
        HostUpdates(store).start(on_host)

    def stored_state(
        self, param: torch.Tensor, weight: Slabs, state: dict[str, Any], settings: pieces.Settings
    ) -> dict[str, Stored]:
        """Creates what `state` lacks, and moves into the store what was put there from outside."""
        if counts_steps(self._algorithm, settings):
            state.setdefault(STEP, step_counter(0))
        arrays = {}
        for name, spec in self._algorithm.state_specs(settings, pieces.QUANT_BLOCK, weight.dtype).items():
            given = state.get(name)
            source = None if given is None else whole_source(local_part(given))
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

    def saving(self, groups: Sequence[ParamGroup]) -> contextlib.AbstractContextManager[None]:
        return state_dicts.saving(self._optimizer, groups, eight_bit.decoded if self._store.spills else None)

    @contextlib.contextmanager
    def loading(self, groups: Sequence[ParamGroup]) -> Iterator[None]:
        with storing_results(), state_dicts.loading(self._optimizer, groups, self._encoded):
            yield

    def _encoded(
        self, param: torch.Tensor, moments: dict[str, Any], settings: pieces.Settings
    ) -> dict[str, Any] | None:
        """The 8-bit state of a stored parameter, made in the store from its saved `moments`."""
        if (weight := whole_source(param)) is None:
            return None
        state: dict[str, Any] = {}
        self.stored_state(param, weight, state, settings)
        eight_bit.encode(moments, state, self._algorithm, settings)
        return state

    @torch.no_grad()
    def adopt_state(self, groups: Sequence[ParamGroup]) -> None:
        for group in groups:
            for param in filter(self._optimizer.state.get, group["params"]):
                state = self._optimizer.state[param]
                if (weight := whole_source(local_part(param))) is not None:
                    state.pop(MASTER, None)
                    self.stored_state(param, weight, state, self._algorithm.settings(group))
                else:
                    state.update({name: state[name].to(param.device) for name in state.keys() - {STEP}})
