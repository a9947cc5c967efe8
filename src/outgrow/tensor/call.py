"""One call of an operator, as a rule sees it: geometry and layouts, but no data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outgrow._torch import OpOverload, pytree
from outgrow.layout import Grid
from outgrow.tensor.dtensor import DTensor
from outgrow.tensor.spec import Spec

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Plan = Callable[[Args, Kwargs, Sequence[Tensor]], Any]
"""Runs every call that shares one cache key. It is given the arguments, and the tensors among them in order."""

# These update their running statistics without saying so in their schemas.
_UNDECLARED_WRITERS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}


class NoRule(Exception):
    """A rule does not cover this call, which therefore falls back."""


@dataclass(frozen=True)
class Schema:
    names: tuple[str, ...]
    defaults: Mapping[str, Any]
    written: frozenset[str]
    out: frozenset[str]
    returned: tuple[str | None, ...]
    """For each result, the argument that it is, if any."""

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}


@functools.cache
def schema_of(op: OpOverload) -> Schema:
    arguments, returns = op._schema.arguments, op._schema.returns
    written = {a.name: a.alias_info.before_set for a in arguments if a.alias_info and a.alias_info.is_write}
    returned = [
        next((name for name, alias in written.items() if r.alias_info and r.alias_info.before_set == alias), None)
        for r in returns
    ]
    return Schema(
        tuple(a.name for a in arguments),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
        frozenset(written),
        frozenset(a.name for a in arguments if a.is_out),
        tuple(returned),
    )


def _replace(value: Any, supply: Iterator[Any]) -> Any:
    """`value` with each tensor in it, or each spec that stands for one, replaced by the next of `supply`."""
    # Not `tree_map`, which is slower: this runs in every dispatch, and operators take only lists and tuples.
    if isinstance(value, (Tensor, Spec)):
        return next(supply)
    return [_replace(item, supply) for item in value] if isinstance(value, (list, tuple)) else value


def substitute(args: Args, kwargs: Kwargs, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    supply = iter(tensors)
    return _replace(args, supply), {name: _replace(value, supply) for name, value in kwargs.items()}


class OpCall:
    """`call[name]` is an argument, with a `Spec` in place of each tensor. *Operands* are the tensors, in order."""

    def __init__(self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor], mesh: Grid) -> None:
        self.op, self.mesh, self.schema = op, mesh, schema_of(op)
        self.specs = [t._state.spec if isinstance(t, DTensor) else Spec.of(t, mesh) for t in tensors]
        given = [*zip(self.schema.names, args, strict=False), *kwargs.items()]
        self.names = [name for name, value in given for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
        # Cached plans may keep the call, so it must not keep the tensors.
        self._given = substitute(args, kwargs, self.specs)
        self._arguments = self.schema.bind(*self._given)
        updates = op._opname in _UNDECLARED_WRITERS and self.get("training", True)
        self.written = self.operands(*self.schema.written, *(("running_mean", "running_var") if updates else ()))
        self.flat = sum(isinstance(arg, Tensor) for arg in args) == len(tensors)
        """Whether every operand is a positional argument of its own."""

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: object = None) -> Any:
        return self._arguments.get(name, default)

    def labelled(self, /, **dims: str) -> list[str]:
        """Each operand's factors, by the name of its argument. Operands not named are kept whole."""
        return [dims.get(name, "_" * spec.ndim) for name, spec in zip(self.names, self.specs, strict=True)]

    def operands(self, *names: str) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self.names) if name in names)

    @functools.cached_property
    def result(self) -> Any:
        """The operator's result on meta tensors. Where that fails, the fallback raises the real error on all ranks."""
        args, kwargs = substitute(*self._given, (spec.meta() for spec in self.specs))
        if "device" in self.schema.names and kwargs.get("device") is not None:
            kwargs["device"] = "meta"
        try:
            return self.op(*args, **{k: v for k, v in kwargs.items() if k not in ("generator", "pin_memory")})
        except Exception as error:
            raise NoRule from error

    @property
    def outputs(self) -> Sequence[Any]:
        return self.result if isinstance(self.result, (tuple, list)) else [self.result]
