"""Finds RMS norms, gated feed-forward layers and rotary embeddings in a model, by what their code computes.

Such a module gets a stand-in for its `forward`. Children and hooks are called as before. The module's own code runs
whenever the kernels cannot take the input, and is read again whenever something that it reaches has changed.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import types
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from outgrow.fused import functions
from outgrow.fused.formulas import call_child, formula_of, forward_on_symbols, leaves
from outgrow.fused.reach import reach_of
from outgrow.fused.rotary import applies_rotary, with_fused_rotary
from outgrow.fused.stand_in import StandIn
from outgrow.kernels.library import library
from outgrow.params import Handle

_MOST_READINGS = 1024
_Fused = Callable[..., Any]  # takes the module and its arguments, and may answer NotImplemented
_readings: dict[Hashable, _Fused | None] = {}


def fuse_modules(model: nn.Module, undo: contextlib.ExitStack | None = None) -> None:  # SHIM: the default
    """Gives each module that the kernels can compute a fused `forward`. Closing `undo` takes those off again."""
    if library() is None:
        return
    for module in model.modules():
        # A scripted module's class has no `forward` to read.
        if "forward" not in vars(module) and not isinstance(module, torch.jit.ScriptModule) and _recognise(module):
            vars(module)["forward"] = _FusedForward(module)
        if undo is not None and isinstance(vars(module).get("forward"), _FusedForward):  # also that of a deep copy
            undo.callback(_unfuse, weakref.ref(module))


def _unfuse(reference: weakref.ref[nn.Module]) -> None:
    module = reference()
    if module is not None and isinstance(vars(module).get("forward"), _FusedForward):
        del vars(module)["forward"]


class _FusedForward(StandIn):
    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__, self._module = types.MethodType(type(module).forward, module), module

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")  # a pickle holds the module's own code, and nothing of ours

    def __deepcopy__(self, memo: dict[int, Any]) -> _FusedForward:
        return _FusedForward(copy.deepcopy(self._module, memo))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        fused = None if torch.compiler.is_compiling() else _recognise(module)
        result = NotImplemented if fused is None else fused(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs) if result is NotImplemented else result


def _recognise(module: nn.Module) -> _Fused | None:
    forward = type(module).forward
    if applies_rotary(forward):
        return with_fused_rotary(forward)
    if (read := _READERS.get(tuple(module._parameters))) is None or (reach := reach_of(forward, module)) is None:
        return None
    try:
        return _readings[read, reach]
    except KeyError:
        if len(_readings) > _MOST_READINGS:
            _readings.clear()
        return _readings.setdefault((read, reach), read(module))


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
    return functions.laid_out_like(functions.RmsNorm.apply(x, weight, eps, offset), x)  # type: ignore[no-untyped-call]


def _as_gated(module: nn.Module) -> _Fused | None:
    own = formula_of(partial(forward_on_symbols, module), 1, casts=False)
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
    native = functions.are_native(gate, up) and gate.shape == up.shape and gate.is_contiguous()
    product = functions.SwiGlu.apply(gate, up) if native else functions.swiglu_formula(gate, up)  # type: ignore[no-untyped-call]
    del gate, up
    return getattr(module, names[2])(product)


# By the names of a module's own parameters.
_READERS: dict[tuple[str, ...], Callable[[nn.Module], _Fused | None]] = {("weight",): _as_rms_norm, (): _as_gated}
