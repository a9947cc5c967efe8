"""The optimizer that `prepare` returns.

A step averages the gradients over the ranks, finds their norm, and then either is skipped or hands each parameter
group to its update rule (`rules.py`), with the factor that clips.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import _torch
from outgrow._nested import map_tensors
from outgrow._torch import in_backward
from outgrow.errors import InputError, OutgrowError
from outgrow.memory import Store
from outgrow.optim.algorithms import Settings
from outgrow.optim.clipping import GradientCheck
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.optim.state import MASTER, ParamGroup
from outgrow.parallel import exact_source, local_part
from outgrow.params import HALF, Encoded, Handle, Stored, whole_source
from outgrow.planning.plans import Plan
from outgrow.precision.casts import refine
from outgrow.step.accumulate import Accumulator
from outgrow.step.backward import Accumulation, ModelBackward
from outgrow.step.bypass import Forwarding, StepGuard, forwarding_of, is_accumulating, own_methods
from outgrow.step.fused import FusedStep
from outgrow.step.generic import GenericStep, as_one_tensor, make_state_plain, on_masters
from outgrow.step.generic import parameters_of as parameters_of
from outgrow.step.gradients import UsedGradients, clear_gradients, scale_gradients, sum_squares
from outgrow.step.rounding import StochasticRounding, train_without_master
from outgrow.step.rules import UpdateRule, assign, rules_for

MOST_HOPELESS_SKIPS = 20
"""So many skipped steps in a row, at a loss scale that cannot go lower, end in an error."""
_OUTSIDE = "a tensor outside the model"
_OUR_KEYS = {"masters", "loss_scale", "rounding_step"}  # of a state dict
_STATE_DICT_HOOKS = {f"_optimizer_{load}state_dict_{when}_hooks" for load in ("", "load_") for when in ("pre", "post")}


def prepared_from(optimizer: torch.optim.Optimizer) -> PreparedOptimizer | None:
    """What `prepare` returned: `optimizer` itself, or for it, or for the one that Accelerate has wrapped in it."""
    if isinstance(optimizer, PreparedOptimizer):
        return optimizer
    if (forwarding := forwarding_of(optimizer)) is not None:
        return forwarding.prepared  # type: ignore[no-any-return]
    return prepared_from(vars(optimizer)["optimizer"]) if "gradient_state" in vars(optimizer) else None


class _Skipped(Exception):
    """Unwinds a step whose gradients are not finite, perhaps from the middle of its closure."""


def _shared(name: str) -> Any:
    return property(lambda self: getattr(self._inner, name), lambda self, value: setattr(self._inner, name, value))


class PreparedOptimizer(torch.optim.Optimizer):
    """Shares its groups and state with the user's optimizer, so a scheduler on either one steers both."""

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        model: nn.Module,
        backward: ModelBackward,
        store: Store,
        plan: Plan,
        max_grad_norm: float | None,
        after_step: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.finished_steps = 0
        """The steps since `prepare` that were made whole, or skipped."""
        self.torn = False
        """Whether an update raised half-way, so that weights and state belong to no one step."""
        self._inner = inner
        self._model = weakref.ref(model)
        self._names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        self._store = store
        self._after_step = after_step
        self._released = False
        self._max_grad_norm = max_grad_norm or (inner.max_grad_norm if isinstance(inner, NativeOptimizer) else None)
        self._check = GradientCheck(MOST_HOPELESS_SKIPS)
        self._used = UsedGradients([])
        self._rounds = plan.options.master_bits == 16
        self._rounding = StochasticRounding()
        # The base class sets up its hooks here as it does in __init__, without emptying the groups.
        torch.optim.Optimizer.__setstate__(self, {})

        on_tear = functools.partial(setattr, self, "torn", True)
        self._rules = rules_for(inner, store, backward.parallel, self._rounding, on_tear)
        self._adopt_state()
        if not any(isinstance(rule, GenericStep) for rule in self._assigned()):
            # Its step() is never called, so its hooks become ours.
            self._optimizer_step_pre_hooks = inner._optimizer_step_pre_hooks
            self._optimizer_step_post_hooks = inner._optimizer_step_post_hooks

        for name in _STATE_DICT_HOOKS & vars(inner).keys():  # it runs these for both of us
            vars(self)[name] = vars(inner)[name]

        self._backward = backward
        self._accumulator = Accumulator(store, plan, backward.parallel)
        self._parallel = backward.parallel
        self._reducer = backward.parallel.reducer if backward.parallel else None
        self._accumulation = Accumulation(backward, functools.partial(parameters_of, inner))
        backward.accumulations.append(self._accumulation)
        if len(backward.accumulations) == 1:  # the first also has the parameters that no optimizer updates
            self._claim(list(self._names))
        self._claim(parameters_of(inner))

        self._undo = contextlib.ExitStack()
        self._undo.callback(backward.close)
        self._undo.callback(Forwarding(inner, self).remove)
        if backward.is_scaled or self._rounds or self._max_grad_norm is not None:
            self._undo.callback(StepGuard.hold_for(self))

    def _claim(self, params: list[Tensor]) -> None:
        self._backward.claim(params, self._accumulation)
        if self._backward.is_scaled:
            self._backward.guarded.update(params)
        elif self._max_grad_norm is not None:
            self._backward.guarded.update(parameters_of(self._inner))
        self._backward.guarded.update(filter(_rounds_stochastically, params))
        if self._reducer is not None:
            self._reducer.enrol([(self._names.get(param, _OUTSIDE), param) for param in params], self._accumulation)

    def _assigned(self) -> dict[UpdateRule, list[ParamGroup]]:
        return assign(self._rules, self._inner.param_groups)

    def _adopt_state(self) -> None:
        for rule, groups in self._assigned().items():
            rule.adopt_state(groups)

    def _check_not_released(self) -> None:
        if self._released:
            raise OutgrowError(
                "og.release() has ended this prepared optimizer. Use the one that you built, which has its state, or "
                "pass that to og.prepare() again."
            )

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """PyTorch's wrapper around `step` costs a small model 5% of its time, so it runs only for those who watch."""
        watched = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: PreparedOptimizer, *args: Any, **kwargs: Any) -> Any:
            hooks = bool(self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks)
            for hook in _torch.global_optimizer_pre_hooks.values():
                hooks = hooks or not isinstance(hook, StepGuard)
            if hooks or _torch.global_optimizer_post_hooks or _torch.profiler_enabled():
                return watched(self, *args, **kwargs)
            return func(self, *args, **kwargs)

        return step

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __getstate__(self) -> dict[str, Any]:
        raise OutgrowError("A prepared optimizer cannot be copied or pickled. Save its state_dict().")

    def __repr__(self) -> str:
        return f"Prepared{self._inner!r}"

    @property
    def inner(self) -> torch.optim.Optimizer:
        self._check_not_released()
        return self._inner

    @property
    def grad_norm(self) -> float | None:
        return self._check.grad_norm

    @property
    def skipped(self) -> bool:
        return self._check.skipped

    @property
    def loss_scale(self) -> float:
        return self._backward.scale.value

    @property
    def scale_state(self) -> list[Any] | None:
        """What a dynamic loss scale goes on from. One that is fixed has none, and takes none."""
        scale = self._backward.scale
        return [scale.value, scale.good_steps, scale.overflows] if scale.rules.dynamic else None

    @scale_state.setter
    def scale_state(self, state: list[Any] | None) -> None:
        scale = self._backward.scale
        if state is not None and scale.rules.dynamic:
            scale.value, scale.good_steps, scale.overflows = state

    @property
    def rounding_step(self) -> int | None:
        """What the stochastic rounding of `master_bits=16` goes on from. With fp32 masters there is none."""
        return self._rounding.step if self._rounds else None

    @rounding_step.setter
    def rounding_step(self, step: int | None) -> None:
        self._rounding.step = step or 0

    def backward(self, loss: Tensor, weight: float | Tensor | None = None, *, retain_graph: bool = False) -> None:
        """Scales and back-propagates. Calls add up; with `weight`, the step uses their weighted mean."""
        self._check_not_released()
        if weight is not None:
            weight = float(weight)
            if not 0 <= weight < math.inf:
                raise InputError(f"optimizer.backward(): got weight={weight}. Pass a finite number, 0 or more.")
        self._backward.backward(self._accumulation, loss, weight, retain_graph)

    def accumulate(
        self, loss_fn: Callable[[Any], Tensor], batches: Iterable[Any], weights: Iterable[float | Tensor] | None = None
    ) -> list[float]:
        """`backward(loss_fn(batch), weight)` for each batch. Returns the losses.

        A model that spills, or that ZeRO stage 3 shards, is streamed once for all of them.
        """
        self._check_not_released()
        model = self._model()
        model = nn.Module() if model is None else model
        return self._accumulator.accumulate(model, self.backward, loss_fn, batches, weights)

    @_torch.disable_dynamo  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._check_not_released()
        if in_backward() and (self._parallel or self._backward.is_scaled or self._accumulation.total_weight):
            raise OutgrowError(
                "optimizer.step() ran inside a backward pass. With several ranks, a loss scale or weight=, the "
                "gradients are only final after it. Call step() once optimizer.backward() has returned."
            )
        if is_accumulating(self._inner):
            return None
        params = parameters_of(self._inner)
        self._backward.updating = True
        try:
            loss = self._update(params, closure)
        finally:
            self._backward.updating = False
        self._finish_step(params)
        return loss

    def _update(self, params: list[Tensor], closure: Callable[[], Any] | None) -> Any:
        loss = None

        def evaluate() -> float:
            """Runs the closure, if any, and returns the factor that clips."""
            nonlocal loss
            if closure is not None:
                loss = self._run_closure(closure)
            return self._check_gradients(params)

        def evaluate_and_clip() -> Any:
            scale_gradients(params, evaluate())
            return loss

        assigned = self._assigned()
        first_rule = next(iter(assigned), None)
        was_torn = self.torn
        with contextlib.suppress(_Skipped), self._reducer.stepping() if self._reducer else contextlib.nullcontext():
            if closure is not None and len(assigned) == 1 and isinstance(first_rule, GenericStep):
                self.torn = True
                loss = first_rule.update_with_closure(evaluate_and_clip)
            else:
                multiplier = evaluate()
                was_torn = self.torn  # the closure's forward pass runs the deferred updates
                self.torn = True
                for rule, groups in assigned.items():
                    rule.update(groups, multiplier)
            self._rounding.step += 1
        self.torn = was_torn
        return loss

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        if self._reducer is not None:
            self._reducer.hide_average()
        with torch.enable_grad():
            loss = closure()
        if self._reducer is not None and loss is not None:
            loss = self._reducer.average_loss(loss, self._accumulation)
        return loss

    def _check_gradients(self, params: list[Tensor]) -> float:
        """Sets `grad_norm`, and returns the factor that clips."""
        if self._reducer is None:
            squares = sum_squares(params)
        else:
            self._backward.note_unused(self._reducer._passes > 0)
            self._reducer.show_average(hyperparameters(self._inner), params)
            squares = [total for _, total in self._reducer.sum_squares(params)]
        multiplier = self._check.grad_multiplier(squares, self._max_grad_norm)
        if self._check.skipped:
            raise _Skipped
        return multiplier

    def _finish_step(self, params: list[Tensor]) -> None:
        scale = self._accumulation.applied_scale
        hopeless = self.skipped and not scale.can_back_off
        self._backward.after_step(self._accumulation, self.skipped)
        if self._parallel is None:
            self._used = UsedGradients(params)
        elif (model := self._model()) is not None:
            self._parallel.broadcast_buffers(model)
        self.finished_steps += 1
        vars(self._inner)["_opt_called"] = True  # or a scheduler on it warns
        self._after_step()
        if hopeless:
            advice = f" The loss scale is {scale.value:g}." if scale.value != 1 or scale.rules.dynamic else ""
            if self.plan.precision == "fp16":
                advice += " With precision='bf16' or 'fp32' gradients have more range."
            self._check.count_skip(lambda at: self._names.get(params[at], _OUTSIDE), advice)
        for budget in self._store.budgets:
            budget.end_profiling()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._check_not_released()
        if not is_accumulating(self._inner):
            self._accumulation.reset()
            clear_gradients(parameters_of(self._inner), set_to_none)

    def abandon_step(self) -> None:
        """Forgets the passes since the last step, also one that raised. Needs no other rank."""
        if self._reducer is not None:
            self._reducer.abandon()
        self.zero_grad()

    def has_unused_gradients(self) -> bool:
        """Whether a backward pass since the last step has left anything for the next."""
        params = [param for param in parameters_of(self._inner) if param.grad is not None]
        if self._reducer is None:
            return self._used.any_new(params)
        return bool(params) and (self._reducer._passes > 0 or self._accumulation.unused)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_not_released()
        with own_methods(self._inner):
            self._inner.add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        for other in self._backward.accumulations:
            if other is not self._accumulation and not set(other.stepped()).isdisjoint(params):
                self.param_groups.pop()
                raise InputError("add_param_group(): another of the model's optimizers has one of these parameters.")
        if self._parallel is not None:
            self._parallel.group.broadcast([p for p in params if p not in self._backward.owners], "a new group")
        for param in params:
            if self._rounds and param in self._names:
                train_without_master(param, self._names[param])
            _give_master(param)
        self._claim(params)

    def state_dict(self) -> dict[str, Any]:
        """In the form that the user's optimizer saves. Stored tensors are handles, which pickle as plain ones."""
        with on_masters(self.inner), contextlib.ExitStack() as stack:
            for rule, groups in self._assigned().items():
                stack.enter_context(rule.saving(groups))
            saved: dict[str, Any] = map_tensors(as_one_tensor, self._inner.state_dict())
        sources = {at: exact_source(p) for at, p in enumerate(parameters_of(self._inner)) if _may_have_master(p)}
        if masters := {at: Handle(source) for at, source in sources.items() if source is not None}:
            saved["masters"] = masters
        if self.scale_state is not None:
            saved["loss_scale"] = self.scale_state
        if self.rounding_step is not None:
            saved["rounding_step"] = self.rounding_step
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model first: a saved master counts only where it still rounds to the weight."""
        with on_masters(self.inner), contextlib.ExitStack() as stack:
            for rule, groups in self._assigned().items():
                stack.enter_context(rule.loading(groups))
            self._inner.load_state_dict({key: state_dict[key] for key in state_dict.keys() - _OUR_KEYS})
        self._adopt_state()
        for at, param in enumerate(parameters_of(self._inner)):
            saved = state_dict.get("masters", {}).get(at, state_dict["state"].get(at, {}).get(MASTER))
            if saved is not None and _may_have_master(param) and (master := exact_source(param)) is not None:
                refine(master, saved, param.dtype)
        self.scale_state = state_dict.get("loss_scale")
        self.rounding_step = state_dict.get("rounding_step")

    def complete_stored_state(self, param: Tensor, state: dict[str, Any], settings: Settings) -> bool:
        """Adds blank state in the store to `state`, if that is where `param` is."""
        if (weight := whole_source(local_part(param))) is not None:
            rule = next(rule for rule in self._rules if isinstance(rule, FusedStep))
            rule.stored_state(param, weight, state, settings)
        return weight is not None

    @torch.no_grad()
    def release(self) -> None:
        """Leaves the user's optimizer with its state in plain tensors, and ends this one. Every rank must call it."""
        inner = self.inner
        for param in parameters_of(inner):
            weight = whole_source(local_part(param))
            if weight is not None and isinstance(weight.owned, Stored):
                for index in list(weight.owned.deferred):
                    weight.owned.finish_update(index)
        make_state_plain(inner)
        self._undo.close()
        if self._reducer is not None:
            self._reducer.close()
        self._released = True


def _rounds_stochastically(param: Tensor) -> bool:
    weight = whole_source(local_part(param))
    return weight is not None and weight.rounds_stochastically


def _may_have_master(param: Tensor) -> bool:
    return param.dtype in HALF and not _rounds_stochastically(param)


def _give_master(param: Tensor) -> None:
    """Gives all 32 bits to a weight that was frozen in 16, and now trains."""
    weight = whole_source(local_part(param))
    if isinstance(weight, Encoded):
        weight.decode_for_good()
    if weight is None or weight.exact is not weight:
        return
    kept = weight.owned if weight.collective else weight
    if isinstance(kept, Stored) and kept.dtype in HALF:
        values = Stored(kept.store, kept.geometry, kept.dtype, "other")
        values.fill_from(kept)
        kept.add_master()
        kept.exact.fill_from(values)


def hyperparameters(optimizer: torch.optim.Optimizer | None) -> str:
    """The numbers in the optimizer's groups, in a form that ranks can compare."""

    def shown(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [shown(item) for item in value]
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
            return f"{float(value):.9g}"
        return value if isinstance(value, int) else None

    described = []
    for group in optimizer.param_groups if optimizer else []:
        values = {key: shown(value) for key, value in group.items() if key not in ("params", "param_names")}
        values = {"params": len(group["params"]), **values}
        described.append(", ".join(f"{key}={value}" for key, value in values.items() if value is not None))
    return "; ".join(described)
