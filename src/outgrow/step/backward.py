"""Backward passes with a loss scale or a weight. Neither ever shows in a `.grad`.

`optimizer.backward` multiplies the loss, and hooks the leaves of its graph for the length of the pass. A hook takes
the scale out of the gradient as it reaches its leaf. With weights, `.grad` is the weighted mean of the calls so far:
the hook gives the new gradient its share, and what was there is scaled down to the rest.

One loss may reach several prepared models, and leaves that belong to none, which are called *guests* here. A pass finds
them in its own graph, so it never touches a model that another thread trains.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from outgrow import _torch
from outgrow._nested import tensors_in
from outgrow.errors import InputError, OutgrowError
from outgrow.parallel import ParallelState, local_part, shaped_like
from outgrow.params import Gradient, Handle, whole_source
from outgrow.precision.scaler import Scale
from outgrow.step.gradients import is_zero, scale_gradients
from outgrow.tensor import DTensor, has_piece

_RUNNING = "outgrow.backward"


class Accumulation:
    """The backward calls that one optimizer's gradients hold, since its last step.

    On several ranks the gradients are the weighted sum, which the step divides by all ranks' weights.
    """

    def __init__(self, model: ModelBackward, stepped: Callable[[], list[Tensor]]) -> None:
        self.model = model
        self.stepped = stepped  # the optimizer's parameters
        self.reset()

    def reset(self) -> None:
        self.total_weight: float | None = None
        self.has_unweighted = False
        self.reached = False  # by a weighted call; known only where the model has several optimizers
        self.unused = False  # on several ranks: whether another optimizer has stepped on these calls first
        self.applied_scale = self.model.scale  # another model's, if the last pass was that one's
        self._watched: list[Tensor] = []
        self._witness: tuple[Tensor, int] | None = None  # a parameter, and the version of its gradient

    @property
    def pass_counts(self) -> bool:
        """False in a pass of weight 0, which only keeps the ranks in step."""
        return _running_weight() != (0,)

    def mean_share(self, weight: float | None) -> float:
        """The share that a call of `weight` has in the mean over this rank's calls."""
        if weight is None:
            return 1.0
        return weight and weight / ((self.total_weight or 0.0) + weight)

    def choose_witness(self) -> None:
        """Notes a gradient to watch for a `zero_grad()`: one of the optimizer's, unless no pass has reached those."""
        self._watched = self.stepped()
        if all(param.grad is None for param in self._watched):
            self._watched = [param for param, owner in self.model.owners.items() if owner is self]
        self._witness = next(((p, p.grad._version) for p in self._watched if p.grad is not None), None)

    def is_cleared(self) -> bool:
        """Whether the gradients hold no call. The model's `zero_grad()` does not tell us, so this looks."""
        if not (self.total_weight or self.has_unweighted):
            return True
        zeroed = False
        if self._witness is not None:
            param, version = self._witness
            zeroed = param.grad is not None and param.grad._version != version
        return all(param.grad is None or (zeroed and is_zero(param.grad)) for param in self._watched or self.stepped())


class _Claim(weakref.ref[Tensor]):
    """Leads from a parameter to its prepared model. Unlike an attribute, it is neither copied nor pickled with it."""

    model: ModelBackward


def model_of(param: Tensor) -> ModelBackward | None:
    return next((ref.model for ref in weakref.getweakrefs(param) if isinstance(ref, _Claim)), None)


class ModelBackward:
    """What the optimizers of one prepared model share: the loss scale, and every backward call."""

    def __init__(self, scale: Scale, parallel: ParallelState | None) -> None:
        self.scale = scale
        self.parallel = parallel
        self.accumulations: list[Accumulation] = []
        self.owners: dict[Tensor, Accumulation] = {}
        self.guarded: set[Tensor] = set()  # the parameters that no other optimizer may update
        self.updating = False  # whether a prepared optimizer is at work
        self.guests: dict[int, weakref.ref[Tensor]] = {}  # the other leaves that this step's weighted calls reached
        self._claims: list[_Claim] = []
        self._hooks: list[RemovableHandle] = []
        self._overflows: dict[Accumulation, bool] = {}  # of the optimizers that have stepped on the same passes

    @property
    def is_scaled(self) -> bool:
        return self.scale.value != 1 or self.scale.rules.dynamic

    def claim(self, params: Iterable[Tensor], owner: Accumulation) -> None:
        """Makes the gradients of `params` part of `owner`."""
        for param in params:
            if param not in self.owners:
                self._claims.append(_Claim(param))
                self._claims[-1].model = self
                if param.requires_grad and self.is_scaled:
                    refuse = functools.partial(_refuse_unscaled, self.scale)
                    self._hooks.append(param.register_post_accumulate_grad_hook(refuse))
            self.owners[param] = owner

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._claims.clear()
        self.owners.clear()
        self.guarded.clear()

    def backward(self, caller: Accumulation, loss: Tensor, weight: float | None, retain_graph: bool) -> None:
        """`optimizer.backward`, for the optimizer of `caller`. With no scale and no weight it is `loss.backward()`."""
        self._overflows.clear()
        self._check_weight(weight)
        if weight == 0 and self.parallel is None:  # a batch with nothing to learn from, whose mean loss is usually NaN
            for accumulation in self.accumulations:
                accumulation.total_weight = accumulation.total_weight or 0.0
            return
        multiplier = self.scale.value * (1.0 if self.parallel else caller.mean_share(weight))
        with contextlib.ExitStack() as stack:
            if multiplier != 1 or weight is not None:
                _Pass(stack, caller, weight, multiplier).begin(loss)
            if multiplier != 1:
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * multiplier
            stack.callback(_set_running_weight, _running_weight())
            _set_running_weight((weight,))
            loss.backward(retain_graph=retain_graph)

    def _check_weight(self, weight: float | None) -> None:
        if weight is not None or any(each.total_weight is not None for each in self.accumulations):
            self.notice_zero_grad()
        for each in self.accumulations:
            mixed = each.total_weight is not None if weight is None else each.has_unweighted
            if mixed:
                raise InputError("optimizer.backward(): pass weight= to all of a step's calls, or to none.")
        for each in self.accumulations:
            each.has_unweighted = weight is None

    def notice_zero_grad(self) -> None:
        """Forgets the weights of earlier calls whose gradients have been cleared behind the optimizer's back."""
        cleared = [each for each in self.accumulations if each.is_cleared()]
        # An optimizer that no call has reached has no gradients either, but its calls count while the others' do.
        if len(cleared) == len(self.accumulations) or any(each.reached for each in cleared):
            for each in cleared:
                if each.total_weight or each.has_unweighted:
                    each.reset()

    def note_unused(self, any_pass: bool) -> None:
        """Remembers for each optimizer what the reducer forgets at the first one's step."""
        for each in self.accumulations:
            each.unused |= any_pass

    def after_step(self, stepped: Accumulation, overflowed: bool) -> None:
        """Moves the loss scale, once for all optimizers that step on the same passes, and starts the next step."""
        if stepped in self._overflows:
            self._overflows.clear()
        if overflowed and not any(self._overflows.values()):
            stepped.applied_scale.after_overflow()
        elif not self._overflows:
            self.scale.after_good_step()
        self._overflows[stepped] = overflowed
        stepped.reset()
        if len(self.accumulations) > 1:
            # The calls of a GAN's discriminator are no part of the generator's mean.
            reached = [each.reached for each in self.accumulations]
            ranks = self.parallel.group.gather(reached, tag="the step") if self.parallel else [reached]
            for each, *anywhere in zip(self.accumulations, *ranks, strict=True):
                if not any(anywhere):
                    each.total_weight = None
                    each.has_unweighted = False


class _Pass:
    """The hooks of one backward pass whose loss is multiplied by `multiplier`. `stack` removes them."""

    def __init__(self, stack: contextlib.ExitStack, caller: Accumulation, weight: float | None, multiplier: float):
        self._stack = stack
        self._caller = caller
        self._weight = weight
        self._multiplier = multiplier
        self._guest_share = caller.mean_share(weight)
        self._hooked: set[Tensor] = set()

    def begin(self, loss: Tensor) -> None:
        model = self._caller.model
        if not self._caller.total_weight:  # the first call of a step
            model.guests.clear()
        earlier_guests = [leaf for guest in model.guests.values() if (leaf := guest()) is not None]
        self._hooked.update(model.owners)
        self._follow([loss])  # first, since it may refuse
        self._join(model)
        scale_gradients(earlier_guests, 1 - self._guest_share)

    def _follow(self, outputs: Iterable[Tensor], inputs: Collection[Tensor] = ()) -> None:
        """Hooks the leaves behind `outputs`, except `inputs`."""
        for node in _nodes(outputs):
            leaf = getattr(node, "variable", None)
            if leaf is None:
                if "run_function" in getattr(node, "__dict__", ()):
                    self._follow_checkpoint(node)
            elif leaf not in self._hooked and leaf not in inputs:
                if (model := model_of(leaf)) is None:
                    self._add_guest(leaf)
                else:
                    model.notice_zero_grad()
                    self._join(model)

    def _follow_checkpoint(self, node: Any) -> None:
        """A reentrant checkpoint has no graph until backward runs its function again."""
        function = node.run_function

        def run_and_follow(*args: Any) -> Any:
            outputs = function(*args)
            self._follow(tensors_in(outputs), set(tensors_in(args)))
            return outputs

        node.run_function = run_and_follow
        self._stack.callback(setattr, node, "run_function", function)

    def _join(self, model: ModelBackward) -> None:
        """Has all of a prepared model take part, since the graph may not show every parameter that it reaches."""
        weight = self._weight
        self._hooked.update(model.owners)
        for each in model.accumulations:
            params = [param for param, owner in model.owners.items() if owner is each and param.requires_grad]
            share = weight if model.parallel and weight is not None else each.mean_share(weight)
            if share != self._multiplier or len(model.accumulations) > 1:
                for param in params:
                    self._hook(param, share, each)
            each.applied_scale = self._caller.model.scale
            if weight is not None:
                if each.total_weight and model.parallel is None:
                    scale_gradients(params, each.total_weight / (each.total_weight + weight))
                each.total_weight = (each.total_weight or 0.0) + weight
                self._stack.callback(each.choose_witness)

    def _add_guest(self, leaf: Tensor) -> None:
        """Takes a leaf of no prepared model into the caller's mean."""
        model = self._caller.model
        if self._weight is not None:
            if model.parallel is not None and isinstance(leaf, torch.nn.Parameter):
                raise InputError(
                    f"optimizer.backward(): the loss reaches a parameter of shape {tuple(leaf.shape)} that was not "
                    "prepared, and weight= cannot average its gradient over the ranks. Prepare its module, add it to "
                    "the optimizer, or freeze it."
                )
            model.guests[id(leaf)] = weakref.ref(leaf)
        self._hooked.add(leaf)
        if self._guest_share != self._multiplier:
            self._hook(leaf, self._guest_share, None)

    def _hook(self, leaf: Tensor, share: float, owner: Accumulation | None) -> None:
        def give_share(grad: Tensor | None) -> Tensor | None:
            if owner is not None and self._weight is not None:
                owner.reached = True
            if grad is None or share == self._multiplier:
                return None
            return _times(grad, share / self._multiplier)

        handle = self._stack.enter_context(leaf.register_hook(give_share))
        # It goes ahead of the user's hooks, which then see the true gradient.
        hooks = leaf._backward_hooks
        assert hooks is not None
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)


def _times(grad: Tensor, factor: float) -> Tensor:
    # A distributed gradient may be a view with no piece of its own, which is never one of ours.
    source = None if isinstance(grad, DTensor) and not has_piece(grad) else whole_source(local_part(grad))
    if not (isinstance(source, Gradient) and source.in_flight):
        return grad * factor if factor else torch.zeros_like(grad)
    if not factor:
        # The pass runs only to keep the ranks in step, and computing a term may gather a weight.
        source.sum_squares()
    terms = [term.times(factor) for term in source.terms] if factor else []
    return shaped_like(grad, Handle(Gradient.lazy(source, terms)))


def _nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Every node of the autograd graph behind `outputs`, once."""
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(out).node for out in outputs if out.requires_grad]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _running_weight() -> tuple[float | None] | None:
    """The weight of the pass under way, in a tuple; None outside `optimizer.backward`."""
    return _torch.get_obj_in_tls(_RUNNING) if _torch.is_key_in_tls(_RUNNING) else None


def _set_running_weight(value: tuple[float | None] | None) -> None:
    """Autograd carries PyTorch's thread-local state to its own threads, as it does not Python's."""
    _torch.stash_obj_in_tls(_RUNNING, value)
    if value is None and _torch.remove_obj_from_tls:  # or the thread needs the GIL in order to end
        _torch.remove_obj_from_tls(_RUNNING)


def _refuse_unscaled(scale: Scale, param: Tensor) -> None:
    if scale.value != 1 and _running_weight() is None:
        raise OutgrowError(
            f"loss.backward() would skip the loss scale of {scale.value:g}, and small gradients would be lost. Call "
            "optimizer.backward(loss), or prepare with precision='bf16', which needs no scale."
        )
