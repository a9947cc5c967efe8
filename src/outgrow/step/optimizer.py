"""The optimizer that `prepare` returns."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from outgrow._nested import map_tensors
from outgrow.errors import InputError, OutgrowError
from outgrow.optim import pieces
from outgrow.parallel.joined import exact_source
from outgrow.parallel.layouts import local_part
from outgrow.params import HALF, Gradient, Handle, Stored, whole_source
from outgrow.params.widened import Widened
from outgrow.planning.plans import Plan
from outgrow.precision.casts import refine
from outgrow.precision.scaler import Scale
from outgrow.step.backward import Accumulation, scale_gradients
from outgrow.step.fused import FusedStep
from outgrow.step.generic import GenericStep
from outgrow.step.norm import UsedGradients, sum_squares

MOST_HOPELESS_SKIPS = 20

_prepared: weakref.WeakValueDictionary[int, PreparedOptimizer] = weakref.WeakValueDictionary()


def prepared_from(optimizer: torch.optim.Optimizer) -> PreparedOptimizer | None:
    """`optimizer` if `prepare` returned it, or what `prepare` returned for it."""
    return optimizer if isinstance(optimizer, PreparedOptimizer) else _prepared.get(id(optimizer))


class _Skipped(Exception):
    """Unwinds an optimizer that is in the middle of its closure."""


def _shared(name: str) -> Any:
    return property(lambda self: getattr(self._inner, name), lambda self, value: setattr(self._inner, name, value))


class PreparedOptimizer(torch.optim.Optimizer):
    """Shares its groups and state with the user's optimizer, so a scheduler on either one steers both."""

    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        model: nn.Module,
        scope: Any,  # SHIM: the engine's forward context, until it calls prepare_optimizers
        plan: Plan,
        scale: Scale,
        max_grad_norm: float | None,
    ) -> None:
        self._inner, self._scope, self._scale, self._max_grad_norm = inner, scope, scale, max_grad_norm
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._hopeless_skips, self._clip = 0, 1.0
        self.plan = plan
        self.grad_norm: float | None = None
        self.skipped = False
        # The base class sets up its hooks here as it does in __init__, without emptying the groups.
        torch.optim.Optimizer.__setstate__(self, {})
        self._rule: FusedStep | GenericStep = GenericStep(inner, scope.store, scope.team)
        if (algorithm := pieces.algorithm_for(inner)) is not None:
            self._rule = FusedStep(inner, algorithm, scope.store)
            # Its step() is never called, so its hooks become ours.
            self._optimizer_step_pre_hooks = inner._optimizer_step_pre_hooks
            self._optimizer_step_post_hooks = inner._optimizer_step_post_hooks
        self._rule.adopt_state()
        names, stepped = self._names, functools.partial(parameters_of, inner)
        self._accumulation = Accumulation(lambda: [*names, *stepped()], stepped, scale, shared=bool(scope.team))
        self._team, self._model = scope.team, weakref.ref(model)
        self._reducer = scope.team.reducer if scope.team else None
        if self._reducer is not None:
            self._reducer.weights = self._accumulation
        self._enrol()
        self._used = UsedGradients([])
        _prepared[id(inner)] = self

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """PyTorch's wrapper around `step` costs a small model 5% of its time, so it runs only for those who watch."""
        watched = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: PreparedOptimizer, *args: Any, **kwargs: Any) -> Any:
            hooks = (self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks)
            everywhere = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
            watching = any(hooks) or any(everywhere) or torch._C._autograd._profiler_enabled()
            return (watched if watching else func)(self, *args, **kwargs)

        return step

    def _enrol(self) -> None:
        if self._reducer is not None:
            self._reducer.enrol((name, param) for param, name in self._names.items())
            self._reducer.enrol(("a tensor outside the model", param) for param in parameters_of(self._inner))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __getstate__(self) -> dict[str, Any]:
        raise OutgrowError("A prepared optimizer cannot be copied or pickled. Save its state_dict().")

    def __repr__(self) -> str:
        return f"Prepared{self._inner!r}"

    @property
    def loss_scale(self) -> float:
        return self._scale.value

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self._inner

    @property
    def scale_state(self) -> list[Any] | None:
        """What a dynamic loss scale goes on from. One that is fixed has none, and takes none."""
        scale = self._scale
        return [scale.value, scale.good_steps, scale.overflows] if scale.rules.dynamic else None

    @scale_state.setter
    def scale_state(self, state: list[Any] | None) -> None:
        if state is not None and self._scale.rules.dynamic:
            self._scale.value, self._scale.good_steps, self._scale.overflows = state

    def has_unused_gradients(self) -> bool:
        """Whether a backward pass since the last step has left anything for the next."""
        params = [param for param in parameters_of(self._inner) if param.grad is not None]
        return bool(params and self._reducer._calls) if self._reducer else self._used.leaves_any(params)

    def complete_stored_state(self, param: torch.Tensor, state: dict[str, Any], settings: pieces.Settings) -> bool:
        """Adds blank state in the store to `state`, if that is where `param` is."""
        assert isinstance(self._rule, FusedStep)
        if (weight := whole_source(local_part(param))) is not None:
            self._rule._stored_state(param, weight, state, settings)
        return weight is not None

    def backward(
        self, loss: torch.Tensor, weight: float | torch.Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Scales and back-propagates. Calls add up; with `weight`, the step uses their weighted mean."""
        if weight is not None:
            weight = float(weight)
            if not 0 <= weight < math.inf:
                raise InputError(f"optimizer.backward(): got weight={weight}. Pass a finite number, 0 or more.")
        self._accumulation.backward(loss, weight, retain_graph)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, reducer = None, self._reducer

        def evaluate() -> Any:
            nonlocal loss
            if closure is not None:
                if reducer is not None:
                    reducer.hide_average()
                with torch.enable_grad():
                    loss = closure()
                if reducer is not None and loss is not None:
                    loss = reducer.average_loss(loss)
            self._clip = multiplier = self._check_gradients()
            if isinstance(self._rule, FusedStep):
                self._rule.update(multiplier)
            elif multiplier != 1:
                scale_gradients(parameters_of(self._inner), multiplier)
            return loss

        try:
            with reducer.stepping() if reducer else contextlib.nullcontext():
                if isinstance(self._rule, FusedStep):
                    evaluate()
                elif closure is not None:
                    loss = self._rule.step(evaluate)
                else:
                    evaluate()
                    self._rule.step(None)
                    if self._clip != 1:  # `.grad` stays unclipped, as it does for the native kernels
                        scale_gradients(parameters_of(self._inner), 1 / self._clip)
        except _Skipped:
            self._after_overflow()
        else:
            self.skipped, self._hopeless_skips = False, 0
            self._scale.after_good_step()
        if self._team is not None and (model := self._model()) is not None:
            self._team.keep_first_ranks_buffers(model)
        self._accumulation.reset()
        self._inner._opt_called = self._scope.stepped = True  # type: ignore[attr-defined]
        getattr(self._scope, "after_step", lambda: None)()  # SHIM
        if reducer is None:
            self._used = UsedGradients(parameters_of(self._inner))
        for budget in self._scope.store.budgets:
            budget.end_survey()
        return loss

    def _check_gradients(self) -> float:
        """Sets `grad_norm`, and returns the factor that clips."""
        if self._reducer is not None:
            self._reducer.show_average(hyperparameters(self._inner))
        add_up = self._reducer.sum_squares if self._reducer else sum_squares
        self._squares = squares = add_up(parameters_of(self._inner))
        self.grad_norm = math.sqrt(sum(total for _, total in squares))
        if not math.isfinite(self.grad_norm):
            raise _Skipped
        return 1.0 if self._max_grad_norm is None else min(1.0, self._max_grad_norm / (self.grad_norm + 1e-6))

    def _after_overflow(self) -> None:
        applied = self._accumulation.applied
        self.skipped = True
        self._hopeless_skips += not applied.can_back_off
        applied.after_overflow()
        if self._hopeless_skips >= MOST_HOPELESS_SKIPS:
            bad = {param for param, total in self._squares if not math.isfinite(total)}
            name = next((name for param, name in self._names.items() if param in bad), "a tensor outside the model")
            raise OutgrowError(
                f"{self._hopeless_skips} steps in a row were skipped because gradients were not finite at a loss scale "
                f"of {applied.value:g}, first in {name}. Check the data and the loss, lower the learning rate or the "
                "scale, or use precision='bf16' or 'fp32'."
            )

    def release(self) -> None:
        """Hands the state back to the user's optimizer, in plain tensors."""
        for state in self._inner.state.values():
            state.update(map_tensors(lambda tensor: tensor.clone() if isinstance(tensor, Handle) else tensor, state))
        del _prepared[id(self._inner)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._accumulation.reset()
        for param in parameters_of(self._inner):
            if (grad := param.grad) is not None and not set_to_none:
                source = whole_source(grad)
                if isinstance(source, Gradient):  # a deferred update may still need the old one
                    param.grad = Handle(source.blank_twin(source.key))
                else:
                    param.grad = grad.detach().zero_()
            else:
                param.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        known = {*self._names, *parameters_of(self._inner)}
        self._inner.add_param_group(param_group)
        if self._team is not None:
            self._team.take_first_ranks((p for p in parameters_of(self._inner) if p not in known), "a new group")
        self._enrol()
        for param in self.param_groups[-1]["params"]:
            if isinstance(frozen := whole_source(local_part(param)), Widened):
                frozen.widen()  # a weight that trains needs all 32 bits
            if (weight := whole_source(local_part(param))) is not None and weight.exact is weight:
                kept = weight.owned if weight.collective else weight
                if isinstance(kept, Stored) and kept.dtype in HALF:
                    values = Stored(kept.store, kept.geometry, kept.dtype, "other")
                    values.fill_from(kept)
                    kept.add_master()
                    kept.exact.fill_from(values)

    def state_dict(self) -> dict[str, Any]:
        """In the form that the user's optimizer saves. Stored tensors are handles, which pickle as plain ones."""
        saved, parameters = self._rule.state_dict(), parameters_of(self._inner)
        masters = {at: exact_source(param) for at, param in enumerate(parameters) if param.dtype in HALF}
        if any(masters.values()):
            saved["masters"] = {at: Handle(master) for at, master in masters.items() if master is not None}
        if self.scale_state is not None:
            saved["loss_scale"] = self.scale_state
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model first: a saved master counts only where it still rounds to the weight."""
        self._rule.load_state_dict({key: state_dict[key] for key in state_dict.keys() - {"masters", "loss_scale"}})
        for at, param in enumerate(parameters_of(self._inner)):
            saved = state_dict.get("masters", {}).get(at, state_dict["state"].get(at, {}).get("master"))
            if saved is not None and param.dtype in HALF and (master := exact_source(param)) is not None:
                refine(master, saved, param.dtype)
        self.scale_state = state_dict.get("loss_scale")


def hyperparameters(optimizer: torch.optim.Optimizer | None) -> str:
    """In a form that ranks can compare."""

    def shown(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [shown(item) for item in value]
        return (
            f"{float(value):.9g}"
            if isinstance(value, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
            else value
            if isinstance(value, int)
            else None
        )

    groups = optimizer.param_groups if optimizer else []
    kept = ({k: len(v) if k == "params" else shown(v) for k, v in g.items() if k != "param_names"} for g in groups)
    return "; ".join(", ".join(f"{k}={v}" for k, v in group.items() if v is not None) for group in kept)


def parameters_of(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]] if optimizer else []
