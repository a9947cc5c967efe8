"""An optimizer, prepared or not, under its parameters' names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.checkpoint.shares import Part, Share, share_of
from outgrow.errors import InputError
from outgrow.formats.values import Quantized, Reference
from outgrow.kernels.masters import master_dtype
from outgrow.kernels.rules import SIGNED, scale_name
from outgrow.layout import Box
from outgrow.optim import pieces
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.optim.sharding import sharding_of
from outgrow.optim.state import MASTER
from outgrow.parallel.joined import exact_source
from outgrow.step.generic import on_masters
from outgrow.step.optimizer import parameters_of, prepared_from


class Named:
    """`algorithm` is None unless our kernels run it. Any other optimizer is asked for its own state dict."""

    def __init__(self, call: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"{call}: got a {type(optimizer).__name__} as the optimizer. Pass an optimizer or None.")
        self.prepared = prepared_from(optimizer)
        self.inner = self.prepared.inner if self.prepared else optimizer
        ours = self.prepared is not None or isinstance(optimizer, NativeOptimizer)
        self.algorithm = pieces.algorithm_for(self.inner) if ours else None
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.outside = {f"#{at}": p for at, p in enumerate(parameters_of(self.inner)) if id(p) not in names}
        names |= {id(parameter): name for name, parameter in self.outside.items()}
        self.groups = [{names[id(p)]: p for p in group["params"]} for group in self.inner.param_groups]
        self.parameters = {name: parameter for group in self.groups for name, parameter in group.items()}
        self._trained = set(map(id, self.parameters.values()))

    @property
    def kind(self) -> str:
        return type(self.inner).__name__

    def keeps_master(self, tensor: Tensor) -> bool:
        """Whether the fp32 value of `tensor` is partly in its state. A prepared weight has that with it."""
        native = self.algorithm is not None and id(tensor) in self._trained
        return native and master_dtype(tensor.dtype) is not None and exact_source(tensor) is None

    def master_of(self, tensor: Tensor) -> Tensor | None:
        master = self.inner.state.get(tensor, {}).get(MASTER) if self.keeps_master(tensor) else None
        return master if master is not None and master.dtype == master_dtype(tensor.dtype) else None

    def showing_masters(self) -> contextlib.AbstractContextManager[None]:
        return on_masters(self.inner) if self.prepared else contextlib.nullcontext()

    def captured(self, keep: Callable[[Share, str], Reference]) -> dict[str, Any]:
        """Everything but the values of the parameters."""
        found = {"kind": self.kind, "parameters": [list(group) for group in self.groups]}
        scale = self.prepared.scale_state if self.prepared else None
        return found | {"loss_scale": scale} | (self._own_state(keep) if self.algorithm else self._state_dict())

    def _own_state(self, keep: Callable[[Share, str], Reference]) -> dict[str, Any]:
        states = {}
        for name, parameter in self.parameters.items():
            state = dict(self.inner.state.get(parameter, {}))
            state.pop(MASTER, None)
            for moment in [key for key in state if scale_name(key) in state]:
                share = _scales_of(state[moment], state.pop(scale_name(moment)))
                scales = keep(share, f"optimizer/state/{name}/{moment}/scales")
                state[moment] = Quantized(state[moment], scales, moment in SIGNED)
            if state:
                states[name] = state
        return {"settings": list(map(_settings, self.inner.param_groups)), "state": states, "rest": {}}

    def _state_dict(self) -> dict[str, Any]:
        with self.showing_masters():
            rest = dict(self.inner.state_dict())
        groups, states = rest.get("param_groups"), rest.get("state")
        usual = isinstance(groups, list) and isinstance(states, Mapping) and all(isinstance(g, dict) for g in groups)
        if not usual or [len(group.get("params", ())) for group in rest["param_groups"]] != [*map(len, self.groups)]:
            return {"settings": None, "state": {}, "rest": rest}
        groups, states = rest.pop("param_groups"), dict(rest.pop("state"))
        names = {
            key: name
            for saved, group in zip(groups, self.groups, strict=True)
            for key, name in zip(saved["params"], group, strict=True)
        }
        by_name = {name: states.pop(key) for key, name in names.items() if key in states}
        return {"settings": list(map(_settings, groups)), "state": by_name, "rest": rest | {"state": states}}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _scales_of(codes: Tensor, scales: Tensor) -> Share:
    """Of distributed codes every rank has all scales, but may keep only its own up to date."""
    sharding, share = sharding_of(codes), share_of(scales)
    if not sharding.ranks or (owned := sharding.block_range()) is None:
        return share
    box = Box((owned.start or 0,), (len(mine := scales[owned]),))
    parts = [Part(box, lambda: mine, lambda: contextlib.nullcontext(mine))] if box.numel else []
    return replace(share, parts=parts, common=True)
