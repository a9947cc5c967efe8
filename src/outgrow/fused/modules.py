"""Finds RMS norms, gated feed-forward layers and rotary embeddings in a model, by what their code computes.

LoRA layers are found here too, and on any device: see `lora.py`.

Such a module gets a stand-in for its `forward`. Children and hooks are called as before. The module's own code runs
whenever the kernels cannot take the input, and is read again whenever something that it depends on has changed.

A model applies rotary embeddings by a function, not by a module. There the stand-in runs a copy of `forward` in which
that function's name means ours, so the model's Python module is never patched.
"""

import contextlib
import copy
import dis
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from outgrow._torch import pytree
from outgrow.fused import functions, lora
from outgrow.fused.stand_in import StandIn
from outgrow.fused.tracing import call_child, dependencies_of, formula_of, forward_on_symbols, is_observed
from outgrow.kernels.layers import laid_out_like
from outgrow.kernels.library import library
from outgrow.params import Handle

_ROTARY = "apply_rotary_pos_emb"
_MOST_MATCHES = 1024
_Fused = Callable[..., Any]  # takes the module and its arguments, and may answer NotImplemented
_matches: dict[Hashable, Any] = {}  # a cache


def fuse_modules(model: nn.Module, undo: contextlib.ExitStack, *, on_cpu: bool = True) -> None:
    """Gives each module that has one a fused `forward`. Closing `undo` takes those off again."""
    native = on_cpu and library() is not None
    for module in model.modules():
        # A scripted module's class has no `forward` to read.
        is_readable = "forward" not in vars(module) and not isinstance(module, torch.jit.ScriptModule)
        if is_readable and _recognise(module, native):
            vars(module)["forward"] = _FusedForward(module, native)
        if isinstance(vars(module).get("forward"), _FusedForward):  # also that of a deep copy
            undo.callback(_unfuse, weakref.ref(module))


def _unfuse(reference: weakref.ref[nn.Module]) -> None:
    module = reference()
    if module is not None and isinstance(vars(module).get("forward"), _FusedForward):
        del vars(module)["forward"]


class _FusedForward(StandIn):
    def __init__(self, module: nn.Module, native: bool) -> None:
        self.__wrapped__ = types.MethodType(type(module).forward, module)
        self._module = module
        self._native = native

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")  # a pickle holds the module's own code, and nothing of ours

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FusedForward":
        return _FusedForward(copy.deepcopy(self._module, memo), self._native)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        fused = None if torch.compiler.is_compiling() else _recognise(module, self._native)
        if fused is not None and (result := fused(module, *args, **kwargs)) is not NotImplemented:
            return result
        return type(module).forward(module, *args, **kwargs)


def _recognise(module: nn.Module, native: bool) -> Any:
    """The fused function that equals the `forward` of `module` as it is now, or None. `native` allows the kernels."""
    if lora.is_lora(module):
        return lora.lora_forward
    fused = _recognise_native(module) if native else None
    if lora.sharing_input(module):
        return partial(lora.with_shared_input, fused or type(module).forward)
    return fused


def _recognise_native(module: nn.Module) -> Any:
    forward = type(module).forward
    if inspect.isfunction(inner := inspect.unwrap(forward)) and _ROTARY in inner.__code__.co_names:
        return _with_fused_rotary(forward)
    match = _MATCHERS.get(tuple(module._parameters))
    return match and _cached(match, module, dependencies_of(forward, module))


def _cached(match: Callable[[Any], Any], subject: Any, dependencies: Hashable) -> Any:
    """`match(subject)`, traced once for all code with these dependencies. None if the code is not plain."""
    if dependencies is None:
        return None
    try:
        return _matches[match, dependencies]
    except KeyError:
        if len(_matches) > _MOST_MATCHES:
            _matches.clear()
        return _matches.setdefault((match, dependencies), match(subject))


def _match_rms_norm(module: nn.Module) -> _Fused | None:
    own = formula_of(partial(forward_on_symbols, module), 2)
    numbers = [leaf for leaf in pytree.tree_leaves(own) if type(leaf) is float]
    for eps, offset in itertools.product(numbers, (0.0, 1.0)):
        if own == formula_of(partial(functions.rms_norm_formula, eps=eps, offset=offset), 2):
            return partial(_rms_norm, eps, offset)
    return None


def _rms_norm(eps: float, offset: float, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    weight = module.weight
    if kwargs or len(args) != 1 or not functions.are_native(x := args[0]):
        return NotImplemented
    if type(weight) not in (nn.Parameter, Handle) or (weight.dtype, weight.shape) != (x.dtype, x.shape[-1:]):
        return NotImplemented
    return laid_out_like(functions.RmsNorm.apply(x, weight, eps, offset), x)  # type: ignore[no-untyped-call]


def _match_gated(module: nn.Module) -> _Fused | None:
    own = formula_of(partial(forward_on_symbols, module), 1, casts=False)
    by_order = {order: name for name, order in itertools.pairwise(pytree.tree_leaves(own)) if name in module._modules}
    gate, up, down = (by_order.get(order, "") for order in (1, 2, 3))

    def formula(x: Any) -> Any:
        return call_child(down, 3, functions.swiglu_formula(call_child(gate, 1, x), call_child(up, 2, x)))

    return partial(_gated, (gate, up, down)) if own is not None and own == formula_of(formula, 1) else None


def _gated(names: tuple[str, ...], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1:
        return NotImplemented
    gate, up = (getattr(module, name)(*args) for name in names[:2])
    native = functions.are_native(gate, up) and gate.shape == up.shape and gate.is_contiguous()
    product = functions.SwiGlu.apply(gate, up) if native else functions.swiglu_formula(gate, up)  # type: ignore[no-untyped-call]
    del gate, up
    return getattr(module, names[2])(product)


# By the names of a module's own parameters.
_MATCHERS: dict[tuple[str, ...], Callable[[nn.Module], Any]] = {("weight",): _match_rms_norm, (): _match_gated}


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
    if not inspect.isfunction(forward):
        return None
    names = forward.__globals__
    closure = forward.__closure__ or ()
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        if not any(_contents(cell) is inner for cell in closure) or not (fused := _with_fused_rotary(inner)):
            return None
        closure = tuple(types.CellType(fused) if _contents(cell) is inner else cell for cell in closure)
    elif _is_rotary(names.get(_ROTARY)) and all(step.opname != "STORE_GLOBAL" for step in dis.Bytecode(forward)):
        names = _Globals(names, **{_ROTARY: partial(_rotary, names)})
    else:
        return None
    copied = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, closure)
    copied.__kwdefaults__ = forward.__kwdefaults__
    return copied


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # an empty cell
        return cell.cell_contents


def _is_rotary(function: Any) -> bool:
    # Transformers wraps it in a module, so that a kernel from its hub can stand in for it.
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name") and not is_observed(function):
        cells = getattr(type(function).forward, "__closure__", None) or ()
        held = [value for value in map(_contents, cells) if inspect.isfunction(value)]
        function = held[0] if len(held) == 1 else None
    return bool(_cached(_match_rotary, function, dependencies_of(function)))


def _match_rotary(function: Callable[..., Any]) -> Any:
    known = formula_of(lambda q, k, cos, sin: [functions.rotary_formula(x, cos, sin) for x in (q, k)], 4)
    return formula_of(function, 4) == known


def _rotary(names: dict[str, Any], /, *args: Tensor, **kwargs: Any) -> Any:
    own = names[_ROTARY]
    if kwargs or len(args) != 4 or not functions.are_native(*args) or not _is_rotary(own):
        return own(*args, **kwargs)
    q, k, cos, sin = args
    fits = all(x.dim() == 4 and cos.shape in ((1, *x.shape[2:]), (len(x), *x.shape[2:])) for x in (q, k))
    if not fits or cos.shape != sin.shape or q.shape[-1] % 2 or cos.requires_grad or sin.requires_grad:
        return own(*args)
    return tuple(laid_out_like(functions.Rotary.apply(x, cos, sin), x) for x in (q, k))  # type: ignore[no-untyped-call]
