"""Making distributed tensors, and running functions on their pieces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.tensor.dtensor import DTensor, converted, cut_from, wrapped
from outgrow.tensor.exchange import scatter
from outgrow.tensor.move import communicator, members, move
from outgrow.tensor.spec import Spec, checked_layout, require_present


def distribute(tensor: Tensor | None, layout: Layout, src: int | None = None) -> DTensor:
    """A copy of this rank's piece of a tensor that all ranks hold, or that rank `src` holds.

    With `src`, the other ranks may pass `None`. Those that pass a tensor of the right shape receive the gradient too.
    """
    checked_layout(layout, "distribute")
    if isinstance(tensor, DTensor) and src is None:
        return tensor.redistribute(layout)
    if src is not None:
        return _distribute_from(tensor, layout, src)
    whole = _checked_plain(tensor, "distribute")
    return cut_from(whole, Spec.of(whole, layout.mesh).in_layout(layout))


def _distribute_from(tensor: Tensor | None, layout: Layout, src: int) -> DTensor:
    mesh = layout.mesh
    if src not in mesh:
        raise InputError(f"distribute(): src={src!r} is not a rank of {mesh}. Pass one of {mesh.ranks}.")
    if comm.rank() not in mesh:
        raise InputError(f"distribute(): rank {comm.rank()} is not on {mesh}. With src, call it on its ranks only.")
    usable = isinstance(tensor, Tensor) and not isinstance(tensor, DTensor) and tensor.layout == torch.strided
    tracked = tensor is not None and usable and tensor.requires_grad and torch.is_grad_enabled()
    src_usable, src_tracked = communicator(mesh, mesh.axes).gather_objects([usable, tracked])[mesh.ranks.index(src)]
    if not src_usable:
        raise InputError(f"distribute(): rank {src} is the source but passed no plain, dense tensor. Pass one there.")
    with torch.no_grad():
        local, shape = scatter(tensor if comm.rank() == src else None, layout, src)
        result = from_local(local.detach().clone() if comm.rank() == src else local, layout, shape)
    if not src_tracked:
        return result
    # Every rank takes part in gathering the gradient, whether or not it has a tensor to give it to.
    receives = tensor is not None and tracked and (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
    anchor = tensor if tensor is not None and receives else torch.zeros((), requires_grad=True)

    def back(grad: Tensor) -> Tensor:
        whole = grad.to_global() if isinstance(grad, DTensor) else grad
        return whole if receives else torch.zeros(())

    pending = [result]  # Emptied at once: the graph must not keep its own output alive.
    tied: DTensor = converted(anchor, pending.pop, back)
    return tied


def from_local(local: Tensor, layout: Layout, shape: Sequence[int]) -> DTensor:
    """Wraps, without a copy, pieces that already exist. Differentiable."""
    _checked_plain(local, "from_local")
    spec = _spec(shape, local.dtype, checked_layout(layout, "from_local"))
    if local.shape != spec.local_shape:
        if spec.present or local.numel():
            raise InputError(
                f"from_local(): rank {comm.rank()} passed a piece of shape {tuple(local.shape)}, but under {layout} "
                f"its piece of {spec.shape} has shape {spec.local_shape}. Cut the pieces in torch.chunk sizes."
            )
        local = local.reshape(spec.local_shape)
    return wrapped(local, spec)


def _spec(shape: Sequence[int], dtype: torch.dtype, layout: Layout) -> Spec:
    try:
        like = torch.empty(shape, dtype=dtype, device="meta")
    except (TypeError, RuntimeError):
        raise InputError(f"from_local(): got shape={shape!r}. Pass the sizes of the whole tensor.") from None
    return Spec.of(like, layout.mesh).in_layout(layout)


def _checked_plain(tensor: object, call: str) -> Tensor:
    if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor):
        raise InputError(f"{call}(): got a {type(tensor).__name__}. Pass a plain torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InputError(f"{call}(): only dense tensors can be distributed. Convert this one first.")
    return tensor


Layouts = Layout | Sequence[Layout | None] | None


def local_map(fn: Callable[..., Any], in_layouts: Layouts, out_layouts: Layouts) -> Callable[..., Any]:
    """A function of distributed tensors that runs `fn` on their local pieces. Differentiable.

    Each positional argument is first brought to its layout, and each result is wrapped in its own; `None` passes a
    value through as it is, as are keyword arguments.
    """
    inputs, outputs = _layout_list(in_layouts), _layout_list(out_layouts)
    # Along these axes each rank does a different part of the work, so it finds one term of a replica's gradient.
    divided = {
        axis for layout in outputs if layout for axes in (*layout.shard.values(), layout.partial) for axis in axes
    }

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(inputs):
            raise InputError(f"local_map(): got {len(args)} arguments for {len(inputs)} in_layouts. Give one for each.")
        pieces = [
            arg if layout is None else _enter(arg, layout, divided) for arg, layout in zip(args, inputs, strict=True)
        ]
        result = fn(*pieces, **kwargs)
        several = isinstance(result, (tuple, list))
        values = result if several else [result]
        if len(values) != len(outputs):
            raise InputError(
                f"local_map(): got {len(values)} results for {len(outputs)} out_layouts. Give one for each."
            )
        results = [
            v if layout is None else _leave(v, layout, divided) for v, layout in zip(values, outputs, strict=True)
        ]
        return (results if isinstance(result, list) else tuple(results)) if several else results[0]

    return mapped


def _layout_list(layouts: Layouts) -> list[Layout | None]:
    given = layouts if isinstance(layouts, (tuple, list)) else [layouts]
    return [None if layout is None else checked_layout(layout, "local_map") for layout in given]


def _replicating(spec: Spec, divided: set[str]) -> list[str]:
    return [axis for axis in spec.mesh.axes if axis in divided and axis not in spec.axes + spec.partial]


def _enter(arg: Tensor | None, layout: Layout, divided: set[str]) -> Tensor | None:
    if arg is None:
        return None
    if not isinstance(arg, DTensor) or arg.dist_layout != layout.resolved(arg.ndim):
        arg = distribute(arg, layout)
    local = arg.to_local()
    spec = arg._state.spec.in_layout(layout).summed()
    terms = spec.placed(spec.cuts, _replicating(arg._state.spec, divided))
    return _with_gradient_moved(local, terms, spec)


def _leave(local: Tensor | None, layout: Layout, divided: set[str]) -> DTensor | None:
    if local is None:
        return None
    shard = layout.resolved(_checked_plain(local, "local_map").ndim).shard
    shape, mesh = list(local.shape), layout.mesh
    require_present(_spec(shape, local.dtype, layout), "local_map")
    if shard:
        shapes = dict(zip(mesh.ranks, communicator(mesh, mesh.axes).gather_objects(shape), strict=True))
        for dim, axes in shard.items():
            shape[dim] = sum(shapes[rank][dim] for rank in members(mesh, axes))
        if any(tuple(sizes) != layout.box(shape, rank).shape for rank, sizes in shapes.items()):
            raise InputError(
                f"local_map(): the ranks returned pieces of shapes {[tuple(sizes) for sizes in shapes.values()]}, "
                f"which do not make up one tensor under {layout}. Return pieces in torch.chunk sizes."
            )
    spec = _spec(shape, local.dtype, layout)
    once = spec.placed(spec.cuts, _replicating(spec, divided))
    return from_local(_with_gradient_moved(local, spec.summed(), once), layout, shape)


def _with_gradient_moved(local: Tensor, source: Spec, target: Spec) -> Tensor:
    if source is target or not (local.requires_grad and torch.is_grad_enabled()):
        return local
    result: Tensor = converted(local, local.detach, lambda grad: _moved(grad, source, target))
    return result


def _moved(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """A differentiable `move` between replicas and terms of their sum."""

    def forward() -> Tensor:
        return move(local.detach(), source, target).clone()

    result: Tensor = converted(local, forward, lambda grad: _moved(grad, target, source))
    return result
