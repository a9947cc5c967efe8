"""Turning a row into a plan that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.tensor.call import Args, Kwargs, OpCall, Plan, substitute
from outgrow.tensor.dtensor import DTensor, guide_gradient, wrap
from outgrow.tensor.move import move
from outgrow.tensor.row import Row, Site, Split
from outgrow.tensor.spec import Spec
from outgrow.tensor.state import State


def read(x: Tensor) -> Tensor:
    return x._state.read() if isinstance(x, DTensor) else x


def store(x: Tensor, value: Tensor, spec: Spec) -> None:
    """Overwrites `x`, plain or distributed, with the tensor of which `value` is this rank's piece under `spec`."""
    if isinstance(x, DTensor):
        value = move(value, spec, x._state.spec)
        x._state.edit(lambda local: local.copy_(value))
        x._state.mark_changed()
    else:
        x.copy_(move(value, spec, spec.whole()))


def retyped(spec: Spec, dtype: torch.dtype) -> Spec:
    like = torch.empty_strided(spec.shape, spec.stride, dtype=dtype, device="meta")
    return Spec.of(like, spec.mesh, spec.cuts, spec.partial)


class RowPlan:
    def __init__(self, call: OpCall, row: Row, likes: Sequence[Tensor | None] | None = None) -> None:
        """`likes` are tensors with the geometry of the outputs; by default the operator's meta results."""
        self.op, self.schema, self.sources = call.op, call.schema, call.specs
        likes = call.outputs if likes is None else likes
        wanted = call.get("output_mask") or call.get("grad_input_mask") or [True] * len(likes)
        self.likes = [like if keep else None for like, keep in zip(likes, wanted, strict=True)]
        wholes = [
            None if like is None or dims is None else Spec.of(like, call.mesh).dense()
            for like, dims in zip(self.likes, row.outputs, strict=True)
        ]
        self.written = call.written
        self.split = split = Split(row, call.specs, wholes, self.written)
        self.outputs = [whole and split.output(i, whole) for i, whole in enumerate(wholes)]
        self.targets = [split.operand(i) for i in range(len(call.specs))]
        summed = self.outputs[0].partial if self.outputs and self.outputs[0] else ()
        self.terms = {i: self.targets[i].placed(self.targets[i].cuts, summed) for i in row.once if summed}
        self.returned = [name and call.names.index(name) for name in call.schema.returned]
        self.several = len(self.returned) != 1 or isinstance(call.op._schema.returns[0].type, torch.ListType)
        self.site = Site(call.op, split, self.outputs)
        independent = [factor for factor in split.cuts if factor not in row.settled]
        self.kernel = row.run
        if len(independent) < len(split.cuts):
            self.kernel = row.across
        elif row.term and len(summed) > len(split.pending):
            self.kernel = row.term
        self.idle = not call.specs[0].present or not (row.takes_empty or self.site.count(independent))
        # These operands are replicated where the work is divided, so their gradients will be pending sums.
        divided = set(split.axes(split.cuts))
        self.shared = [i for i, target in enumerate(self.targets) if divided - set(target.axes)]

    def __call__(self, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        for i in self.written:
            x = tensors[i]
            # Storing the result as terms again would cost every later reader another reduction.
            if isinstance(x, DTensor) and self.sources[i].partial and not self.targets[i].partial:
                x._state = x._state.settled() or x._state
                if not x._state.spec.partial:
                    return self.op(*args, **kwargs)
        pieces = [move(read(x), old, new) for x, old, new in zip(tensors, self.sources, self.targets, strict=True)]
        for i in self.shared:
            if isinstance(tensors[i], DTensor) and torch.is_grad_enabled() and tensors[i].requires_grad:
                guide_gradient(tensors[i])
        for i, terms in self.terms.items():
            pieces[i] = move(pieces[i], self.targets[i], terms)
        displaced = [i for i in self.written if not self._in_place(tensors[i], i)]
        for i in displaced:
            pieces[i] = pieces[i].clone()
        results = self._compute(args, kwargs, pieces)
        for i in self.written:
            x = tensors[i]
            if i in displaced:
                store(x, pieces[i], self.targets[i])
            elif isinstance(x, DTensor):
                x._state.mark_changed()
        if self.schema.returned and self.schema.returned[0]:
            same = tuple(tensors[i] for i in self.returned if isinstance(i, int))
            return same if self.several else same[0]
        if not self.returned:
            return None
        values = [self._wrap(*result) for result in zip(results, self.outputs, self.likes, strict=True)]
        return (values if len(self.returned) == 1 else tuple(values)) if self.several else values[0]

    def _compute(self, args: Args, kwargs: Kwargs, pieces: Sequence[Tensor]) -> Sequence[Any]:
        if self.idle:
            return [_zeros(*result, pieces[0].device) for result in zip(self.outputs, self.likes, strict=True)]
        args, kwargs = substitute(args, kwargs, pieces)
        result = self.kernel(self.site, self.schema.bind(args, kwargs)) if self.kernel else self.op(*args, **kwargs)
        return result if isinstance(result, (tuple, list)) else [result]

    def _in_place(self, x: Tensor, index: int) -> bool:
        # A view that only this rank could not alias is stored back without any traffic, so ranks may differ here.
        resident = not isinstance(x, DTensor) or x._state.resident() is not None
        return resident and self.sources[index] is self.targets[index]

    def _wrap(self, local: Any, spec: Spec | None, like: object) -> Any:
        if local is None or spec is None:
            return None if like is None else local
        if local.shape != spec.local_shape:
            raise RuntimeError(f"{self.op} gave a piece of shape {tuple(local.shape)}, not {spec.local_shape}.")
        return wrap(State(spec if local.dtype is spec.dtype else retyped(spec, local.dtype), local), local.device)


def _zeros(spec: Spec | None, like: object, device: torch.device) -> object:
    if spec is not None:
        return spec.new_piece(device).zero_()
    return torch.zeros_like(like, device=device) if isinstance(like, Tensor) else like


def plan_row(call: OpCall, row: Row, likes: Sequence[Tensor | None] | None = None) -> Plan:
    """A plan for `row`, cut down to a few steps in the common case that nothing moves and there is one result."""
    plan = RowPlan(call, row, likes)
    moves = any(old is not new for old, new in zip(plan.sources, plan.targets, strict=True))
    if moves or plan.idle or plan.kernel or plan.several or plan.terms or plan.shared or not call.flat:
        return plan
    op, spec, writes = call.op._op, plan.outputs[0], plan.written
    if spec is None or writes not in ((), (0,)):
        return plan

    def direct(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        first = args[0]
        if writes and isinstance(first, DTensor):
            if first._state.resident() is None:
                return plan(args, kwargs, tensors)
            first._state.mark_changed()
        local = op(*[arg._state.read() if isinstance(arg, DTensor) else arg for arg in args], **kwargs)
        if writes:
            return first
        return wrap(State(spec if local.dtype is spec.dtype else retyped(spec, local.dtype), local), local.device)

    return direct
