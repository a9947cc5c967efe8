"""Runs PyTorch's operators on handles: in slabs where the operator allows it, else on the slabs that it reaches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import OpOverload

from outgrow.errors import OutgrowError
from outgrow.memory import Access
from outgrow.params.gradient import HALF, Gradient, Sum
from outgrow.params.handle import Handle, terms_of, whole_source
from outgrow.params.slabs import Slabs

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]

_FILLS = {aten.copy_, aten.fill_, aten.zero_, aten.uniform_, aten.normal_}
_LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.clone}
# These write to the running statistics without saying so in their schemas.
_ALSO_WRITTEN = {aten.native_batch_norm: ("running_mean", "running_var")}
_results_stored = ContextVar("results_stored", default=False)


@contextlib.contextmanager
def storing_results() -> Iterator[None]:
    """Within this, what is made in a handle's image goes to the store too. That is how any optimizer's state spills."""
    token = _results_stored.set(True)
    try:
        yield
    finally:
        _results_stored.reset(token)


def _map(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    return type(value)(_map(change, item) for item in value) if type(value) in (list, tuple) else value


def _call(func: OpOverload, args: Args, kwargs: Kwargs, change: Callable[[torch.Tensor], Any]) -> Any:
    return func(*_map(change, args), **{name: _map(change, value) for name, value in kwargs.items()})


def _tensors(values: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, values)
    return found


@functools.cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    also = _ALSO_WRITTEN.get(func.overloadpacket, ())
    arguments = enumerate(func._schema.arguments)
    return [(at, a.name) for at, a in arguments if (a.alias_info and a.alias_info.is_write) or a.name in also]


def _written(func: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(func)])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _has_master(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Handle) and tensor.source.exact is not tensor.source


def _view(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    numel = base.source.geometry.numel * base.source.dtype.itemsize // base.dtype.itemsize
    # A view is an inference tensor exactly when its base is one.
    with torch.inference_mode(base.is_inference()):
        meta = torch.empty(numel, dtype=base.dtype, device="meta")
        meta = base.signed(meta.as_strided(base.shape, base.stride(), base.storage_offset()))
        result = func(meta, *args[1:], **kwargs)
        return _map(lambda view: Handle(base.source, view), result)


def _whole(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    written = _written(func, args, kwargs)
    # A write to a 16-bit weight is done in fp32, on its master, and so equals the same write to the fp32 model.
    exact = any(map(_has_master, written))
    handles: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            writes = any(tensor is target for target in written)
            if not isinstance(tensor, Handle):
                return _widened(tensor) if exact and not writes else tensor
            source = tensor.source
            if exact and tensor.dtype == source.dtype:
                source = source.exact
            elif writes and _has_master(tensor):
                raise OutgrowError(f"{func} writes to a 16-bit weight viewed as {tensor.dtype}. Use copy_() instead.")
            indices = tensor.slab_indices()
            flat = stack.enter_context(source.joined(indices, Access.UPDATE if writes else Access.READ))
            plain = tensor.view_of(flat, indices[0])
            if not writes:
                return _widened(plain) if exact else plain
            handles[id(plain)] = tensor
            stack.callback(_check_unresized, func, plain, tensor)
            return plain

        return _map(lambda result: handles.get(id(result), result), _call(func, args, kwargs, fetch))


def _check_unresized(func: OpOverload, plain: torch.Tensor, handle: torch.Tensor) -> None:
    if plain.shape != handle.shape:
        _refuse_reshaping(func, (), {})


def _refuse_reshaping(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    raise OutgrowError(f"{func} changes the shape of a prepared tensor in place. Do that before og.prepare().")


def _in_slabs(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Operators in which each element of the result depends on the same element of the operands alone."""
    tensors, written = _tensors([args, list(kwargs.values())]), _written(func, args, kwargs)
    lead = whole_source(next(tensor for tensor in tensors if isinstance(tensor, Handle)))
    if lead is None or len(written) > 1 or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return _whole(func, args, kwargs)
    geometry = lead.geometry
    stores = _results_stored.get() and len(func._schema.returns) == 1
    sources = {id(t): s for t in tensors if (s := whole_source(t)) is not None and s.geometry == geometry}
    others = [tensor for tensor in tensors if id(tensor) not in sources]
    if (
        not (written or (stores and (len(geometry) > 1 or func.overloadpacket in _LIKE)))
        or any(isinstance(t, Handle) or t.layout != torch.strided for t in others)
        or any(tensor.shape != geometry.shape for tensor in written)
        or torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) != geometry.shape
    ):
        if not written:
            copies = 1 if len(geometry) == 1 else 1 + len(sources)
            nbytes = copies * geometry.numel * lead.dtype.itemsize
            lead.store.make_compute_room(nbytes, f"{func} on shape {geometry.shape}")
        return _whole(func, args, kwargs)
    target = written[0] if written else None
    exact = target is not None and _has_master(target)
    # Only these cannot fail once their operands are checked, so only they may give a slab up unread.
    overwrites = func in (aten.copy_.default, aten.zero_.default) and not any(
        tensor.is_meta or (tensor is not target and sources.get(id(tensor)) is lead) for tensor in tensors
    )
    result: Slabs | None = None
    for index in range(len(geometry)):
        with contextlib.ExitStack() as stack:

            def fetch(tensor: torch.Tensor, index: int = index, stack: contextlib.ExitStack = stack) -> torch.Tensor:
                if (source := sources.get(id(tensor))) is None:
                    part = geometry.part(index, tensor)
                    return _widened(part) if exact else part
                source = source.exact if exact else source
                if tensor is target:
                    access = Access.REPLACE if overwrites else Access.UPDATE
                    return geometry.shaped(index, stack.enter_context(source.edit(index, access)))
                slab = geometry.shaped(index, source.read(index))
                return _widened(slab) if exact else slab

            # The target comes last: if another operand cannot be fetched, it has not been touched.
            operands = {
                id(t): fetch(t) for t in sorted({id(t): t for t in tensors}.values(), key=lambda t: t is target)
            }
            value = _call(func, args, kwargs, lambda tensor, operands=operands: operands[id(tensor)])  # type: ignore[misc]
            if target is None:
                result = result or lead.state(geometry, value.dtype)
                with result.edit(index, Access.REPLACE) as flat:
                    geometry.shaped(index, flat).copy_(value)
    return target if result is None else Handle(result)


def _each(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach` operator, one position of its lists at a time, so that they are never all in memory."""
    results: list[Any] = []
    for at in range(len(args[0])):
        result = _whole(func, [a[at : at + 1] if isinstance(a, list | tuple) else a for a in args], kwargs)
        results.extend(result or ())
    return results if func._schema.returns else None


def _norm(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    source, order = whole_source(args[0]), args[1] if len(args) > 1 else 2
    if source is None or len(source.geometry) == 1 or len(args) > 2 or order == 0:
        return _whole(func, args, kwargs)
    norms = [func(source.read(index), order, **kwargs) for index in range(len(source.geometry))]
    return func(torch.stack(norms), order)


def _in_flight(tensor: Any) -> Slabs | None:
    source = whole_source(tensor)
    in_backward = torch._C._current_graph_task_id() != -1
    return source if in_backward and isinstance(source, Gradient) and source.in_flight else None


def _add(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Autograd's sum of the gradients from several uses of one weight."""
    like = _in_flight(args[0]) or _in_flight(args[1])
    alike = all(isinstance(a, torch.Tensor) and (a.shape, a.dtype) == (args[0].shape, args[0].dtype) for a in args)
    if like is None or kwargs or not alike or any(a.is_sparse or a.requires_grad for a in args):
        return _in_slabs(func, args, kwargs)
    return Handle(Gradient.promise(like, [*terms_of(args[0], like), *terms_of(args[1], like)]))


def _accumulate(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Autograd's `grad += new`."""
    gradient, new = whole_source(args[0]), args[1]
    if not isinstance(gradient, Sum) or kwargs or not isinstance(new, torch.Tensor):
        return _in_slabs(func, args, kwargs)
    if new.shape != args[0].shape or (isinstance(new, Handle) and new.source is gradient):
        return _in_slabs(func, args, kwargs)
    gradient.add(terms_of(new.to_dense() if new.is_sparse else new, gradient))
    return args[0]


def _zero(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(gradient := whole_source(args[0]), Sum):
        return _in_slabs(func, args, kwargs)
    gradient.clear()
    return args[0]


def _copy(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """16-bit values that a weight has already, such as its own from a moment ago, leave its master as it is."""
    source, values = whole_source(args[0]), args[1]
    if source is None or not _has_master(args[0]) or type(values) is not torch.Tensor or values.dtype != source.dtype:
        return _in_slabs(func, args, kwargs)
    values = values.expand(source.geometry.shape)
    for index, box in enumerate(source.geometry.boxes):
        given = values[box.slices()].to(source.store.device)
        changed = given != source.geometry.shaped(index, source.read(index))
        with source.exact.edit(index) as flat:
            master = source.geometry.shaped(index, flat)
            master.copy_(given.where(changed, master))
    return args[0]


@functools.cache
def _rule(func: OpOverload) -> Callable[[OpOverload, Args, Kwargs], Any]:
    special = {aten.add.Tensor: _add, aten.add_.Tensor: _accumulate, aten.zero_.default: _zero}
    special |= {aten.copy_.default: _copy, aten.linalg_vector_norm.default: _norm}
    if func in special:
        return special[func]
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        # Only inference mode lets these through whole, and whether they give a view is decided inside them.
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in func.tags:
        return _refuse_reshaping
    if func.is_view:
        return _view
    if torch.Tag.pointwise in func.tags or func.overloadpacket in _FILLS | _LIKE:
        return _in_slabs
    return _each if func.name().startswith("aten::_foreach_") and "Tensor" not in func._overloadname else _whole


Handle.run_operator = staticmethod(lambda func, args, kwargs: _rule(func)(func, args, kwargs))
