"""All that a piece of code can depend on, found without running it.

Symbols do not show a `no_grad` block, a custom backward, a random choice or a counter. So only plain code is read:
code that stores nothing, and names nothing but a few operators, numbers, its module's parts and more plain code.
"""

from __future__ import annotations

import dis
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from outgrow.fused.stand_in import StandIn

_CASTS = ("dtype", "float", "float32", "to", "type_as")
_WORDS = frozenset((*_CASTS, "add", "cat", "functional", "mean", "mul", "nn", "pow", "rsqrt", "shape", "unsqueeze"))
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_S", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_S")
# A symbol answers `is` wrongly, and a handler would hide that it answers no other question.
_REFUSED = (*_WRITES, "IS_OP", "PUSH_EXC_INFO", "IMPORT_", "MAKE_FUNCTION")
_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
_DEEPEST = 4
_ABSENT = object()


class _NotPlain(Exception):
    pass


def reach_of(function: Any, module: nn.Module | None = None) -> Hashable:
    """Equal for code that must compute the same. None unless the code is plain. `module` is its `self`."""
    try:
        return _of_value(function, module, 0) if type(function) is FunctionType else None
    except _NotPlain:
        return None


def is_opaque(child: nn.Module) -> bool:
    """Whether a child is called as it is, or else is read with its parent."""
    return bool(child._parameters or child._modules)


def is_observed(module: nn.Module) -> bool:
    """Whether calling it does more than run its class's `forward`."""
    everywhere: Any = nn.modules.module
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    if "forward" in vars(module) and not isinstance(vars(module)["forward"], StandIn):
        return True
    return any(hooks) or type(module).__call__ is not nn.Module.__call__ or bool(everywhere._has_any_global_hook())


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], ...] | None:
    """The globals and the attributes that it loads."""
    steps = list(dis.get_instructions(code))
    in_place = any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in steps)
    if code.co_freevars or in_place or any(step.opname.startswith(_REFUSED) for step in steps):
        return None
    kinds = (("LOAD_GLOBAL",), ("LOAD_ATTR", "LOAD_METHOD"))
    return tuple(tuple(dict.fromkeys(step.argval for step in steps if step.opname in kind)) for kind in kinds)


def _of_value(value: Any, module: nn.Module | None, depth: int) -> Hashable:
    if type(value) in _SETTINGS or value is torch or value is nn or value is F:
        return (value,)
    if type(value) is not FunctionType or depth > _DEEPEST:
        raise _NotPlain
    if value.__globals__ is vars(F) and value.__name__ == "silu":
        return "silu"
    if (names := _names(value.__code__)) is None:
        raise _NotPlain
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    values = (*defaults, *(value.__globals__.get(name, _ABSENT) for name in names[0]))
    attributes = [_of_attribute(name, module, depth + 1) for name in names[1]]
    return value.__code__, *attributes, *(_of_value(each, module, depth + 1) for each in values)


def _of_attribute(name: str, module: nn.Module | None, depth: int) -> Hashable:
    if module is not None:
        if name in module._parameters:
            return "parameter"
        if (child := module._modules.get(name)) is not None:
            if is_opaque(child):
                return "child"
            if is_observed(child):
                raise _NotPlain
            return _of_value(type(child).forward, child, depth)
        if name in vars(module):
            return _of_value(vars(module)[name], module, depth)
        if (value := getattr(type(module), name, _ABSENT)) is not getattr(nn.Module, name, _ABSENT):
            return _of_value(value, module, depth)
    if name in _WORDS:
        return name
    if name == "silu" and getattr(F.silu, "__globals__", None) is vars(F):  # unless somebody has replaced it
        return name
    raise _NotPlain
