"""The step that the four optimizer classes share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from outgrow import _torch
from outgrow.errors import InputError
from outgrow.optim import distributed, state_dicts
from outgrow.optim.algorithms import family_of
from outgrow.optim.clipping import GradientCheck
from outgrow.optim.replay import RecordedStep
from outgrow.optim.state import advance_counters, groups_of, next_piece

# More than a prepared optimizer's: a loss scale of the caller's own may be on its way down, unknown to us.
MOST_SKIPS = 100


class NativeOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is one native pass over all parameters. A 16-bit parameter has an fp32 master.

    With `max_grad_norm`, a read-only pass first finds the global norm, and the update clips gradients as it reads them.
    After the step `grad_norm` is the norm before clipping, and `skipped` says whether a non-finite gradient cancelled
    the step. `state_bits=8`, which a parameter group may also set, keeps the moments in 8 bits.
    """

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
    def grad_norm(self) -> float | None:
        return self._check.grad_norm

    @property
    def skipped(self) -> bool:
        return self._check.skipped

    # These two are made on first use, because a copy or an unpickled optimizer does not run __init__.
    @functools.cached_property
    def _check(self) -> GradientCheck:
        return GradientCheck(MOST_SKIPS)

    @functools.cached_property
    def _replay(self) -> RecordedStep:
        return RecordedStep(follow_edits=True)

    @property
    def _call(self) -> str:
        return f"og.optim.{type(self).__name__}()"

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
            family_of(self).settings(options)
        super().add_param_group(param_group)

    @_torch.disable_dynamo  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        groups = groups_of(self.param_groups, family_of(self))
        multiplier = 1.0
        self._check.skipped = False
        if self.max_grad_norm is not None:
            squares = distributed.sum_squares([grad for group in groups for grad in group.grads])
            multiplier = self._check.grad_multiplier(squares, self.max_grad_norm)
            if self._check.skipped:
                params = [param for group in groups for param in group.params]
                return self._check.count_skip(lambda at: self._name_of(params[at]))
        if self._replay.run(groups, self.state, multiplier):
            return
        pieces = [
            next_piece(self.state, param, grad, group)
            for group in groups
            for param, grad in zip(group.params, group.grads, strict=True)
        ]
        distributed.update(pieces, multiplier, follow_edits=True)
        advance_counters(groups, self.state)

    def _name_of(self, culprit: Tensor) -> str:
        name = next(
            repr(group["param_names"][index]) if "param_names" in group else f"{index} of group {number}"
            for number, group in enumerate(self.param_groups)
            for index, param in enumerate(group["params"])
            if param is culprit
        )
        return f"parameter {name} with shape {tuple(culprit.shape)}"

    def state_dict(self) -> dict[str, Any]:
        """What the `torch.optim` namesake would save, with moments in fp32, and the masters under "master"."""
        with state_dicts.saving(self, self.param_groups):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's state dict or its `torch.optim` namesake's. `state_bits` stays as it is here."""
        with state_dicts.loading(self, self.param_groups):
            super().load_state_dict(state_dict)
