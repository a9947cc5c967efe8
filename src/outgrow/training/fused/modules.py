"""Finds RMS norms, gated feed-forward layers and rotary embeddings in a model, by what their code computes.

Such a module gets a stand-in for its `forward`. Children and hooks are called as before. The module's own code runs
whenever the kernels cannot take the input, and is read again whenever the module has changed.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.kernels.library import library
from outgrow.training.fused import functions
from outgrow.training.fused.formulas import call_child, formula_of, forward_on_symbols, leaves
from outgrow.training.handles import Handle
from outgrow.training.stand_in import StandIn

_ROTARY = "apply_rotary_pos_emb"
_MOST_READINGS = 1024
_MACHINERY = {"forward", *vars(nn.Module())} - {"training"}
_Fused = Callable[..., Any]  # takes the module and its arguments, and may answer NotImplemented


class _Readings(dict[tuple[Any, ...], _Fused | None]):
    """What one model's modules have been found to compute, by all that their code may branch on."""

    def of(self, module: nn.Module) -> _Fused | None:
        if (state := _state(module)) not in self:
            if len(self) > _MOST_READINGS:
                self.clear()
            self[state] = _recognise(module)
        return self.get(state)


def fuse_modules(model: nn.Module) -> None:
    if library() is None:
        return
    readings = _Readings()
    for module in model.modules():
        forward = type(module).forward
        # PyTorch's own modules are single operators already.
        if "forward" in vars(module) or not inspect.isfunction(forward) or forward.__module__.startswith("torch."):
            continue
        if readings.of(module) is not None:
            vars(module)["forward"] = _FusedForward(module, readings)


class _FusedForward(StandIn):
    def __init__(self, module: nn.Module, readings: _Readings) -> None:
        self.__wrapped__ = types.MethodType(type(module).forward, module)
        self._module, self._readings = module, readings

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")  # a pickle holds the module's own code, and nothing of ours

    def __deepcopy__(self, memo: dict[int, Any]) -> _FusedForward:
        return _FusedForward(copy.deepcopy(self._module, memo), memo.setdefault(id(self._readings), _Readings()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fused = None if torch.compiler.is_compiling() else self._readings.of(self._module)
        result = NotImplemented if fused is None else fused(self._module, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs) if result is NotImplemented else result


def _state(module: nn.Module) -> tuple[Any, ...]:
    own = ((name, value) for name, value in vars(module).items() if name not in _MACHINERY)
    settings = ((name, value if isinstance(value, int | float | str) else id(value)) for name, value in own)
    children = (
        (name, None if child._modules or child._parameters else _is_observed(child) or _state(child))
        for name, child in module.named_children()
    )
    kind = type(module), type(module).forward, *module._parameters, *module._buffers
    return kind, torch.is_grad_enabled(), *settings, *children


def _is_observed(module: nn.Module) -> bool:
    everywhere: Any = nn.modules.module
    own = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    replaced = "forward" in vars(module) and not isinstance(vars(module)["forward"], StandIn)
    return replaced or any(own) or bool(everywhere._has_any_global_hook())


def _recognise(module: nn.Module) -> _Fused | None:
    forward = type(module).forward
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is not None and _ROTARY in code.co_names:
        return _with_fused_rotary(forward)
    # Reading code runs it, so only what has the outline of a norm or a gated layer is read.
    weighted = [child for child in module.children() if next(child.parameters(), None) is not None]
    if code is None or code.co_argcount != 2 or module._buffers:
        return None
    if list(module._parameters) == ["weight"] and not module._modules:
        return _as_rms_norm(module)
    if len(weighted) == 3 and not module._parameters:
        traced = [child for child in module.children() if child not in weighted]
        return None if any(_is_observed(child) or child._modules for child in traced) else _as_gated(module)
    return None


def _as_rms_norm(module: nn.Module) -> _Fused | None:
    own = formula_of(partial(forward_on_symbols, module), 2)
    for eps in (leaf for leaf in leaves(own) if type(leaf) is float):
        for offset in (0.0, 1.0):
            if own == formula_of(partial(functions.rms_norm_formula, eps=eps, offset=offset), 2):
                return partial(_rms_norm, eps, offset)
    return None


def _rms_norm(eps: float, offset: float, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    weight = module.weight
    if kwargs or len(args) != 1 or not functions.are_native(x := args[0]):
        return NotImplemented
    if type(weight) not in (nn.Parameter, Handle) or (weight.dtype, weight.shape) != (x.dtype, x.shape[-1:]):
        return NotImplemented
    return functions.RmsNorm.apply(x, weight, eps, offset)  # type: ignore[no-untyped-call]


def _as_gated(module: nn.Module) -> _Fused | None:
    own = formula_of(partial(forward_on_symbols, module), 1)
    parts = leaves(own)
    order = {after: name for name, after in itertools.pairwise(parts) if name in module._modules}
    names = gate, up, down = tuple(order.get(at, "") for at in (1, 2, 3))

    def formula(x: Any) -> Any:
        return call_child(down, 3, functions.swiglu_formula(call_child(gate, 1, x), call_child(up, 2, x)))

    return partial(_gated, names) if own is not None and own == formula_of(formula, 1) else None


def _gated(names: tuple[str, ...], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1:
        return NotImplemented
    gate, up = (getattr(module, name)(*args) for name in names[:2])
    native = functions.are_native(gate, up) and gate.shape == up.shape
    product = functions.SwiGlu.apply(gate, up) if native else functions.swiglu_formula(gate, up)  # type: ignore[no-untyped-call]
    del gate, up
    return getattr(module, names[2])(product)


class _Globals(dict[str, Any]):
    """A function's globals with some names shadowed. The others stay live."""

    def __init__(self, real: dict[str, Any], **shadows: Any) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")}, **shadows)
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


@cache
def _with_fused_rotary(forward: Any) -> _Fused | None:
    """A copy of `forward` and its decorators, for which the name of the rotary function means ours."""
    names, closure = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        holds = [_holds(cell, inner) for cell in closure or ()]
        if not (inspect.isfunction(inner) and any(holds) and (fused := _with_fused_rotary(inner))):
            return None
        closure = tuple(types.CellType(fused) if held else cell for cell, held in zip(closure, holds, strict=True))
    else:
        own = names.get(_ROTARY)
        formula = formula_of(lambda q, k, *angles: [functions.rotary_formula(x, *angles) for x in (q, k)], 4)
        if own is None or formula_of(own, 4) != formula:
            return None
        names = _Globals(names, **{_ROTARY: partial(_rotary, own, names)})
    twin = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, closure)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def _rotary(known: Any, names: dict[str, Any], /, *args: Tensor, **kwargs: Any) -> Any:
    own = names[_ROTARY]
    if own is not known or kwargs or len(args) != 4 or not functions.are_native(*args):
        return own(*args, **kwargs)
    q, k, cos, sin = args
    fits = all(x.dim() == 4 and cos.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:])) for x in (q, k))
    if not fits or cos.shape != sin.shape or q.shape[-1] % 2 or cos.requires_grad or sin.requires_grad:
        return own(*args)
    return tuple(functions.Rotary.apply(x, cos, sin) for x in (q, k))  # type: ignore[no-untyped-call]
