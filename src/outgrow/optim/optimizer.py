"""The step that the four optimizer classes share."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from outgrow.errors import InputError, OutgrowError
from outgrow.kernels.masters import master_dtype
from outgrow.kernels.rules import Piece
from outgrow.optim import distributed, state_dicts
from outgrow.optim.algorithms import Algorithm, Settings, family_of
from outgrow.optim.replay import Repeater
from outgrow.optim.state import MASTER, STEP, Group, advance_counters, complete_state, groups_of

MAX_SKIPS = 100
"""So many skipped steps in a row end in an error."""


class NativeOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is one native pass over all parameters. A 16-bit parameter has an fp32 master.

    With `max_grad_norm`, a read-only pass first finds the global norm, and the update clips gradients as it reads them.
    After the step `grad_norm` is the norm before clipping, and `skipped` says whether a non-finite gradient cancelled
    the step. `state_bits=8`, which a parameter group may also set, keeps the moments in 8 bits.
    """

    max_grad_norm: float | None
    grad_norm: float | None = None
    _skips_in_a_row = 0

    def __init__(
        self,
        namesake: Callable[..., torch.optim.Optimizer],
        params: ParamsT,
        options: dict[str, Any],
        max_grad_norm: float | None,
        state_bits: int,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"{self._call}: got max_grad_norm={max_grad_norm}. Pass a positive number, or None.")
        self.max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        # The namesake checks the options and supplies this PyTorch's defaults, but allocates no state for `params`.
        defaults = namesake([torch.zeros(1, device="cpu")], **options).defaults
        torch.optim.Optimizer.__init__(self, params, {**defaults, "state_bits": state_bits})

    @property
    def skipped(self) -> bool:
        return self._skips_in_a_row > 0

    @functools.cached_property
    def _repeater(self) -> Repeater:
        return Repeater()

    @property
    def _call(self) -> str:
        return f"og.optim.{type(self).__name__}()"

    @property
    def _algorithm(self) -> Algorithm:
        return family_of(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            options = self.defaults | param_group
            for option in ("differentiable", "capturable"):
                if options.get(option):
                    raise InputError(
                        f"{self._call}: {option}=True needs PyTorch's own step. Use the torch.optim class."
                    )
            self._algorithm.settings(options)
        super().add_param_group(param_group)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        algorithm = self._algorithm
        groups = groups_of(self, algorithm)
        multiplier = 1.0
        if self.max_grad_norm is not None:
            sums = distributed.sum_squares([grad for group in groups for grad in group.grads])
            self.grad_norm = math.sqrt(sum(sums))
            if not all(map(math.isfinite, sums)):
                params = [param for group in groups for param in group.params]
                return self._skip(next(p for p, total in zip(params, sums, strict=True) if not math.isfinite(total)))
            multiplier = min(1.0, self.max_grad_norm / (self.grad_norm + 1e-6))  # as clip_grad_norm_ has it
        self._skips_in_a_row = 0
        if self._repeater.repeat(groups, self.state, multiplier):
            return
        pieces = [self._piece(*pair, group) for group in groups for pair in zip(group.params, group.grads, strict=True)]
        call = distributed.update(pieces, multiplier, follow_edits=True)
        advance_counters(groups, self.state)
        self._repeater.remember(call, groups, self.state)

    def _piece(self, param: Tensor, grad: Tensor, group: Group) -> Piece:
        state = self.state.get(param) or {}
        # Without a count, SGD need only tell its first step from the rest.
        step = 2 if "momentum_buffer" in state else 1
        master_is_right = (state[MASTER].dtype if MASTER in state else None) is master_dtype(param.dtype)
        if not (master_is_right and state.keys() >= group.needed):
            state = self._complete_state(param, group.settings)
        if group.counted:
            step = int(state[STEP].item()) + 1
        return Piece(param, grad, state.get(MASTER), state, step, group.settings)

    def _complete_state(self, param: Tensor, settings: Settings) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        complete_state(state, param, self._algorithm, settings)
        return state

    def _skip(self, culprit: Tensor) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row < MAX_SKIPS:
            return
        name = next(
            repr(group["param_names"][index]) if "param_names" in group else f"{index} of group {number}"
            for number, group in enumerate(self.param_groups)
            for index, param in enumerate(group["params"])
            if param is culprit
        )
        raise OutgrowError(
            f"{self._call}: {self._skips_in_a_row} steps in a row were skipped for non-finite gradients, first "
            f"in parameter {name} with shape {tuple(culprit.shape)}. Check the data and the loss, or lower the rate."
        )

    def state_dict(self) -> dict[str, Any]:
        """What the `torch.optim` namesake would save, with moments in fp32, and the masters under "master"."""
        live = self.state
        self.state = defaultdict(dict, {**live, **state_dicts.export_all(self, self._algorithm)})
        try:
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's state dict or its `torch.optim` namesake's. `state_bits` stays as it is here."""
        imported: dict[Tensor, dict[str, Any]] = {}

        # PyTorch would round every tensor to its parameter's dtype, so the state travels past it.
        def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return state_dicts.import_all(self, self._algorithm, saved, imported)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(imported), prepend=True),
        ):
            super().load_state_dict(state_dict)
