"""Finding, caching and running the plan for each operator call."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow import _torch
from outgrow._torch import OpOverload, in_backward
from outgrow.errors import InputError
from outgrow.tensor import rules
from outgrow.tensor.call import Args, Kwargs, NoRule, OpCall, Plan
from outgrow.tensor.dtensor import DTensor, guide_gradient
from outgrow.tensor.execute import plan_row
from outgrow.tensor.fallback import Fallback, lazy_signs
from outgrow.tensor.row import Row
from outgrow.tensor.rules.pointwise import is_pointwise
from outgrow.tensor.rules.table import REGISTERED
from outgrow.tensor.rules.views import GatheredView
from outgrow.tensor.tracing import TRACES, recording

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_MAX_PLANS = 16384
_LITERALS = {int, bool, str, complex, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}

PLANS: dict[tuple[object, ...], Plan] = {}
_VALUE_BLIND: dict[int, bool] = {}


def dispatch(cls: type, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    kwargs = kwargs or {}
    key: list[object] = [id(op), torch.get_default_dtype()]
    tensors: list[Tensor] = []
    _scan(op, args, key, tensors)
    if kwargs:
        key += kwargs
        _scan(op, kwargs.values(), key, tensors)
    plan = PLANS.get(tuple(key))
    if plan is not None and not TRACES:
        return plan(args, kwargs, tensors)
    plan = plan or _plan(op, args, kwargs, tensors)
    with recording(str(op), isinstance(plan, (Fallback, GatheredView)) and plan.gathers):
        result = plan(args, kwargs, tensors)
    # Only now, so that the fallback which reports a bad argument is not kept for good ones.
    if len(PLANS) >= _MAX_PLANS:
        PLANS.clear()
    PLANS[tuple(key)] = plan
    return result


def _scan(op: OpOverload, values: Iterable[Any], key: list[object], tensors: list[Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _LITERALS:
            key += (kind, value)
        elif kind is float:
            blind = _VALUE_BLIND.get(id(op))
            if blind is None:
                blind = _VALUE_BLIND[id(op)] = is_pointwise(op)
            # One plan serves every learning rate.
            key += (kind, None if blind and value and math.isfinite(value) else repr(value))
        elif kind is list or kind is tuple:
            key += (list, len(value))
            _scan(op, value, key, tensors)
        elif issubclass(kind, DTensor):
            tensors.append(value)
            key.append(value._state.spec)
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype) if _is_dense(value) else Tensor)
            if value.requires_grad and _may_be_recording():
                guide_gradient(value)
        else:
            key.append(kind)


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and not x.is_quantized


def _may_be_recording() -> bool:
    """Grad mode does not tell: a custom autograd function runs its forward pass with that off."""
    return torch.is_grad_enabled() or not (in_backward() or torch.is_inference_mode_enabled())


def _plan(op: OpOverload, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Plan:
    has_kernel = functools.partial(_torch.dispatch_has_kernel_for_dispatch_key, op.name())
    if (
        has_kernel(_COMPOSITE)
        and not has_kernel(_torch.dispatch_key_for_device(tensors[0].device.type))
        and op not in REGISTERED
    ):
        # Such operators arrive here in inference mode, and from rules that are written in terms of other operators.
        return lambda args, kwargs, _: op._op_dk(_COMPOSITE, *args, **kwargs)
    rule = rules.find(op)
    meshes = list(dict.fromkeys(x._state.spec.mesh for x in tensors if isinstance(x, DTensor)))
    if any(set(mesh.ranks) != set(meshes[0].ranks) for mesh in meshes):
        raise InputError(f"{op}: its operands lie on different ranks, {meshes}. Redistribute them to one mesh first.")
    stand_ins = [x if _is_dense(x) else torch.empty(0) for x in tensors]
    call = OpCall(op, args, kwargs, stand_ins, meshes[0])
    try:
        if rule is None or len(meshes) > 1 or not all(map(_is_dense, tensors)):
            raise NoRule
        found = rule(call)
        plan = plan_row(call, found) if isinstance(found, Row) else found
    except NoRule:
        return GatheredView(call) if op.is_view else Fallback(call)
    if op._opname.startswith("_foreach_") and call.written:
        plan = _counting_writes(plan)
    return _with_lazy_signs(plan) if any(spec.dtype.is_complex for spec in call.specs) and not op.is_view else plan


def _counting_writes(plan: Plan) -> Plan:
    """`_foreach` operators leave it to their kernels to tell autograd that a tensor, perhaps a saved one, changed."""

    def run(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> None:
        plan(args, kwargs, tensors)
        torch.autograd.graph.increment_version(args[0])

    return run


def _with_lazy_signs(plan: Plan) -> Plan:
    def run(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        with lazy_signs():
            return plan(args, kwargs, tensors)

    return run


# Under `torch.compile` the operators run as usual. `torch.compiler.disable` would cost an import and every call time.
_frames: Any = _torch.eval_frame
_frames.set_code_exec_strategy(dispatch.__code__, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))
DTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
