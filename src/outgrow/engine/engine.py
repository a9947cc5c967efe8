"""The one object that owns all that `prepare` installs on a model, and can undo it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from outgrow import system
from outgrow._nested import tensors_in
from outgrow.comm import Group, local_world_size
from outgrow.engine.base import BaseWeights
from outgrow.engine.convert import restore_model, whole_copy
from outgrow.errors import BudgetError
from outgrow.memory import MARGIN_BYTES, Store, format_size
from outgrow.parallel import ParallelState, exact_source
from outgrow.params import HALF
from outgrow.planning.plans import Plan
from outgrow.step.optimizer import PreparedOptimizer


class Engine:
    """One prepared model's plan, store, ranks and optimizers.

    Each step of `prepare` that installs something puts the call that removes it on `undo`. The engine lives as long as
    any module of the model does, so it keeps neither the model nor the optimizers alive.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, store: Store, group: Group, parallel: ParallelState | None
    ) -> None:
        self.model = weakref.ref(model)
        self.plan = plan
        self.store = store
        self.group = group
        self.parallel = parallel  # None on one rank
        self.base: BaseWeights | None = None  # with weights_in_place
        self.undo = ExitStack()
        self._optimizers: list[weakref.ref[PreparedOptimizer]] = []
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        self._original_device = next(devices, torch.device("cpu"))
        self._original_dtypes = {name: t.dtype for name, t in (*model.named_parameters(), *model.named_buffers())}

    @property
    def optimizers(self) -> list[PreparedOptimizer]:
        """Those of the prepared optimizers that are still in use."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    @optimizers.setter
    def optimizers(self, optimizers: Sequence[PreparedOptimizer]) -> None:
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]

    def check_release_fits(self, *, within_budget: bool) -> None:
        """Refuses unless RAM can hold the whole model, with its gradients and optimizer state, in plain tensors.

        `within_budget` is for a process whose budget stays, because another model is under it.
        """
        model = self.model()
        assert model is not None
        tensors: list[torch.Tensor] = list(model.parameters())
        tensors += [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        for optimizer in self.optimizers:
            tensors += tensors_in(list(optimizer.state.values()))
        stored = [tensor for tensor in tensors if exact_source(tensor) is not None]
        sizes = [tensor.numel() * max(tensor.dtype.itemsize, 4) for tensor in stored]
        # The store gives up each tensor's blocks as that tensor is copied out.
        needed_bytes = sum(sizes) + max(sizes, default=0) + MARGIN_BYTES
        room_bytes = system.available_bytes() // local_world_size() + self.store.usage("host")
        if needed_bytes > room_bytes:
            raise BudgetError(
                f"og.release(): in plain tensors the model takes {format_size(needed_bytes)}, and RAM has room for "
                f"{format_size(room_bytes)}. Keep it prepared, or write it to disk with og.export().",
                needed_bytes,
            )
        if within_budget:
            self.store.make_room(needed_bytes, "og.release(), while another model keeps the budget in force,")

    def release(self) -> None:
        """Leaves a plain model and plain optimizers, with the values that they have now. A collective."""
        model = self.model()
        assert model is not None
        reducer = self.parallel.reducer if self.parallel else None
        if reducer is not None:
            reducer.show_average()
        gradients = {p: whole_copy(p.grad) for p in model.parameters() if p.grad is not None}
        if reducer is not None:
            reducer.hide_average()
        for optimizer in self.optimizers:
            optimizer.release()
        for parameter in gradients:
            parameter.grad = None
        dtypes = self._original_dtypes
        if any(placement.trains for placement in self.plan.placements):  # 16 bits could not hold the masters
            dtypes = {name: torch.float32 if dtype in HALF else dtype for name, dtype in dtypes.items()}
        transposed = {p.name for p in self.plan.placements if p.codec is not None and p.codec.transposed}
        restore_model(model, self._original_device, dtypes, transposed)
        self.base = None
        self.undo.close()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient.to(parameter)
