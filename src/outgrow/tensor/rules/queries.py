"""Operators that answer with a Python value, which is the same on every rank."""

import torch

from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.rules.table import composed, rule


@rule("_local_scalar_dense")
def _item(call: OpCall) -> Plan:
    return composed(lambda x: x.detach().to_global().item())


@rule("equal")
def _equal(call: OpCall) -> Plan:
    return composed(lambda a, b: a.shape == b.shape and bool((a == b).all()))


@rule("allclose")
def _allclose(call: OpCall) -> Plan:
    return composed(lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()))


@rule("is_same_size")
def _is_same_size(call: OpCall) -> Plan:
    return composed(lambda a, b: a.shape == b.shape)


@rule("is_set_to")
def _is_set_to(call: OpCall) -> Plan:
    return composed(lambda a, b: getattr(a, "_state", None) is getattr(b, "_state", None))


@rule("is_pinned")
def _is_pinned(call: OpCall) -> Plan:
    return composed(lambda *_, **__: False)
