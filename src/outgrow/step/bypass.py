"""Keeps a step that goes past the prepared optimizer from giving other numbers.

The user's own optimizer forwards its calls to the prepared one. Any other optimizer may update a prepared model, since
`.grad` is the true gradient, unless it would miss the clipping, the check for overflow or the stochastic rounding.
Then it is refused.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outgrow import _torch
from outgrow.errors import OutgrowError
from outgrow.step.backward import model_of

_FORWARDED = ("step", "state_dict", "load_state_dict", "add_param_group")
_FORWARDING = "_outgrow_forwarding"


class Forwarding:
    """Sends the calls that `inner` would get wrong on a prepared model to `prepared`, until `remove()`."""

    def __init__(self, inner: torch.optim.Optimizer, prepared: Any) -> None:
        self.prepared = prepared
        self.paused = False
        ours: dict[str, Any] = {name: self._forwarder(name, getattr(inner, name)) for name in _FORWARDED}
        ours["step"]._wrapped_by_lr_sched = True  # the prepared step tells schedulers that it ran
        ours["_step_supports_amp_scaling"] = False  # or a GradScaler leaves its unscaling to the step
        ours[_FORWARDING] = self
        self._attributes = vars(inner)
        self._added = list(ours)
        self._replaced = {name: vars(inner)[name] for name in ours if name in vars(inner)}
        vars(inner).update(ours)

    def _forwarder(self, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (own if self.paused else getattr(self.prepared, name))(*args, **kwargs)

        return forward

    def remove(self) -> None:
        for name in self._added:
            del self._attributes[name]
        self._attributes.update(self._replaced)


def forwarding_of(optimizer: torch.optim.Optimizer) -> Forwarding | None:
    return vars(optimizer).get(_FORWARDING)


@contextlib.contextmanager
def own_methods(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside, the optimizer runs its own code again."""
    with contextlib.ExitStack() as stack:
        if (forwarding := forwarding_of(optimizer)) is not None:
            stack.callback(setattr, forwarding, "paused", forwarding.paused)
            forwarding.paused = True
        yield


def is_accumulating(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer` is Accelerate's wrapper, and would ignore `step()` and `zero_grad()` for this micro-batch."""
    return not getattr(vars(optimizer).get("gradient_state"), "sync_gradients", True)


class StepGuard:
    """A hook before every optimizer's step in the process. PyTorch holds it for as long as it has users."""

    def __init__(self) -> None:
        self._users = 0
        self._handle = register_optimizer_step_pre_hook(self)

    @classmethod
    def hold_for(cls, user: object) -> Callable[[], None]:
        """Keeps the guard installed until `user` dies, or the result is called."""
        guard = next((hook for hook in list(_torch.global_optimizer_pre_hooks.values()) if isinstance(hook, cls)), None)
        guard = guard or cls()
        guard._users += 1
        return weakref.finalize(user, guard._leave)

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._handle.remove()

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values()):
            return  # a wrapper, as the prepared optimizer is: what it wraps is checked when that steps
        for group in optimizer.param_groups:
            for param in group["params"]:
                model = model_of(param)
                if model is not None and not model.updating and param in model.guarded:
                    raise OutgrowError(
                        f"{type(optimizer).__name__}.step() would update a prepared model without its max_grad_norm, "
                        "its check for overflow or the rounding of master_bits=16. Call step() on the optimizer that "
                        "og.prepare() returned. For several optimizers, pass them all: og.prepare(model, [first, "
                        "second])."
                    )
