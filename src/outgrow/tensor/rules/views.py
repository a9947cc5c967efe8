"""Views. Each is a chain of steps from its base, so that writes travel both ways."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.tensor.call import Args, Kwargs, NoRule, OpCall, Plan
from outgrow.tensor.cuts import Cut, axes_of, groups, normal, regular, unflatten
from outgrow.tensor.dtensor import DTensor, become, wrap
from outgrow.tensor.rules.slicing import select_steps, slice_steps
from outgrow.tensor.rules.table import composed, rule
from outgrow.tensor.spec import Spec
from outgrow.tensor.state import CopyStep, State, Step, ViewStep, moved
from outgrow.tensor.tracing import allow_fallback


def _view_of(base: Tensor, state: State, steps: Sequence[Step]) -> DTensor:
    for step in steps:
        state = state.derive(step)
    if torch.is_inference_mode_enabled() and not base.is_inference():
        # A view shares its base's version counter, which a tensor made in inference mode cannot have.
        with torch.inference_mode(False):
            return wrap(state, base.device)
    return wrap(state, base.device)


def _one(*steps: Step) -> Plan:
    return lambda args, kwargs, _: _view_of(args[0], args[0]._state, steps)


def _several(chains: Sequence[Sequence[Step]]) -> Plan:
    return lambda args, kwargs, _: [_view_of(args[0], args[0]._state, steps) for steps in chains]


def _applied(call: OpCall) -> Callable[[Tensor], Tensor]:
    op, rest = call.op, {name: call[name] for name in call.schema.names[1:]}
    return lambda x: op(x, **rest)


def _following(call: OpCall, origins: Sequence[int | None]) -> Plan:
    """A view whose dim i is the base's dim `origins[i]`, untouched. The base's other dims must be whole."""
    source = call.specs[0]
    if any(cut for dim, cut in enumerate(source.cuts) if dim not in origins):
        raise NoRule
    cuts = [() if dim is None else source.cuts[dim] for dim in origins]
    return _one(ViewStep(Spec.of(call.result, call.mesh, cuts, source.partial), _applied(call)))


@rule("detach alias lift_fresh")
def _alias(call: OpCall) -> Plan:
    return _one()


@rule("t transpose permute")
def _permute(call: OpCall) -> Plan:
    order = list(range(call.result.ndim))
    if call.op._opname == "permute":
        order = [order[dim] for dim in call["dims"]]
    elif len(order) > 1:
        a, b = call.get("dim0", 0), call.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return _following(call, order)


@rule("diagonal")
def _diagonal(call: OpCall) -> Plan:
    ndim = call.result.ndim + 1
    return _following(call, [*(d for d in range(ndim) if d not in (call["dim1"] % ndim, call["dim2"] % ndim)), None])


@rule("unfold")
def _unfold(call: OpCall) -> Plan:
    ndim = call.result.ndim - 1
    return _following(call, [*(None if d == call["dimension"] % ndim else d for d in range(ndim)), None])


@rule("view.dtype view_as_real view_as_complex")
def _reinterpret(call: OpCall) -> Plan:
    source, shape = call.specs[0], call.result.shape
    if source.partial and call.op._opname == "view":
        raise NoRule
    return _following(call, [d if source.shape[d : d + 1] == (size,) else None for d, size in enumerate(shape)])


class _Signed(CopyStep):
    """A conjugate or negative view. Signs are applied on each read, so no piece carries PyTorch's lazy bits."""


@rule("_conj _neg_view")
def _sign(call: OpCall) -> Plan:
    flip = torch.conj_physical if call.op._opname == "_conj" else torch.neg
    return _one(_Signed(call.specs[0], flip, lambda outer, inner: outer.copy_(flip(inner))))


@rule("expand")
def _expand(call: OpCall) -> Plan:
    source, shape = call.specs[0], call.result.shape
    new = len(shape) - source.ndim
    kept = [
        cut if size == shape[new + d] else ()
        for d, (size, cut) in enumerate(zip(source.shape, source.cuts, strict=True))
    ]
    middle = source.placed(kept, source.partial)
    target = Spec.of(call.result, call.mesh, [()] * new + kept, source.partial)
    view = ViewStep(target, lambda x: x.expand(target.local_shape))
    return _one(view) if middle is source else _one(moved(source, middle), view)


@rule("view.default _reshape_alias squeeze unsqueeze")
def _reshape(call: OpCall) -> Plan:
    return _one(*_reshape_steps(call.specs[0], call.result))


@rule("_unsafe_view")
def _reshape_temporary(call: OpCall) -> Plan:
    """Nothing else refers to the base, so the result owns the data and moves it just once."""
    steps = _reshape_steps(call.specs[0], call.result)
    spec = steps[-1].spec.dense()

    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> DTensor:
        local = functools.reduce(lambda outer, step: step.read(outer), steps, args[0]._state.read())
        return wrap(State(spec, local), local.device)

    return plan


def _reshape_steps(source: Spec, like: Tensor) -> list[Step]:
    mesh, shape = source.mesh, tuple(like.shape)

    def view(like: Tensor, cuts: Sequence[Cut] | None) -> ViewStep:
        spec = Spec.of(like, mesh, cuts, source.partial)
        return ViewStep(spec, lambda x: x.view(spec.local_shape))

    if not source.axes:
        return [view(like, None)]
    if not source.numel or not shape:
        return [moved(source, source.placed([()] * source.ndim, source.partial)), view(like, None)]
    sizes, have, want, cuts = [], [], [], []
    for old, new in groups(source.shape, shape):
        factors = [f for n, cut in zip(source.shape[old], source.cuts[old], strict=True) for f in cut or [(n, ())]]
        found = unflatten(factors, shape[new], mesh)
        sizes.append(math.prod(shape[new]))
        have.append(normal(factors, mesh))
        if found is None:  # The pieces end inside the new rows: chunk the outermost new dim instead.
            first = next(d for d, n in enumerate(shape[new]) if n > 1)
            found = [regular(n, axes_of(have[-1]) if d == first else ()) for d, n in enumerate(shape[new])]
        want.append(normal([f for n, cut in zip(shape[new], found, strict=True) for f in cut or [(n, ())]], mesh))
        cuts += found
    if have == want:
        return [view(like, cuts)]
    flat = view(torch.empty(sizes, dtype=source.dtype, device="meta"), have)
    return [flat, moved(flat.spec, flat.spec.placed(want, source.partial)), view(like, cuts)]


@rule("slice")
def _slice(call: OpCall) -> Plan:
    like, source = call.result, call.specs[0]
    dim = call["dim"] % source.ndim
    return _one(*slice_steps(source, like, dim, range(source.shape[dim])[call["start"] : call["end"] : call["step"]]))


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: OpCall) -> Plan:
    likes, source = call.outputs, call.specs[0]
    dim = call["dim"] % source.ndim
    bounds = itertools.pairwise(itertools.accumulate([0, *(like.shape[dim] for like in likes)]))
    return _several([slice_steps(source, like, dim, range(*ends)) for like, ends in zip(likes, bounds, strict=True)])


@rule("select")
def _select(call: OpCall) -> Plan:
    like, source = call.result, call.specs[0]
    dim = call["dim"] % source.ndim
    return _one(*select_steps(source, like, dim, call["index"] % source.shape[dim]))


@rule("unbind")
def _unbind(call: OpCall) -> Plan:
    likes, source = call.outputs, call.specs[0]
    return _several([select_steps(source, like, call["dim"] % source.ndim, i) for i, like in enumerate(likes)])


def _rebinding(view: Callable[..., Any]) -> Plan:
    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        become(args[0], view(*args, **kwargs))
        return args[0]

    return plan


@rule("t_ transpose_ squeeze_ unsqueeze_ as_strided_")
def _view_in_place(call: OpCall) -> Plan:
    return _rebinding(getattr(torch.ops.aten, call.op._opname[:-1]))


@rule("resize_")
def _resize(call: OpCall) -> Plan:
    source, size = call.specs[0], call["size"]
    if tuple(size) == source.shape and call["memory_format"] is None:
        return composed(lambda x, *_, **__: x)
    if math.prod(size) > source.numel or not source.meta().is_contiguous() or call["memory_format"] is not None:
        raise NoRule
    return _rebinding(lambda x, *_, **__: x.view(-1)[: math.prod(size)].view(size))


@rule("set_")
def _set(call: OpCall) -> Plan:
    def source(x: Tensor, other: object = None, *geometry: object) -> DTensor:
        if geometry or not isinstance(x, DTensor) or not isinstance(other, DTensor):
            raise InputError("set_(): a DTensor can share its data with another DTensor only. Use copy_ instead.")
        return other

    return _rebinding(source)


class GatheredView:
    """The fallback for views: a lazy view of the whole base."""

    def __init__(self, call: OpCall) -> None:
        self.call = call
        # `as_strided` reads the root, which may be split even where this view of it is not.
        self.gathers = bool(call.specs[0].axes or call.specs[0].partial) or call.op._opname == "as_strided"

    def __call__(self, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> DTensor:
        call, x = self.call, args[0]
        if call.op._opname != "as_strided":
            like = call.op(call.specs[0].meta(), *args[1:], **kwargs)
            state, last = x._state, ViewStep(Spec.of(like, call.mesh), _applied(call))
        else:
            state, last = x._state.owner(), _strided_step(x._state, call)
        if self.gathers:
            allow_fallback(str(call.op))
        whole = state.spec.whole()
        return _view_of(x, state, [last] if whole is state.spec else [moved(state.spec, whole), last])


def _strided_step(state: State, call: OpCall) -> Any:
    """`as_strided` addresses the storage that the root would have in one process, so that is rebuilt for it."""
    source = state.spec
    while state.parent is not None:
        if isinstance(state.step, _Signed):
            raise InputError("as_strided(): cannot address the storage behind a conjugate view. Clone the view first.")
        state = state.parent
    root, offset = state.spec, source.offset if call["storage_offset"] is None else call["storage_offset"]
    like = source.meta().as_strided(call["size"], call["stride"], offset)
    reach = offset + 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
    if like.numel() and reach * source.dtype.itemsize > root.numel * root.dtype.itemsize:
        raise RuntimeError(f"as_strided(): element {reach - 1} is out of bounds for a storage of {root.numel}.")

    def rebuilt(whole: Tensor) -> tuple[Tensor, Tensor]:
        storage = whole.new_empty(root.numel)
        window = storage.view(source.dtype).as_strided(like.shape, like.stride(), offset)
        return storage.as_strided(root.shape, root.stride).copy_(whole), window

    def write(whole: Tensor, value: Tensor) -> None:
        copy, window = rebuilt(whole)
        window.copy_(value)
        whole.copy_(copy)

    return CopyStep(Spec.of(like, call.mesh), lambda whole: rebuilt(whole)[1], write)
