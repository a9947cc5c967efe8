"""Reads what plain code computes, by running it on symbols.

Code that branches on its input, or computes something that it does not return, has no formula. Two formulas are equal
if they differ only in spelling, in the order of factors and terms, and in detours through fp32.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from outgrow.fused.reach import is_opaque

Formula = tuple[Any, ...]
_COMMUTATIVE = ("add", "mul")
_CASTS = ("float", "to", "type_as")


def formula_of(function: Callable[..., Any], arity: int, *, casts: bool = True) -> Formula | None:
    """A detour changes nothing only where all inputs have one dtype. Without `casts`, there may be none."""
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
    formula, wide = _read(output.args)
    return None if wide else formula


def call_child(name: str, order: int, x: Any) -> Any:
    """A symbol for the result of a module's `order`-th call of a child."""
    return x.tracer.create_proxy("call_method", "child", (x, name, order), {})


def forward_on_symbols(module: nn.Module, x: Any, weight: Any = None) -> Any:
    """Runs `forward` on a twin of `module`, whose children are symbolic too."""
    calls: list[str] = []

    def stand_in(name: str, child: nn.Module) -> Callable[[Any], Any]:
        def call(x: Any) -> Any:
            if not is_opaque(child):
                return forward_on_symbols(child, x)
            calls.append(name)
            return call_child(name, len(calls), x)

        return call

    twin = copy.copy(module)
    vars(twin).update({name: stand_in(name, child) for name, child in module.named_children()})
    vars(twin).update(_parameters=dict.fromkeys(module._parameters, weight), _buffers={}, _modules={})
    return type(module).forward(twin, x)


def leaves(formula: Any) -> list[Any]:
    return [leaf for part in formula for leaf in leaves(part)] if isinstance(formula, tuple) else [formula]


def _read(value: Any) -> tuple[Any, bool]:
    """The formula, and whether its value is in fp32 whatever the dtype of the inputs."""
    if isinstance(value, slice):
        value = ("slice", value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        parts = [_read(item) for item in value]
        return tuple(formula for formula, _ in parts), any(wide for _, wide in parts)
    if not isinstance(value, fx.Node):
        return value, False
    if value.op == "placeholder":
        return ("input", value.target), False
    name = value.target if isinstance(value.target, str) else value.target.__name__
    args: Any = (*value.args, *(value.kwargs[key] for key in sorted(value.kwargs)))
    if name == "float" or (name == "to" and args[1:] == (torch.float32,)):
        return _read(args[0])[0], True
    if name in ("to", "type_as") and len(args) == 2 and isinstance(like := args[1], fx.Node):
        if name == "to" and like.args[1:] == ("dtype",):
            name, like = "type_as", like.args[0]
        if name == "type_as":
            return _read(args[0])[0], _read(like)[1]
    operands, wide = _read(args)
    return (name, *(sorted(operands, key=repr) if name in _COMMUTATIVE and not value.kwargs else operands)), wide
