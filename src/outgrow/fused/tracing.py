"""Finds out what a model's code computes, in two steps.

`dependencies_of` reads its bytecode, and accepts only plain code: code that stores nothing, and names nothing but a few
operators, numbers, its module's parts and more plain code. Tracing alone would not show a `no_grad` block, a custom
backward, a random choice or a counter.

`formula_of` then runs the code on symbols. Code that branches on its input, or computes something that it does not
return, has no formula. Two formulas are equal if they differ only in spelling, in the order of factors and terms, and
in detours through fp32.
"""

import copy
import dis
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from outgrow import _torch
from outgrow.fused.stand_in import StandIn

_COMMUTATIVE = ("add", "mul")
_CASTS = ("float", "to", "type_as")
_OPERATORS = (*_COMMUTATIVE, *_CASTS, "cat", "mean", "pow", "rsqrt", "unsqueeze")
_WORDS = frozenset((*_OPERATORS, "dtype", "float32", "functional", "nn", "shape"))
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_S", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_S")
# A symbol answers `is` wrongly, and a handler would hide that it answers no other question.
_REFUSED = (*_WRITES, "IS_OP", "PUSH_EXC_INFO", "IMPORT_", "MAKE_FUNCTION")
_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
_DEEPEST = 4
_ABSENT = object()


class _NotPlain(Exception):
    pass


def dependencies_of(function: Any, module: nn.Module | None = None) -> Hashable:
    """A key that is equal for code that must compute the same. None unless the code is plain. `module` is `self`."""
    try:
        return _of_value(function, module, 0) if type(function) is FunctionType else None
    except _NotPlain:
        return None


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    if "forward" in vars(module) and not isinstance(vars(module)["forward"], StandIn):
        return True
    return any(hooks) or type(module).__call__ is not nn.Module.__call__ or bool(_torch.has_any_global_hook())


def _is_opaque(child: nn.Module) -> bool:
    """Whether a child is called as it is, or else is read with its parent."""
    return bool(child._parameters or child._modules)


@lru_cache(maxsize=1024)
def _loaded_names(code: CodeType) -> tuple[list[str], list[str]] | None:
    """The globals and the attributes that `code` loads. None if it has a step that plain code has not."""
    steps = list(dis.get_instructions(code))
    in_place = any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in steps)
    if code.co_freevars or in_place or any(step.opname.startswith(_REFUSED) for step in steps):
        return None
    global_names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return sorted(global_names), sorted(attributes)


def _of_value(value: Any, module: nn.Module | None, depth: int) -> Hashable:
    if type(value) in _SETTINGS or value is torch or value is nn or value is F:
        return (value,)
    if type(value) is not FunctionType or depth > _DEEPEST:
        raise _NotPlain
    if value.__globals__ is vars(F) and value.__name__ == "silu":
        return "silu"
    if (names := _loaded_names(value.__code__)) is None:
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
            if _is_opaque(child):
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


def formula_of(function: Callable[..., Any], arity: int, *, casts: bool = True) -> Any:
    """What `function` computes from `arity` tensors, as nested tuples, or None.

    A detour through fp32 changes nothing only where all inputs have one dtype. Without `casts`, there may be none.
    """
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs = (tracer.proxy(graph.placeholder(str(at))) for at in range(arity))
    try:
        output = graph.output(tracer.create_arg(function(*inputs)))
    except Exception:  # However it fails, the code itself still runs.
        return None
    if not all(node.users or node.op in ("placeholder", "output") for node in graph.nodes):
        return None
    if not casts and any(node.target in _CASTS for node in graph.nodes):
        return None
    formula, in_fp32 = _normalised(output.args)
    return None if in_fp32 else formula


def call_child(name: str, order: int, x: Any) -> Any:
    """A symbol for the result of a module's `order`-th call of a child."""
    return x.tracer.create_proxy("call_method", "child", (x, name, order), {})


def forward_on_symbols(module: nn.Module, x: Any, weight: Any = None) -> Any:
    """Runs `forward` on a copy of `module`, whose children are symbolic too."""
    calls: list[str] = []

    def call(name: str, x: Any) -> Any:
        if not _is_opaque(child := getattr(module, name)):
            return forward_on_symbols(child, x)
        calls.append(name)
        return call_child(name, len(calls), x)

    symbolic = copy.copy(module)
    vars(symbolic).update({name: partial(call, name) for name, _ in module.named_children()})
    vars(symbolic).update(_parameters=dict.fromkeys(module._parameters, weight), _buffers={}, _modules={})
    return type(module).forward(symbolic, x)


def _normalised(value: Any) -> tuple[Any, bool]:
    """The formula of a traced value, and whether that is in fp32 whatever the dtype of the inputs."""
    if isinstance(value, slice):
        value = ("slice", value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        parts = [_normalised(item) for item in value]
        return tuple(formula for formula, _ in parts), any(in_fp32 for _, in_fp32 in parts)
    if not isinstance(value, fx.Node):
        return value, False
    if value.op == "placeholder":
        return ("input", value.target), False
    name = value.target if isinstance(value.target, str) else value.target.__name__
    args: Any = (*value.args, *(value.kwargs[key] for key in sorted(value.kwargs)))
    if name == "float" or (name == "to" and args[1:] == (torch.float32,)):
        return _normalised(args[0])[0], True
    if len(args) == 2 and isinstance(like := args[1], fx.Node):
        if name == "type_as":
            return _normalised(args[0])[0], _normalised(like)[1]
        if name == "to" and like.args[1:] == ("dtype",):
            return _normalised(args[0])[0], _normalised(like.args[0])[1]
    operands, in_fp32 = _normalised(args)
    if name in _COMMUTATIVE and not value.kwargs:
        operands = sorted(operands, key=repr)
    return (name, *operands), in_fp32
