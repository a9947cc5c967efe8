"""Operators that work element by element, and their `_foreach` forms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow._torch import OpOverload
from outgrow.tensor.call import Args, Kwargs, NoRule, OpCall, Plan
from outgrow.tensor.execute import plan_row
from outgrow.tensor.row import Row, Site, letters
from outgrow.tensor.rules.table import composed, rule, tail
from outgrow.tensor.spec import Spec

# PyTorch leaves the `pointwise` tag off these.
_UNTAGGED = """_to_copy copy fill zero complex polar floor_divide hardswish hardswish_backward elu_backward
    hardshrink_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward log_sigmoid_backward mish_backward
    softplus_backward softshrink_backward rrelu_with_noise_backward _prelu_kernel _prelu_kernel_backward _add_relu
    _masked_scale __irshift__"""
_LINEAR = {"neg", "clone", "_to_copy", "copy", "zero"}


def _stem(op: OpOverload) -> str:
    name = op._opname.removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def is_pointwise(op: OpOverload) -> bool:
    if op.namespace != "aten":
        return torch.Tag.pointwise in op.tags
    name = _stem(op)
    if name in _UNTAGGED.split():
        return True
    if name in ("equal", "max", "min"):  # tagged, though some overloads reduce
        return False
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())


def broadcast(call: OpCall) -> tuple[str, list[str]]:
    """The factors of the shape that the operands broadcast to, and those of each operand."""
    dims = letters(max(spec.ndim for spec in call.specs))
    return dims, [tail(dims, spec.ndim) for spec in call.specs]


def pointwise(call: OpCall) -> Row:
    dims, inputs = broadcast(call)
    outs = call.operands(*call.schema.out)
    if outs:
        shapes = [spec.shape for i, spec in enumerate(call.specs) if i not in outs]
        if not shapes or any(call.specs[i].shape != _broadcast_shape(shapes) for i in outs):
            raise NoRule
    if any(out is not None and (out.layout != torch.strided or out.ndim != len(dims)) for out in call.outputs):
        raise NoRule
    if any(call.specs[i].shape != _broadcast_shape([s.shape for s in call.specs]) for i in call.written):
        raise NoRule
    linear = range(len(inputs)) if _is_linear(call) else ()
    return Row(inputs, [dims] * len(call.outputs), linear=linear, takes_empty=True)


def _broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise NoRule from None


def _is_linear(call: OpCall) -> bool:
    """Products with tensors are left out: an infinite factor would turn terms of opposite sign into NaN."""
    name, other = _stem(call.op), call.get("other")
    if name in ("add", "sub"):
        return isinstance(other, Spec) and math.isfinite(abs(call.get("alpha", 1)))
    if name in ("mul", "div"):
        ordinary = isinstance(other, (int, float)) and other != 0 and math.isfinite(other)
        return ordinary and call.get("rounding_mode") is None
    return name in _LINEAR


@rule("log_sigmoid_forward")
def _log_sigmoid(call: OpCall) -> Row:
    def run(site: Site, a: dict[str, Any]) -> Any:
        out, buffer = site.op(**a)
        return out, buffer if buffer.shape == out.shape else torch.empty_like(out)  # CUDA has no use for it

    dims = letters(call["self"].ndim)
    return Row([dims], [dims, dims], run)


def foreach(call: OpCall) -> Row | Plan:
    """Each position in the lists may have a layout of its own, so each is a call of its own."""
    op, name = call.op, _stem(call.op)
    if call.schema.out:
        raise NoRule
    if name in ("norm", "powsum"):
        norm = torch.linalg.vector_norm if name == "norm" else torch.ops.aten.linalg__powsum
        return composed(lambda xs, ord=2, dtype=None: [norm(x, ord, dtype=dtype) for x in xs])
    if name == "max":
        return composed(lambda xs: [x.max() for x in xs])
    counts = {len(call[argument]) for argument in call.schema.names if isinstance(call[argument], list)}
    if len(counts) != 1 or not is_pointwise(op):
        raise NoRule
    if "scalars" in call.names:
        return composed(lambda *args: op.overloadpacket(*args[:-1], args[-1].tolist()))
    return pointwise(call) if counts == {1} else _one_at_a_time(call)


def _one_at_a_time(call: OpCall) -> Plan:
    count = max(map(call.names.count, call.names))

    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        singles = ([a[i : i + 1] if isinstance(a, list) else a for a in args] for i in range(count))
        results = [call.op(*single, **kwargs) for single in singles]
        return None if call.written else [result for (result,) in results]

    return plan


@rule("_fused_adam_ _fused_adamw_ _fused_adagrad_ _fused_sgd_")
def _fused_step(call: OpCall) -> Plan:
    def run(site: Site, a: dict[str, Any]) -> None:
        # These kernels walk all their tensors' memory in step, whatever the strides.
        lists = {name: value for name, value in a.items() if isinstance(value, list) and value}
        dense = {name: [x.contiguous()] for name, (x,) in lists.items()}
        site.op(**a | dense)
        for name, (x,) in lists.items():
            if dense[name][0] is not x:
                x.copy_(dense[name][0])

    if len(call["self"]) > 1:
        return _one_at_a_time(call)
    dims, inputs = broadcast(call)
    # Step counts are written too, and alike on every rank.
    return plan_row(call, Row(inputs, [], run, run, settled=dims), [])
