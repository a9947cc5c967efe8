"""The tensor subclass, its differentiable conversions, and access to the memory of its piece."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor
from torch.autograd import Function

from outgrow import _torch, comm
from outgrow._torch import make_wrapper_subclass
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.tensor.move import move_to_new
from outgrow.tensor.spec import Spec, checked_layout, require_present
from outgrow.tensor.state import State, moved

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor as TorchDTensor

_DATA: Any = vars(_torch.TensorBase)["data"]
_REQUIRES_GRAD: Any = vars(_torch.TensorBase)["requires_grad"]


class DTensor(Tensor):
    """A tensor whose elements are spread over the ranks of a mesh. Build one with `distribute` or `from_local`.

    Every rank of the mesh must run the same operators on it in the same order.
    """

    _state: State
    _gradient_hook: GradientHook | None = None

    __torch_function__ = _torch.disabled_torch_function_impl
    # `outgrow.tensor.dispatch` supplies `__torch_dispatch__`.

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InputError("DTensor(): this class is not built directly. Use og.distribute or og.from_local.")

    @property
    def dist_layout(self) -> Layout:
        return self._state.spec.layout

    def to_local(self) -> Tensor:
        """This rank's piece. Its gradient is taken to be the same on ranks that hold the same piece."""
        spec = self._state.spec
        if not spec.is_regular:
            if self._state.parent is not None:
                return relaid(self, spec.in_layout(spec.layout)).to_local()
            self.redistribute_(spec.layout)
        return _unwrapped(self)

    def to_global(self) -> Tensor:
        """A plain copy of the whole tensor."""
        spec = self._state.spec
        require_present(spec, "to_global")
        return _unwrapped(relaid(self, spec.whole()))

    def redistribute(self, layout: Layout) -> DTensor:
        """A copy in another layout."""
        return relaid(self, self._state.spec.in_layout(checked_layout(layout, "redistribute")))

    def redistribute_(self, layout: Layout) -> Self:
        """Changes this tensor's layout, and its gradient's. Values, views and the autograd graph stay valid."""
        state = self._state
        target = state.spec.in_layout(checked_layout(layout, "redistribute_"))
        if target is state.spec:
            return self
        with torch.no_grad():
            if state.parent is None:
                self._state = state.relocate(target, move_to_new(state.read(), state.spec, target))
            else:
                self._state = state.derive(moved(state.spec, target))
        if self._gradient_hook is not None:
            self._gradient_hook.spec = target.summed()
        if self.is_leaf and isinstance(self.grad, DTensor):
            self.grad = relaid(self.grad, target.summed())
        return self

    def to_torch(self) -> TorchDTensor:
        """This tensor as PyTorch's own DTensor, sharing memory where that can express the layout."""
        from outgrow.tensor import interop

        require_present(self._state.spec, "to_torch")
        own = self.dist_layout
        # PyTorch splits a dim over several axes in the order of the mesh only.
        shard = {dim: sorted(axes, key=own.mesh.axes.index) for dim, axes in own.shard.items()}
        layout = Layout(own.mesh, shard, own.partial)
        x = self if layout == own else self.redistribute(layout)
        return interop.assemble(x.to_local(), x._state.spec)

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, DTensor):
            whole = Spec.of(value, self._state.spec.mesh)
            target = self._state.spec.cuts if value.shape == self.shape else whole.cuts
            value = cut_from(value.detach(), whole.placed(target))
        become(self, value)

    @property
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)  # type: ignore[no-any-return]

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _REQUIRES_GRAD.__set__(self, value)
        if value and self.is_leaf:
            guide_gradient(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        super().requires_grad_(requires_grad)
        if requires_grad and self.is_leaf:
            guide_gradient(self)
        return self

    def tolist(self) -> Any:
        return self.detach().to_global().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy of the whole: a write to it could not reach this tensor."""
        array = self.to_global().numpy(force=force)
        array.flags.writeable = False
        return array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        """Never communicates, so one rank alone may print."""
        spec, local = self._state.spec, self._state.resident()
        parts = [f"shape={spec.shape}", f"dtype={spec.dtype}", repr(spec.layout)]
        if self.requires_grad:
            parts.append(f"grad_fn=<{self.grad_fn.name()}>" if self.grad_fn else "requires_grad=True")
        shown = local is not None and spec.is_regular
        parts.append(f"on rank {comm.rank()}: {local if shown else 'assembled on demand'}")
        return f"DTensor({', '.join(parts)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> DTensor:
        if not self.is_leaf:
            raise RuntimeError("deepcopy(): as for plain tensors, only graph leaves can be copied. Detach it first.")
        state = self._state
        with torch.no_grad():
            if state.parent is None and type(state.local) is not Tensor:
                # The piece keeps its data elsewhere, perhaps with more bits than its dtype shows.
                result = wrap(State(state.spec, copy.deepcopy(state.local, memo)), self.device)
            else:
                result = relaid(self, state.spec)
        memo[id(self)] = result
        own = {name: value for name, value in vars(self).items() if name not in ("_state", "_gradient_hook")}
        vars(result).update(copy.deepcopy(own, memo))
        if not isinstance(self, torch.nn.Parameter):  # a plain parameter's copy has no gradient either
            result.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return result.requires_grad_(self.requires_grad)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(
            "a DTensor holds only this rank's piece, so it cannot be pickled, shared or walked as one block of "
            "memory. Use x.to_global() or x.to_local() instead."
        )

    __reduce_ex__ = __dlpack__ = share_memory_ = apply_ = map_ = map2_ = _refuse


def wrap(state: State, device: torch.device) -> DTensor:
    spec = state.spec
    x: DTensor = make_wrapper_subclass(DTensor, spec.shape, spec.stride, spec.offset, dtype=spec.dtype, device=device)
    x._state = state
    return x


def become(x: DTensor, other: DTensor) -> None:
    """Gives `x` the geometry and the data of `other`."""
    _DATA.__set__(x, other)
    x._state = other._state
    if x._gradient_hook is not None and x.is_leaf:
        x._gradient_hook.spec = other._state.spec.summed()


class GradientHook:
    """Makes a tensor's gradient arrive in the form of the tensor itself: under `spec`, or plain without one.

    It runs once all contributions have been added, so the terms from several consumers share one reduction.
    """

    __torch_unserializable__ = True

    def __init__(self, spec: Spec | None) -> None:
        self.spec = spec

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if self.spec is None:
            return grad.to_global() if isinstance(grad, DTensor) else grad
        return grad if grad is None or grad.is_sparse else _conformed(grad, self.spec)


_TO_PLAIN = GradientHook(None)


def guide_gradient(x: Tensor) -> None:
    """Installs the `GradientHook` of `x`, or of its base, where the gradients of its views meet."""
    base = x._base
    if base is not None and not x.is_leaf and base.requires_grad and base.numel() <= x.numel():
        x = base
    if not isinstance(x, DTensor):
        hook = _TO_PLAIN
    elif x._gradient_hook is None or not x.is_leaf:
        hook = x._gradient_hook = GradientHook(x._state.spec.summed())
    else:
        hook = x._gradient_hook
    hooks = x._backward_hooks or {}
    if not any(isinstance(other, GradientHook) for other in hooks.values()):
        handle = x.register_hook(hook)
        # The user's own hooks then see the finished gradient. PyTorch walks the underlying dict, in insertion order.
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)


def _conformed(grad: Tensor, spec: Spec) -> DTensor:
    if not isinstance(grad, DTensor):
        return cut_from(grad, Spec.of(grad, spec.mesh, spec.cuts, spec.partial))
    have = grad._state.spec
    placed = (have.mesh, have.cuts, have.partial) == (spec.mesh, spec.cuts, spec.partial)
    if placed and grad._state.resident() is not None:
        return grad
    return relaid(grad, have.placed(spec.cuts, spec.partial, spec.mesh))


def _is_shared(grad: Tensor) -> bool:
    """Whether autograd holds a gradient for more than the running backward step.

    A leaf takes over a gradient that nothing else refers to, and later adds to it in place. A new tensor on the memory
    of a shared one would pass for such a gradient.
    """
    return grad._use_count() > 1  # type: ignore[attr-defined, no-any-return]


class _Conversion(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convert: Callable[[], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return convert()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def converted(x: Tensor, convert: Callable[[], Tensor], back: Callable[[Tensor], Tensor]) -> Any:
    """`convert()`, tied to `x` in the autograd graph. `back` is made of conversions, so it is differentiable too."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Conversion.apply(x, convert, back)  # type: ignore[no-untyped-call]
    return convert()


def relaid(x: DTensor, target: Spec) -> DTensor:
    state, source, target = x._state, x._state.spec, target.dense()
    result: DTensor = converted(
        x,
        lambda: wrap(State(target, move_to_new(state.read(), source, target)), x.device),
        lambda grad: _conformed(grad, source.summed()),
    )
    return result


def cut_from(whole: Tensor, target: Spec) -> DTensor:
    """A copy of this rank's piece of a plain tensor, which is the same on all ranks."""
    source = target.whole()
    return relaid(wrapped(whole if source.present else whole.flatten()[:0].reshape(source.local_shape), source), target)


def wrapped(local: Tensor, spec: Spec) -> DTensor:
    def back(grad: Tensor) -> Tensor:
        placed = _conformed(grad, spec.summed())
        return _unwrapped(relaid(placed, placed._state.spec) if placed is grad and _is_shared(grad) else placed)

    def convert() -> Tensor:
        return wrap(State(spec.dense(), local.detach().resolve_conj().resolve_neg()), local.device)

    result: DTensor = converted(local, convert, back)
    return result


def _unwrapped(x: DTensor) -> Tensor:
    state, spec = x._state, x._state.spec.summed()

    def back(grad: Tensor) -> Tensor:
        if isinstance(grad, DTensor):
            return wrapped(grad.to_global(), spec)
        # The wrapper's strides are dense, so autograd would not notice a piece that is expanded or a slice.
        return wrapped(grad.clone() if _is_shared(grad) or _torch.debug_has_internal_overlap(grad) else grad, spec)

    result: Tensor = converted(x, state.exposed, back)
    return result


def has_piece(x: DTensor) -> bool:
    """Whether `piece(x)` can answer without moving anything."""
    return x._state.spec.is_regular and x._state.resident() is not None


def piece(x: DTensor) -> Tensor:
    """The memory that `x` owns on this rank, for a kernel to update in place."""
    local = x._state.resident() if x._state.spec.is_regular or x._state.parent is None else None
    if local is None:
        raise InputError("this DTensor is a view that is assembled on demand and has no memory to update. Clone it.")
    return local if x._state.spec.is_regular else piece(x.redistribute_(x.dist_layout))


def taken_apart(x: DTensor) -> tuple[DTensor, Tensor, Callable[[Tensor], DTensor]] | None:
    """For keeping `x` elsewhere: an alias with its version counter and no data, its piece, and the way back.

    None for a view that is assembled on demand, and for a piece that is kept elsewhere already.
    """
    spec, local, device = x._state.spec, x._state.resident(), x.device
    if type(local) is not Tensor:
        return None
    shell = x.detach()
    assert isinstance(shell, DTensor)
    shell._state = State(spec, None)
    return shell, local, lambda restored: wrap(State(spec, restored), device)
