"""Runs PyTorch's operators on handles. `_rule`, at the end, picks one of the ways for each operator.

A view gives another handle. An elementwise operator that writes to a handle goes slab by slab. Any other operator
gets plain tensors, joined from the slabs that its operands reach.

A 16-bit weight with a master stands for an fp32 weight. So a write to it is done in fp32 on the master. Outside the
model's forward and backward, where moving averages are made, its copies and elementwise results are fp32 too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from outgrow._torch import OpOverload, in_backward, pytree
from outgrow.errors import OutgrowError
from outgrow.memory import Access
from outgrow.params.gradient import HALF, Gradient, Sum
from outgrow.params.handle import Handle, terms_of, whole_source
from outgrow.params.slabs import Slabs

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]

_WIDE = (torch.float32, torch.float64)
_FILLS = {aten.copy_, aten.fill_, aten.zero_, aten.uniform_, aten.normal_}
_LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.clone}
# These write to the running statistics without saying so in their schemas.
_ALSO_WRITTEN = {aten.native_batch_norm: ("running_mean", "running_var")}
_results_stored = ContextVar("results_stored", default=False)
_in_16_bits = ContextVar("in_16_bits", default=False)


@contextlib.contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def storing_results() -> contextlib.AbstractContextManager[None]:
    """Within this, a new tensor in the shape of a handle is a handle too. That is how any optimizer's state spills."""
    return _switched_on(_results_stored)


def computing_in_16_bits() -> contextlib.AbstractContextManager[None]:
    """Around a model's forward, where a weight is read in its 16 bits, and not as its master."""
    return _switched_on(_in_16_bits)


def _call(func: OpOverload, args: Args, kwargs: Kwargs, change: Callable[[torch.Tensor], Any]) -> Any:
    args, kwargs = pytree.tree_map_only(torch.Tensor, change, (args, kwargs))
    return func(*args, **kwargs)


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.arg_tree_leaves(*values) if isinstance(leaf, torch.Tensor)]


@functools.cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    also = _ALSO_WRITTEN.get(func.overloadpacket, ())
    arguments = enumerate(func._schema.arguments)
    return [(at, a.name) for at, a in arguments if (a.alias_info and a.alias_info.is_write) or a.name in also]


def _written(func: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that the call writes to."""
    return _tensors(*[args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(func)])


def _upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _has_master(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Handle) and tensor.source.exact is not tensor.source


def _stands_for_master(tensor: Any) -> bool:
    """Whether `tensor` is a 16-bit weight with a master, outside its model's forward and backward."""
    return not _in_16_bits.get() and _has_master(tensor) and tensor.dtype == tensor.source.dtype and not in_backward()


def _as_master(tensor: torch.Tensor) -> torch.Tensor:
    """A weight that stands for its master, in fp32. Any other tensor as it is."""
    if not (isinstance(tensor, Handle) and _stands_for_master(tensor)):
        return tensor
    master = tensor.source.exact
    if master.collective and not tensor.source.collective:
        # ZeRO stages 1 and 2 shard the master alone, and one rank may read a weight without the others.
        return tensor.fetched().float()
    view = torch.empty(master.geometry.numel, dtype=master.dtype, device="meta")
    return Handle(master, view.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))


def _view(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    numel = base.source.geometry.numel * base.source.dtype.itemsize // base.dtype.itemsize
    # A view is an inference tensor exactly when its base is one.
    with torch.inference_mode(base.is_inference()):
        meta = torch.empty(numel, dtype=base.dtype, device="meta")
        meta = base.signed(meta.as_strided(base.shape, base.stride(), base.storage_offset()))
        result = func(meta, *args[1:], **kwargs)
        return pytree.tree_map_only(torch.Tensor, lambda view: Handle(base.source, view), result)


def _whole(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Any operator, on plain tensors that hold all that its operands reach."""
    written = _written(func, args, kwargs)
    if _reads_masters(_tensors(args, kwargs), written):
        return _call(func, args, kwargs, _as_master)
    exact = any(map(_has_master, written))
    handles: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            writes = any(tensor is target for target in written)
            if not isinstance(tensor, Handle):
                return _upcast(tensor) if exact and not writes else tensor
            source = tensor.source
            if exact and tensor.dtype == source.dtype:
                source = source.exact
            elif writes and _has_master(tensor):
                raise OutgrowError(f"{func} writes to a 16-bit weight viewed as {tensor.dtype}. Use copy_() instead.")
            indices = tensor.slab_indices()
            flat = stack.enter_context(source.joined(indices, Access.UPDATE if writes else Access.READ))
            plain = tensor.view_of(flat, indices[0])
            if not writes:
                return _upcast(plain) if exact else plain
            handles[id(plain)] = tensor
            stack.callback(_check_unresized, func, plain, tensor)
            return plain

        result = _call(func, args, kwargs, fetch)
        return pytree.tree_map(lambda item: handles.get(id(item), item), result) if handles else result


def _check_unresized(func: OpOverload, plain: torch.Tensor, handle: torch.Tensor) -> None:
    if plain.shape != handle.shape:
        _refuse_reshaping(func, (), {})


def _refuse_reshaping(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    raise OutgrowError(f"{func} changes the shape of a prepared tensor in place. Do that before og.prepare().")


def _elementwise(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Operators in which each element of the result depends on the same element of the operands alone."""
    tensors = _tensors(args, kwargs)
    written = _written(func, args, kwargs)
    # PyTorch's own functions count on the dtype of a clone.
    if _reads_masters(tensors, written, widens=func.overloadpacket not in _LIKE):
        return _call(func, args, kwargs, _as_master)
    first = whole_source(next(tensor for tensor in tensors if isinstance(tensor, Handle)))
    if first is None or len(written) > 1 or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return _whole(func, args, kwargs)
    geometry = first.geometry
    sources = {id(t): s for t in tensors if (s := whole_source(t)) is not None and s.geometry == geometry}
    others = [tensor for tensor in tensors if id(tensor) not in sources]
    stores_result = _results_stored.get() and len(func._schema.returns) == 1
    stores_result = stores_result and (len(geometry) > 1 or func.overloadpacket in _LIKE)
    if (
        (written or stores_result)
        and all(not isinstance(tensor, Handle) and tensor.layout == torch.strided for tensor in others)
        and all(tensor.shape == geometry.shape for tensor in written)
        and torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) == geometry.shape
    ):
        return _slab_by_slab(func, args, kwargs, sources, written[0] if written else None)
    if not written:
        joined_copies = len(sources) if len(geometry) > 1 else 0
        nbytes = (1 + joined_copies) * geometry.numel * first.dtype.itemsize
        first.store.make_compute_room(nbytes, f"{func} on shape {geometry.shape}")
    return _whole(func, args, kwargs)


def _reads_masters(tensors: list[torch.Tensor], written: list[torch.Tensor], *, widens: bool = False) -> bool:
    """Whether a call should get masters in place of weights: if they meet an fp32 tensor, or if it `widens` them."""
    if not any(map(_stands_for_master, tensors)) or any(tensor.dtype in HALF for tensor in written):
        return False  # a write to a master reads masters anyway
    if any(tensor.dtype in _WIDE and tensor.dim() for tensor in tensors):
        return True
    # Autograd's formulas count on the dtype of a result.
    return widens and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _slab_by_slab(
    func: OpOverload, args: Args, kwargs: Kwargs, sources: dict[int, Slabs], target: torch.Tensor | None
) -> torch.Tensor:
    """An elementwise operator that writes to `target`, or else to a new handle. `sources` is by each handle's id."""
    first = next(iter(sources.values()))
    geometry = first.geometry
    inputs = [tensor for tensor in _tensors(args, kwargs) if tensor is not target]
    exact = target is not None and _has_master(target)
    # Only these cannot fail once their operands are checked, so only they may give a slab up unread.
    overwrites = func in (aten.copy_.default, aten.zero_.default)
    overwrites = overwrites and not any(tensor.is_meta or sources.get(id(tensor)) is first for tensor in inputs)

    def read(index: int, tensor: torch.Tensor) -> torch.Tensor:
        if (source := sources.get(id(tensor))) is None:
            part = geometry.part(index, tensor)
        else:
            part = geometry.shaped(index, (source.exact if exact else source).read(index))
        return _upcast(part) if exact else part

    def run(index: int) -> Any:
        parts = {id(tensor): read(index, tensor) for tensor in inputs}
        with contextlib.ExitStack() as stack:
            # The target comes last: if another operand cannot be fetched, it has not been touched.
            if id(target) in sources:
                edit = sources[id(target)].exact.edit(index, Access.REPLACE if overwrites else Access.UPDATE)
                parts[id(target)] = geometry.shaped(index, stack.enter_context(edit))
            elif target is not None:
                parts[id(target)] = geometry.part(index, target)
            return _call(func, args, kwargs, lambda tensor: parts[id(tensor)])

    if target is not None:
        for index in range(len(geometry)):
            run(index)
        return target
    result = None
    for index in range(len(geometry)):
        values = run(index)
        result = result or first.state(geometry, values.dtype)
        with result.edit(index, Access.REPLACE) as flat:
            geometry.shaped(index, flat).copy_(values)
    assert result is not None
    return Handle(result)


def _convert(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A conversion to fp32 or more keeps all the bits that the weight has."""
    if kwargs.get("dtype") in _WIDE and _stands_for_master(args[0]):
        return _call(func, args, kwargs, _as_master)
    return _whole(func, args, kwargs)


def _foreach(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach` operator, one position of its lists at a time, so that they are never all in memory."""
    results: list[Any] = []
    for at in range(len(args[0])):
        own = [arg[at : at + 1] if isinstance(arg, list | tuple) else arg for arg in args]
        if _reads_masters(_tensors(own), _written(func, own, kwargs), widens=True):
            results.extend(_call(func, own, kwargs, _as_master) or ())
        else:
            results.extend(_whole(func, own, kwargs) or ())
    return results if func._schema.returns else None


def _norm(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """The norm of a whole tensor is the norm of its slabs' norms."""
    source = whole_source(args[0])
    order = args[1] if len(args) > 1 else 2
    if source is None or len(source.geometry) == 1 or len(args) > 2 or order == 0:
        return _whole(func, args, kwargs)
    norms = [func(source.read(index), order, **kwargs) for index in range(len(source.geometry))]
    return func(torch.stack(norms), order)


def _in_flight(tensor: Any) -> Slabs | None:
    source = whole_source(tensor)
    return source if in_backward() and isinstance(source, Gradient) and source.in_flight else None


def _add(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Autograd's sum of the gradients from several uses of one weight."""
    like = _in_flight(args[0]) or _in_flight(args[1])
    alike = all(isinstance(a, torch.Tensor) and (a.shape, a.dtype) == (args[0].shape, args[0].dtype) for a in args)
    if like is None or kwargs or not alike or any(a.is_sparse or a.requires_grad for a in args):
        return _elementwise(func, args, kwargs)
    for total, new in (args, args[::-1]):
        if isinstance(gradient := _in_flight(total), Gradient) and gradient.is_running_sum:
            gradient.add(terms_of(new, gradient))
            return Handle(gradient)
    return Handle(Gradient.lazy(like, [*terms_of(args[0], like), *terms_of(args[1], like)]))


def _accumulate(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Autograd's `grad += new`."""
    gradient = whole_source(args[0])
    new = args[1]
    if not isinstance(gradient, Sum) or kwargs or not isinstance(new, torch.Tensor):
        return _elementwise(func, args, kwargs)
    if new.shape != args[0].shape or (isinstance(new, Handle) and new.source is gradient):
        return _elementwise(func, args, kwargs)
    gradient.add(terms_of(new.to_dense() if new.is_sparse else new, gradient))
    return args[0]


def _zero(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(gradient := whole_source(args[0]), Sum):
        return _elementwise(func, args, kwargs)
    gradient.clear()
    return args[0]


def _copy(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """16-bit values that a weight has already, such as its own from a moment ago, leave its master as it is."""
    source = whole_source(args[0])
    values = args[1]
    if source is None or not _has_master(args[0]) or type(values) is not torch.Tensor or values.dtype != source.dtype:
        return _elementwise(func, args, kwargs)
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
    special = {
        aten.add.Tensor: _add,
        aten.add_.Tensor: _accumulate,
        aten.zero_.default: _zero,
        aten.copy_.default: _copy,
        aten._to_copy.default: _convert,
        aten.linalg_vector_norm.default: _norm,
    }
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
        return _elementwise
    return _foreach if func.name().startswith("aten::_foreach_") and "Tensor" not in func._overloadname else _whole


def _clone(input: torch.Tensor, **options: Any) -> Any:
    if not _stands_for_master(input):
        return NotImplemented
    return input.to(torch.float32, copy=True, memory_format=options.get("memory_format") or torch.preserve_format)


def _like(func: Callable[..., torch.Tensor], input: torch.Tensor, *args: Any, **options: Any) -> Any:
    if not _stands_for_master(input) or options.get("dtype") is not None:
        return NotImplemented
    return func(input, *args, **options | {"dtype": torch.float32})


def _cpu(input: torch.Tensor, **options: Any) -> Any:
    if not _stands_for_master(input) or input.is_cpu:
        return NotImplemented
    return input.to("cpu", torch.float32, **options)


Handle.run_operator = staticmethod(lambda func, args, kwargs: _rule(func)(func, args, kwargs))
Handle.functions[torch.Tensor.cpu] = _cpu
# A DTensor calls the operators themselves on its piece.
for _func in (torch.clone, torch.Tensor.clone, aten.clone.default):
    Handle.functions[_func] = _clone
for _func in (torch.zeros_like, torch.empty_like, aten.zeros_like.default, aten.empty_like.default):
    Handle.functions[_func] = functools.partial(_like, _func)
