"""Tensors made after the pattern of another, and random ones. Neither reads its operand's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.tensor.call import Args, Kwargs, NoRule, OpCall, Plan
from outgrow.tensor.dtensor import DTensor, wrap
from outgrow.tensor.execute import store
from outgrow.tensor.move import move_to_new, same_random_numbers
from outgrow.tensor.rules.table import rule
from outgrow.tensor.spec import Spec
from outgrow.tensor.state import State


def _patterned(call: OpCall, like: Tensor) -> Spec:
    """The spec of a new tensor, which is split like the operand if it has the same shape."""
    source = call.specs[0]
    if len(call.specs) > 1 or like.layout != torch.strided:
        raise NoRule
    return Spec.of(like, call.mesh, source.cuts if like.shape == source.shape else None).dense()


@rule("empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full")
def _filled(call: OpCall) -> Plan:
    spec, name = _patterned(call, call.result), call.op._opname
    value = 0 if "zeros" in name else 1 if "ones" in name else call.get("fill_value")

    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> DTensor:
        local = spec.new_piece(kwargs.get("device") or args[0].device)
        return wrap(State(spec, local if value is None else local.fill_(value)), local.device)

    return plan


def _draw(call: OpCall, args: Args, kwargs: Kwargs) -> Any:
    """The operator's result for the whole tensor: a generator cannot skip ahead to this rank's share of it."""
    source = call.specs[0]
    whole = torch.empty_strided(source.shape, source.stride, dtype=source.dtype, device=args[0].device)
    replicating = tuple(axis for axis in call.mesh.axes if axis not in source.axes and source.present)
    with same_random_numbers(call.mesh, replicating, kwargs.get("device") or whole.device, kwargs.get("generator")):
        return call.op(whole, *args[1:], **kwargs)


def _own_piece(whole: Tensor, spec: Spec) -> DTensor:
    piece = move_to_new(whole, spec.whole(), spec) if spec.present else spec.new_piece(whole.device)
    return wrap(State(spec, piece), whole.device)


@rule("rand_like randn_like randint_like bernoulli.p normal_functional uniform exponential cauchy geometric log_normal")
def _random(call: OpCall) -> Plan:
    spec = _patterned(call, call.result)
    return lambda args, kwargs, _: _own_piece(_draw(call, args, kwargs), spec)


@rule("normal_ uniform_ bernoulli_.float random_ exponential_ cauchy_ geometric_ log_normal_")
def _random_in_place(call: OpCall) -> Plan:
    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        whole = _draw(call, args, kwargs)
        if call.specs[0].present:
            store(args[0], whole, call.specs[0].whole())
        return args[0]

    return plan


@rule("native_dropout")
def _dropout(call: OpCall) -> Plan:
    spec, p = _patterned(call, call.outputs[1]), call["p"]
    scale = 1 if call["train"] is False else 0 if p == 1 else 1 / (1 - p)

    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        mask = _own_piece(_draw(call, args, kwargs)[1], spec)
        return args[0] * mask * scale, mask

    return plan
