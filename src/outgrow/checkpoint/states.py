"""A saved optimizer, on its way into a live one."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from outgrow.checkpoint import moments
from outgrow.checkpoint.filling import Fill, blank_like, fill_in_turn, some
from outgrow.checkpoint.optimizers import Named
from outgrow.checkpoint.setting import Setting
from outgrow.checkpoint.shares import share_of
from outgrow.errors import InputError
from outgrow.formats import values
from outgrow.formats.manifest import Saved
from outgrow.formats.pieces import Copy
from outgrow.formats.reading import Checkpoint
from outgrow.formats.values import Quantized, Reference
from outgrow.kernels.quantize import block_count
from outgrow.kernels.rules import MOMENTS, SIGNED, scale_name
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.optim.state import MASTER, STEP, complete_state, step_counter
from outgrow.parallel.joined import exact_source
from outgrow.params import Handle
from outgrow.step.optimizer import parameters_of

# These say how this process runs the optimizer, and not what it computes.
_OWN_SETTINGS = ("state_bits", "foreach", "fused", "capturable", "differentiable", "params", "param_names")


class SavedOptimizer:
    """Making it checks that the two match. `read` builds the new state on the side, and `install` puts it in."""

    def __init__(self, checkpoint: Checkpoint, live: Named, setting: Setting, weights: dict[str, Any]) -> None:
        self._checkpoint, self._live, self._setting = checkpoint, live, setting
        saved = checkpoint.section("optimizer")
        if saved is None:
            raise self._mismatch("it was saved without an optimizer")
        if saved["kind"] != live.kind:
            raise self._mismatch(f"it holds the state of {saved['kind']:.60}, not of {live.kind}")
        self._check_groups(saved["parameters"])
        self.outside: dict[str, Any] = dict(saved["outside"])
        self._weights = weights | self.outside
        self._state = {name: saved["state"][name] for name in live.parameters if name in saved["state"]}
        self._rest = checkpoint.resolved(dict(saved["rest"]))
        self._scale = saved["loss_scale"] and [
            kind(n) for kind, n in zip((float, int, int), saved["loss_scale"], strict=True)
        ]
        self._groups = None
        if saved["settings"] is not None:
            pairs = zip(live.inner.param_groups, checkpoint.resolved(saved["settings"]), strict=True)
            self._groups = [_merged(group, settings) for group, settings in pairs]
        for name, state in self._state.items():
            values.resolved(state, functools.partial(self._check_codes, name))
        if live.algorithm is not None:
            self._check_moments()
        self._fills: list[Fill] = []
        self._new: dict[str, Any] = {}

    def _mismatch(self, cause: str) -> InputError:
        return InputError(
            f"og.load(): {self._checkpoint.folder} does not match the optimizer: {cause}. Build the optimizer that it "
            "was saved with, or pass None to load the weights alone."
        )

    def _check_groups(self, saved: list[list[str]]) -> None:
        if len(saved) != len(self._live.groups):
            raise self._mismatch(f"it has {len(saved)} parameter groups, not {len(self._live.groups)}")
        for at, (names, group) in enumerate(zip(saved, self._live.groups, strict=True)):
            if lacking := sorted(group.keys() - set(names)):
                raise self._mismatch(f"its group {at} lacks {some(lacking)}")
            if surplus := sorted(set(names) - group.keys()):
                raise self._mismatch(f"its group {at} also has {some(surplus)}")

    def _check_codes(self, name: str, found: Reference | Quantized) -> None:
        if isinstance(found, Quantized):
            codes, scales = (self._checkpoint.tensors[part.name] for part in (found.codes, found.scales))
            parameter = self._live.parameters[name]
            shape = (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)
            wanted = (torch.uint8, shape, torch.float32, (block_count(torch.Size(shape).numel()),))
            if (codes.dtype, codes.shape, scales.dtype, scales.shape) != wanted:
                raise self._mismatch(f"the 8-bit state of {name} has another shape")

    def _check_moments(self) -> None:
        assert self._live.algorithm is not None
        for group, members in zip(self._groups or [], self._live.groups, strict=True):
            rule = self._live.algorithm.settings(group).rule
            for name in members.keys() & self._state.keys():
                state = self._state[name] = {key: v for key, v in self._state[name].items() if v is not None}
                for moment in MOMENTS[rule] if state else ():
                    found = state.get(moment)
                    shaped = self._checkpoint.tensors[found.name] if isinstance(found, Reference) else found
                    if not isinstance(found, Quantized) and getattr(shaped, "shape", None) != members[name].shape:
                        raise self._mismatch(f"it has no {moment} in the shape of {name}")
                if STEP in state:
                    state[STEP] = float(self._checkpoint.resolved(state[STEP]))

    def read(self) -> list[Copy]:
        """The state is whole once the copies that this returns are made."""
        for at, members in enumerate(self._live.groups):
            for name, parameter in members.items():
                if name in self._state and self._groups is not None:
                    build = self._any_state if self._live.algorithm is None else self._native_state
                    self._new[name] = build(name, parameter, self._groups[at])
        plain = (part.plain for target, _ in self._fills for part in target.parts)
        self._setting.make_room(sum(tensor.nbytes for tensor in plain if tensor is not None))
        return fill_in_turn(self._checkpoint, self._fills)

    @property
    def names(self) -> set[str]:
        """The saved tensors of which `read` has checked every piece, on one rank or another."""
        return {source.name for _, source in self._fills if isinstance(source, Saved)}

    def _native_state(self, name: str, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        live, saved = self._live, dict(self._state[name])
        assert live.algorithm is not None
        settings, state = live.algorithm.settings(group), dict[str, Any]()
        if not saved:
            return state
        if live.prepared is None or not live.prepared.complete_stored_state(parameter, state, settings):
            self._setting.make_room(len(MOMENTS[settings.rule]) * 4 * parameter.numel())
            if settings.state_bits == 32 and parameter.is_floating_point():
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                state |= {moment: blank_like(parameter, dtype) for moment in MOMENTS[settings.rule]}
            complete_state(state, parameter, live.algorithm, settings)
        for moment in MOMENTS[settings.rule]:
            found, tensors = saved.pop(moment), self._checkpoint.tensors
            if settings.state_bits == 32:
                self._fill(state[moment], found)
                continue
            sources: Any
            if isinstance(found, Quantized):
                sources = tensors[found.codes.name], tensors[found.scales.name]
            elif isinstance(found, Reference):
                sources = moments.encoded(self._checkpoint, tensors[found.name], moment in SIGNED)
            else:
                raise self._mismatch(f"the {moment} of {name} is sparse, which 8 bits cannot hold")
            self._fills += map(Fill, map(share_of, (state[moment], state[scale_name(moment)])), sources)
        if STEP in saved or STEP in state:  # SGD's momentum buffer shows that it has made a step
            state[STEP] = step_counter(saved.pop(STEP, 1))
        saved.pop(MASTER, None)
        return state | self._checkpoint.resolved(saved)  # type: ignore[no-any-return]

    def _fill(self, target: Tensor, found: Reference | Quantized | Tensor) -> Tensor:
        tensors = self._checkpoint.tensors
        source: Any
        if isinstance(found, Quantized):
            source = moments.decoded(
                self._checkpoint, tensors[found.codes.name], tensors[found.scales.name], found.signed
            )
        elif isinstance(found, Reference):
            source = tensors[found.name]
        else:
            source = functools.partial(lambda dense, box, out: out.copy_(dense[box.slices()]), found.to_dense())
        self._fills.append(Fill(share_of(target), source))
        return target

    def _any_state(self, name: str, parameter: Tensor, group: dict[str, Any]) -> Any:
        weight, saved = exact_source(parameter), self._state[name]
        precision = parameter.dtype if weight is None else weight.dtype
        then = self._checkpoint.tensors[self._weights[name].name].dtype if name in self._weights else None
        on_host = not (group.get("capturable") or group.get("fused"))
        step = saved.get(STEP) if isinstance(saved, dict) and on_host else None

        @functools.cache
        def place(found: Reference | Quantized) -> Tensor:
            dtype, shape = precision, tuple(parameter.shape)
            if isinstance(found, Reference):
                dtype, shape = self._checkpoint.tensors[found.name].dtype, self._checkpoint.tensors[found.name].shape
                # State that had its weight's precision keeps doing so. Counters are exact as they are.
                follows = dtype == then and dtype.is_floating_point and (shape or shape == parameter.shape)
                dtype = (
                    precision
                    if follows and found != step and not isinstance(self._live.inner, NativeOptimizer)
                    else dtype
                )
            if weight is not None and shape and shape == parameter.shape:
                return self._fill(Handle(weight.state(weight.geometry, dtype)), found)
            self._setting.make_room(torch.Size(shape).numel() * dtype.itemsize)
            if weight is None and found != step and shape == parameter.shape:
                return self._fill(blank_like(parameter, dtype), found)
            return self._fill(
                torch.empty(shape, dtype=dtype, device="cpu" if found == step else parameter.device), found
            )

        return values.resolved(saved, place)

    def install(self) -> None:
        live, inner = self._live, self._live.inner
        if live.algorithm is None:
            with live.showing_masters():
                self._load_state_dict()
        else:
            inner.state.clear()
            inner.state.update({live.parameters[name]: state for name, state in self._new.items() if state})
            for group, settings in zip(inner.param_groups, self._groups or [], strict=True):
                group.update(settings)
        if live.prepared is not None:
            live.prepared.scale_state = self._scale
        (live.prepared or inner).zero_grad()

    def _load_state_dict(self) -> None:
        inner = self._live.inner
        if self._groups is None:
            return inner.load_state_dict(self._rest)
        keys = {name: at for at, name in enumerate(name for group in self._live.groups for name in group)}
        groups = [
            g | {"params": [keys[name] for name in names]}
            for g, names in zip(self._groups, self._live.groups, strict=True)
        ]
        state = self._rest.get("state", {}) | {keys[name]: state for name, state in self._new.items()}
        taken: dict[Any, Any] = {}

        # PyTorch would cast every tensor to its parameter's dtype, so the state travels past it.
        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            own = dict(
                zip((key for g in given["param_groups"] for key in g["params"]), parameters_of(inner), strict=False)
            )
            taken.update({own.get(key, key): state for key, state in given["state"].items()})
            return given | {"state": {}}

        with contextlib.ExitStack() as stack:
            if hasattr(inner, "_optimizer_load_state_dict_pre_hooks") and not isinstance(inner, NativeOptimizer):
                stack.enter_context(inner.register_load_state_dict_pre_hook(take))
                stack.enter_context(
                    inner.register_load_state_dict_post_hook(lambda _: inner.state.update(taken), prepend=True)
                )
            return inner.load_state_dict(self._rest | {"state": state, "param_groups": groups})


def _merged(group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    def placed(key: str, value: Any) -> Any:
        now = group.get(key)
        return value.to(now.device) if isinstance(value, Tensor) and isinstance(now, Tensor) else value

    return group | {key: placed(key, value) for key, value in saved.items() if key not in _OWN_SETTINGS}
