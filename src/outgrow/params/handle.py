"""The tensor subclass that stands for data in the store."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
import torch

from outgrow import _torch
from outgrow._torch import DisableTorchFunctionSubclass
from outgrow.errors import OutgrowError
from outgrow.memory import Access
from outgrow.params.codecs import held_here
from outgrow.params.geometry import span
from outgrow.params.gradient import Gradient, LazyGrad, gradient_dtype, stored_gradient_dtype
from outgrow.params.slabs import Slabs, Stored


class Handle(torch.Tensor):
    """A strided view of `source`, with no memory of its own.

    Data is fetched in `__torch_dispatch__`, below autograd, so custom functions, hooks and version counters see an
    ordinary tensor. Two hooks do the work, and the modules that know how fill them in:

    - `functions` replaces calls above autograd, such as `F.linear`, by differentiable ones that work slab by slab.
    - `run_operator` (operators.py) runs every operator that gets below autograd.
    """

    source: Slabs
    functions: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}
    run_operator: ClassVar[Callable[[Any, Sequence[Any], dict[str, Any]], Any]]

    @staticmethod
    def __new__(cls: type[Handle], source: Slabs, view: torch.Tensor | None = None) -> Handle:
        """All of `source`, or the part of it that has the shape, strides, offset and dtype of `view`."""
        device = source.store.device
        if view is None:
            geometry = source.geometry
            handle = _torch.make_wrapper_subclass(
                cls, geometry.shape, geometry.stride, dtype=source.dtype, device=device
            )
        else:
            handle = _torch.make_wrapper_subclass(
                cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=device
            )
            _torch.set_conj(handle, view.is_conj())
            _torch.set_neg(handle, view.is_neg())
        handle.source = source
        return handle  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(cls, kind) and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented
        with DisableTorchFunctionSubclass():
            if replacement := cls.functions.get(func):
                result = replacement(*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(not issubclass(cls, kind) for kind in types):
            return NotImplemented
        with DisableTorchFunctionSubclass():
            return Handle.run_operator(func, args, kwargs or {})

    @property
    def is_whole(self) -> bool:
        """Whether this views all of its source, as that is laid out."""
        geometry = self.source.geometry
        return (
            self.shape == geometry.shape
            and self.dtype == self.source.dtype
            and not self.storage_offset()
            and not self.is_neg()
            and all(n == 1 or a == b for n, a, b in zip(geometry.shape, self.stride(), geometry.stride, strict=True))
        )

    def slab_indices(self) -> range:
        """The slabs that this view reaches."""
        if self.source.collective:  # another rank's view may reach other slabs
            return range(len(self.source.geometry))
        first, end = span(self)
        ratio = self.dtype.itemsize / self.source.dtype.itemsize  # not 1 for a view of the bits
        return self.source.geometry.covering(math.floor(first * ratio), math.ceil(end * ratio))

    def view_of(self, flat: torch.Tensor, first_slab: int) -> torch.Tensor:
        """This view, taken of the joined slabs from `first_slab` on."""
        skipped_bytes = self.source.geometry.bounds[first_slab] * self.source.dtype.itemsize
        if self.dtype != self.source.dtype:  # a view of the bits
            raw = flat.view(torch.uint8)
            flat = raw[: len(raw) - len(raw) % self.dtype.itemsize].view(self.dtype)
        offset = self.storage_offset() - skipped_bytes // self.dtype.itemsize if self.numel() else 0
        return self.signed(flat.as_strided(self.shape, self.stride(), flat.storage_offset() + offset))

    def signed(self, view: torch.Tensor) -> torch.Tensor:
        """`view`, conjugated or negated as this one is. PyTorch keeps that in a flag, not in the data."""
        view = view.conj() if self.is_conj() else view
        return view._neg_view() if self.is_neg() else view

    def fetched(self) -> torch.Tensor:
        """A plain tensor with this one's values, to read and drop."""
        indices = self.slab_indices()
        with self.source.joined(indices, Access.READ) as flat:
            return self.view_of(flat, indices[0])

    if not TYPE_CHECKING:

        @property
        def data(self):
            with DisableTorchFunctionSubclass(), torch.inference_mode(False):
                return Handle(self.source, self)

        @data.setter
        def data(self, value):
            with DisableTorchFunctionSubclass():
                _rebind(self, value)

        @property
        def grad(self):
            with DisableTorchFunctionSubclass():
                return torch.Tensor.grad.__get__(self)

        @grad.setter
        def grad(self, value):
            with DisableTorchFunctionSubclass():
                torch.Tensor.grad.__set__(self, _as_grad(self, value))

        @grad.deleter
        def grad(self):
            self.grad = None

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """A copy, marked read-only because a write to it could not reach the store."""
        array = self.fetched().clone().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        """Keeps the data in memory from now on, since nothing tells when the address is no longer used."""
        source = self.source
        if not isinstance(source, Stored) or len(source.geometry) > 1 or source.blocks[0].dtype != source.dtype:
            self.storage()
        return self.view_of(source.pin(), 0).data_ptr()

    def storage(self) -> NoReturn:
        raise OutgrowError(
            f"This tensor of shape {tuple(self.shape)} is kept in outgrow's store and has no memory of its own. To "
            "save the model use og.export(); for plain tensors use og.state_dict() or .clone()."
        )

    def share_memory_(self) -> NoReturn:
        self.storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.storage()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        # Printing never communicates, so one rank alone may do it, and never joins slabs.
        cheap = not self.source.collective and len(self.slab_indices()) == 1
        values = f"{self.fetched()}, " if cheap else ""
        return f"Handle({values}shape={tuple(self.shape)}, dtype={self.dtype}, requires_grad={self.requires_grad})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only tensors created explicitly by the user (graph leaves) support deepcopy.")
        source = self.source
        if id(source) not in memo:
            memo[id(source)] = _copy_of(source)
        twin = memo[id(self)] = Handle(memo[id(source)], self)
        twin.__dict__.update({key: copy.deepcopy(value, memo) for key, value in vars(self).items() if key != "source"})
        if isinstance(self, torch.nn.Parameter):
            make_trainable(twin)
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickler keeps every tensor until it ends, so a model that does not fit is refused here, by the budget.
        self.source.store.make_room(self.numel() * self.dtype.itemsize, "Pickling (og.export() streams instead)")
        if self.source.store.device_budget is None:
            values = self.detach().to(self.dtype, copy=True)  # clone() would give the master
        else:
            values = self._copy_in_ram()
        if isinstance(self, torch.nn.Parameter):
            values = torch.nn.Parameter(values, self.requires_grad)
        return values.__reduce_ex__(protocol)

    def _copy_in_ram(self) -> torch.Tensor:
        """Slab by slab where it can, since the GPU may not have room for all of it."""
        if not self.is_whole:
            return self.fetched().to("cpu", copy=True)
        geometry = self.source.geometry
        flat = torch.empty(geometry.numel, dtype=self.dtype, device="cpu")
        for index, part in enumerate(flat.split([box.numel for box in geometry.boxes])):
            part.copy_(self.source.read(index))
        return flat.as_strided(geometry.shape, geometry.stride)


def _copy_of(source: Slabs) -> Slabs:
    twin = source.empty_like()
    if twin.rounds_stochastically:  # a moving average needs all 32 bits, or its small steps round to nothing
        held_here(twin).rounding_seed = None
        held_here(twin).add_master()
    if twin.exact.collective and not twin.collective:
        # ZeRO stages 1 and 2 shard the master alone. The copy gets all of it, which a moving average reads.
        twin = Stored(source.store, source.geometry, source.dtype, "weights")
        twin.add_master()
    twin.exact.fill_from(source.exact)
    return twin


def whole_source(tensor: Any) -> Slabs | None:
    """The source of a handle that views all of it as it is laid out."""
    with DisableTorchFunctionSubclass():
        return tensor.source if isinstance(tensor, Handle) and tensor.is_whole else None


def terms_of(tensor: torch.Tensor, like: Slabs) -> Sequence[LazyGrad]:
    """`tensor` as terms of a gradient that is cut as `like` is."""
    source = whole_source(tensor)
    if source is None or source.geometry != like.geometry:
        return [LazyGrad.of_tensor(tensor, like.geometry)]
    return source.terms if isinstance(source, Gradient) else [LazyGrad.of_slabs(source)]


def make_trainable(parameter: torch.Tensor, undo: ExitStack | None = None) -> None:
    """Has the gradient that autograd computes for `parameter` kept in the store, until `undo` is closed."""
    if not parameter.is_floating_point():
        return
    requires_grad = parameter.requires_grad
    parameter.requires_grad_()  # or it could take no hook, and it may be unfrozen later
    hook = parameter.register_post_accumulate_grad_hook(_store_gradient)
    parameter.grad_dtype = gradient_dtype(parameter.dtype)
    parameter.requires_grad_(requires_grad)
    if undo is not None:
        undo.callback(hook.remove)


def _store_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = parameter.grad  # the setter of `Handle.grad` moves it into the store


def stored_gradient(source: Slabs, value: torch.Tensor) -> Gradient:
    """`value` as the gradient of `source`: itself if it is one already, else a copy in the store."""
    given = whole_source(value)
    if isinstance(given, Gradient) and not given.in_flight and given.geometry == source.geometry:
        return given
    gradient = Gradient(source.store, source.geometry, stored_gradient_dtype(source), (source.key, "grad"))
    gradient.add(terms_of(value.to_dense() if value.is_sparse else value, source))
    return gradient


def _as_grad(parameter: Handle, value: torch.Tensor | None) -> torch.Tensor | None:
    """What `parameter.grad = value` assigns: a handle to a stored gradient, wherever that can be."""
    # A gradient that is part of a graph has to stay the tensor that the graph knows.
    if value is None or value.requires_grad or value.is_sparse or value.shape != parameter.shape:
        return value
    given = whole_source(value)
    if given is not None and given.collective:
        return value
    if not (isinstance(parameter, torch.nn.Parameter) and parameter.is_whole):
        return value
    gradient = stored_gradient(parameter.source, value)
    return value if given is gradient else Handle(gradient)


def _rebind(handle: Handle, value: torch.Tensor) -> None:
    """`handle.data = value`. Earlier aliases keep the old values, as they do in PyTorch."""
    old = handle.source
    new = whole_source(value)
    if value.shape != handle.shape or not handle.is_whole:
        raise OutgrowError(
            f"Cannot set .data of a prepared tensor of shape {tuple(handle.shape)} to one of {tuple(value.shape)}. "
            "Change shapes before og.prepare(), and change values of a view with copy_()."
        )
    if vars(handle).get("stands_in"):  # for the parameter that owns the data, in an optimizer's hands
        handle.data.copy_(value.detach())
        return
    if new is None or _kind(new) != _kind(old):
        new = old.empty_like(old.key)
        Handle(new).copy_(value.detach())
    handle.source = new


def _kind(source: Slabs) -> tuple[object, ...]:
    precision = (source.dtype, source.exact.dtype, source.rounds_stochastically)
    return type(source), source.geometry, precision, source.owned.geometry


def _refuse_conversion(parameter: torch.Tensor, converted: torch.Tensor) -> bool:
    # Module.to() asks this first, and on a "no" would replace the parameter that the optimizer holds.
    if (parameter.dtype, parameter.device) != (converted.dtype, converted.device):
        raise OutgrowError(
            f"Cannot convert a prepared model to {converted.dtype} on {converted.device}. Pass precision= or device= "
            "to og.prepare(), or take the weights out with og.state_dict() or og.export()."
        )
    return True


Handle.functions[_torch.has_compatible_shallow_copy_type] = _refuse_conversion
