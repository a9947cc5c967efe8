"""Rotary embeddings, which a model applies by a function and not by a module."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from outgrow.fused import functions
from outgrow.fused.formulas import formula_of
from outgrow.fused.reach import is_observed, reach_of

_NAME = "apply_rotary_pos_emb"
_verdicts: dict[Hashable, bool] = {None: False}


def applies_rotary(forward: Any) -> bool:
    return inspect.isfunction(inner := inspect.unwrap(forward)) and _NAME in inner.__code__.co_names


class _Globals(dict[str, Any]):
    """A function's globals with some names shadowed. The others stay live."""

    def __init__(self, real: dict[str, Any], **shadows: Any) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")}, **shadows)
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


@cache
def with_fused_rotary(forward: Any) -> Callable[..., Any] | None:
    """A copy of `forward` and its decorators, for which the name of the rotary function means ours."""
    if not inspect.isfunction(forward):
        return None
    names, closure = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        holds = [_contents(cell) is inner for cell in closure or ()]
        if not (any(holds) and (fused := with_fused_rotary(inner))):
            return None
        pairs = zip(closure or (), holds, strict=True)
        closure = tuple(types.CellType(fused) if held else cell for cell, held in pairs)
    elif _is_known(names.get(_NAME)) and all(step.opname != "STORE_GLOBAL" for step in dis.Bytecode(forward)):
        names = _Globals(names, **{_NAME: partial(_rotary, names)})
    else:
        return None
    twin = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, closure)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # an empty cell
        return None


def _is_known(function: Any) -> bool:
    # Transformers wraps it in a module, so that a kernel from its hub can stand in for it.
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name") and not is_observed(function):
        cells = getattr(type(function).forward, "__closure__", None) or ()
        held = [value for value in map(_contents, cells) if inspect.isfunction(value)]
        function = held[0] if len(held) == 1 else None
    if (reach := reach_of(function)) not in _verdicts:
        known = formula_of(lambda q, k, *angles: [functions.rotary_formula(x, *angles) for x in (q, k)], 4)
        _verdicts[reach] = formula_of(function, 4) == known
    return _verdicts[reach]


def _rotary(names: dict[str, Any], /, *args: Tensor, **kwargs: Any) -> Any:
    own = names[_NAME]
    if kwargs or len(args) != 4 or not functions.are_native(*args) or not _is_known(own):
        return own(*args, **kwargs)
    q, k, cos, sin = args
    fits = all(x.dim() == 4 and cos.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:])) for x in (q, k))
    if not fits or cos.shape != sin.shape or q.shape[-1] % 2 or cos.requires_grad or sin.requires_grad:
        return own(*args)
    return tuple(functions.laid_out_like(functions.Rotary.apply(x, cos, sin), x) for x in (q, k))  # type: ignore[no-untyped-call]
