"""An optimizer's state, into a checkpoint and out of it, by the names of its parameters.

State that our kernels keep is read and built directly. Any other optimizer gives and takes its own state dict.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.checkpoint import moments
from outgrow.checkpoint.context import BufferMemory
from outgrow.checkpoint.shares import Fill, HeldBox, Share, blank_like, fill_in_turn, share_of
from outgrow.errors import InputError
from outgrow.formats import values
from outgrow.formats.checkpoint_reader import Checkpoint, CheckpointTensor, PieceCopy
from outgrow.formats.tensors import TensorSource, in_memory
from outgrow.formats.values import Quantized, Reference
from outgrow.formats.weights import first_few
from outgrow.kernels.masters import master_dtype
from outgrow.kernels.quantize import block_count
from outgrow.kernels.rules import MOMENTS, SIGNED, scale_name
from outgrow.layout import Box
from outgrow.optim import pieces
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.optim.sharding import sharding_of
from outgrow.optim.state import MASTER, STEP, complete_state, step_counter
from outgrow.parallel import exact_source
from outgrow.params import Handle
from outgrow.step.generic import on_masters
from outgrow.step.optimizer import parameters_of, prepared_from

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

# These say how this process runs the optimizer, and not what it computes.
_OWN_SETTINGS = ("state_bits", "foreach", "fused", "capturable", "differentiable", "params", "param_names")


def named_optimizers(call: str, model: nn.Module, given: Optimizers) -> list[NamedOptimizer]:
    listed: Any = given if isinstance(given, list | tuple) else [given]
    return [] if given is None else [NamedOptimizer(call, model, optimizer) for optimizer in listed]


def optimizer_section(optimizers: Sequence[NamedOptimizer], keep: Callable[[Share, str], Reference]) -> Any:
    """What a checkpoint stores under `optimizer`."""
    each = [optimizer.captured(keep) for optimizer in optimizers]
    if len(each) > 1:  # With a `kind`, the first release says what it cannot load, and does not report damage.
        return {"kind": f"{len(each)} optimizers", "each": each}
    return each[0] if each else None


def saved_optimizers(
    checkpoint: Checkpoint, live: Sequence[NamedOptimizer], memory: BufferMemory
) -> list[SavedOptimizer]:
    """The checkpoint's optimizers, each checked against the live one at its place in the list."""
    if not live:
        return []
    if (section := checkpoint.section("optimizer")) is None:
        raise _mismatch(checkpoint, "it was saved without an optimizer")
    each = section.get("each", [section])
    if len(each) != len(live):
        kinds = first_few([saved["kind"] for saved in each])
        raise _mismatch(checkpoint, f"it holds the state of {len(each)} ({kinds}), and the call has {len(live)}")
    return [SavedOptimizer(checkpoint, saved, named, memory) for saved, named in zip(each, live, strict=True)]


def _mismatch(checkpoint: Checkpoint, cause: str) -> InputError:
    return InputError(
        f"og.load(): {checkpoint.folder} does not match the optimizer: {cause}. Pass what it was saved with, in the "
        "same order, or None to load the weights alone."
    )


class NamedOptimizer:
    """An optimizer, prepared or not, under its parameters' names. `algorithm` is None unless our kernels run it."""

    def __init__(self, call: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"{call}: got a {type(optimizer).__name__} as the optimizer. Pass one, a list or None.")
        self.prepared = prepared_from(optimizer)
        self.inner = self.prepared.inner if self.prepared else optimizer
        self.kind = type(self.inner).__name__
        ours = self.prepared is not None or isinstance(optimizer, NativeOptimizer)
        self.algorithm = pieces.algorithm_for(self.inner) if ours else None
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.outside = {f"#{at}": p for at, p in enumerate(parameters_of(self.inner)) if id(p) not in names}
        names |= {id(parameter): name for name, parameter in self.outside.items()}
        self.groups = [{names[id(p)]: p for p in group["params"]} for group in self.inner.param_groups]
        self.parameters = {name: parameter for group in self.groups for name, parameter in group.items()}
        self._trained = set(map(id, self.parameters.values()))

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
        """What a checkpoint stores of the optimizer. `keep` takes charge of a tensor that is only a share."""
        rounding_step = self.prepared.rounding_step if self.prepared else None
        return {
            "kind": self.kind,
            "parameters": [list(group) for group in self.groups],
            "loss_scale": self.prepared.scale_state if self.prepared else None,
            **({} if rounding_step is None else {"rounding_step": rounding_step}),
            **(self._own_state(keep) if self.algorithm else self._state_dict()),
            "outside": self.outside,
        }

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
        groups = rest.get("param_groups")
        usual = isinstance(groups, list) and all(isinstance(group, dict) for group in groups)
        sizes = [len(group.get("params", ())) for group in rest["param_groups"]] if usual else None
        if sizes != [len(group) for group in self.groups] or not isinstance(rest.get("state"), Mapping):
            return {"settings": None, "state": {}, "rest": rest}
        groups = rest.pop("param_groups")
        states = dict(rest.pop("state"))
        keys = (key for group in groups for key in group["params"])
        by_name = {name: states.pop(key) for key, name in zip(keys, self.parameters, strict=True) if key in states}
        return {"settings": list(map(_settings, groups)), "state": by_name, "rest": rest | {"state": states}}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _scales_of(codes: Tensor, scales: Tensor) -> Share:
    """The scales of 8-bit codes. Of distributed codes a rank has all scales, but may keep only its own up to date."""
    sharding = sharding_of(codes)
    share = share_of(scales)
    if not sharding.ranks or (owned := sharding.block_range()) is None:
        return share
    mine = scales[owned]
    box = Box((owned.start or 0,), (len(mine),))
    parts = [HeldBox(box, lambda: mine, lambda: contextlib.nullcontext(mine))] if box.numel else []
    return replace(share, parts=parts, common=True)


class SavedOptimizer:
    """A saved optimizer, checked against a live one. `install` puts it in; if `fresh`, `read` comes first."""

    def __init__(self, checkpoint: Checkpoint, saved: Any, live: NamedOptimizer, memory: BufferMemory) -> None:
        self._checkpoint = checkpoint
        self._live = live
        self._memory = memory
        self.fresh = not any(live.inner.state.values())  # whether the live one has no state yet
        if saved["kind"] != live.kind:
            raise _mismatch(self._checkpoint, f"it holds the state of {saved['kind']:.60}, not of {live.kind}")
        self._check_groups(saved["parameters"])
        self.outside: dict[str, Any] = dict(saved["outside"])
        self._weights = dict(checkpoint.section("model")) | self.outside
        self._state = {name: saved["state"][name] for name in live.parameters if name in saved["state"]}
        self._rest = checkpoint.resolved(dict(saved["rest"]))
        self._scale = None
        if saved["loss_scale"]:
            scale, good_steps, overflows = saved["loss_scale"]
            self._scale = [float(scale), int(good_steps), int(overflows)]
        self._rounding_step = int(saved.get("rounding_step", 0))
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

    def _check_groups(self, saved: list[list[str]]) -> None:
        if len(saved) != len(self._live.groups):
            raise _mismatch(self._checkpoint, f"it has {len(saved)} parameter groups, not {len(self._live.groups)}")
        for at, (names, group) in enumerate(zip(saved, self._live.groups, strict=True)):
            if lacking := sorted(group.keys() - set(names)):
                raise _mismatch(self._checkpoint, f"its group {at} lacks {first_few(lacking)}")
            if surplus := sorted(set(names) - group.keys()):
                raise _mismatch(self._checkpoint, f"its group {at} also has {first_few(surplus)}")

    def _check_codes(self, name: str, found: Reference | Quantized) -> None:
        if isinstance(found, Quantized):
            codes, scales = self._codes_and_scales(found)
            parameter = self._live.parameters[name]
            shape = (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)
            wanted = (torch.uint8, shape, torch.float32, (block_count(torch.Size(shape).numel()),))
            if (codes.dtype, codes.shape, scales.dtype, scales.shape) != wanted:
                raise _mismatch(self._checkpoint, f"the 8-bit state of {name} has another shape")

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
                        raise _mismatch(self._checkpoint, f"it has no {moment} in the shape of {name}")
                if STEP in state:
                    state[STEP] = float(self._checkpoint.resolved(state[STEP]))

    def read(self) -> list[PieceCopy]:
        """Builds the new state, which is whole once the copies that this returns are made."""
        for at, members in enumerate(self._live.groups):
            for name, parameter in members.items():
                if name in self._state and self._groups is not None:
                    build = self._any_state if self._live.algorithm is None else self._native_state
                    self._new[name] = build(name, parameter, self._groups[at])
        plain = (part.plain for target, _ in self._fills for part in target.parts)
        self._memory.make_room(sum(tensor.nbytes for tensor in plain if tensor is not None))
        return fill_in_turn(self._checkpoint, self._fills)

    @property
    def names(self) -> set[str]:
        """The saved tensors of which `read` has checked every piece, on one rank or another."""
        return {source.record.name for _, source in self._fills if isinstance(source, CheckpointTensor)}

    def _native_state(self, name: str, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """The state that our kernels keep for a parameter, in the width that its group asks for now."""
        live = self._live
        saved = dict(self._state[name])
        assert live.algorithm is not None
        settings = live.algorithm.settings(group)
        state: dict[str, Any] = {}
        if not saved:
            return state
        if live.prepared is None or not live.prepared.complete_stored_state(parameter, state, settings):
            self._memory.make_room(len(MOMENTS[settings.rule]) * 4 * parameter.numel())
            if settings.state_bits == 32 and parameter.is_floating_point():
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                state |= {moment: blank_like(parameter, dtype) for moment in MOMENTS[settings.rule]}
            complete_state(state, parameter, live.algorithm, settings)
        for moment in MOMENTS[settings.rule]:
            found = saved.pop(moment)
            if settings.state_bits == 32:
                self._fill(state[moment], found)
                continue
            if isinstance(found, Quantized):
                codes, scales = self._codes_and_scales(found)
            elif isinstance(found, Reference):
                codes, scales = moments.encoded(self._checkpoint.source(found.name), moment in SIGNED)
            else:
                raise _mismatch(self._checkpoint, f"the {moment} of {name} is sparse, which 8 bits cannot hold")
            self._fills += [Fill(share_of(state[moment]), codes), Fill(share_of(state[scale_name(moment)]), scales)]
        if STEP in saved or STEP in state:  # SGD's momentum buffer shows that it has made a step
            state[STEP] = step_counter(saved.pop(STEP, 1))
        saved.pop(MASTER, None)
        return state | self._checkpoint.resolved(saved)  # type: ignore[no-any-return]

    def _codes_and_scales(self, moment: Quantized) -> tuple[TensorSource, TensorSource]:
        return self._checkpoint.source(moment.codes.name), self._checkpoint.source(moment.scales.name)

    def _fill(self, target: Tensor, found: Reference | Quantized | Tensor) -> Tensor:
        source: TensorSource
        if isinstance(found, Quantized):
            source = moments.decoded(*self._codes_and_scales(found), found.signed, as_complex=target.is_complex())
        elif isinstance(found, Reference):
            source = self._checkpoint.source(found.name)
        else:
            source = in_memory(found.to_dense())
        self._fills.append(Fill(share_of(target), source))
        return target

    def _any_state(self, name: str, parameter: Tensor, group: dict[str, Any]) -> Any:
        """Any other optimizer's state for a parameter. What has the parameter's shape is kept as the parameter is."""
        weight = exact_source(parameter)
        saved = self._state[name]
        precision = parameter.dtype if weight is None else weight.dtype
        saved_precision = None
        if name in self._weights and not isinstance(self._live.inner, NativeOptimizer):
            saved_precision = self._checkpoint.tensors[self._weights[name].name].dtype
        on_host = not (group.get("capturable") or group.get("fused"))
        step = saved.get(STEP) if isinstance(saved, dict) and on_host else None

        @functools.cache
        def place(found: Reference | Quantized) -> Tensor:
            dtype = precision
            shape = tuple(parameter.shape)
            if isinstance(found, Reference):
                record = self._checkpoint.tensors[found.name]
                shape = record.shape
                # State that had its weight's precision keeps doing so. Counters are exact as they are.
                counter = found == step or not (shape or shape == parameter.shape)
                if counter or record.dtype != saved_precision or not record.dtype.is_floating_point:
                    dtype = record.dtype
            if weight is not None and shape and shape == parameter.shape:
                return self._fill(Handle(weight.state(weight.geometry, dtype)), found)
            self._memory.make_room(torch.Size(shape).numel() * dtype.itemsize)
            if weight is None and found != step and shape == parameter.shape:
                return self._fill(blank_like(parameter, dtype), found)
            device = "cpu" if found == step else parameter.device
            return self._fill(torch.empty(shape, dtype=dtype, device=device), found)

        return values.resolved(saved, place)

    def install(self) -> None:
        live = self._live
        inner = live.inner
        if not self.fresh:
            inner.state.clear()
            self._checkpoint.pieces.copy(self.read())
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
            live.prepared.rounding_step = self._rounding_step
        (live.prepared or inner).zero_grad()

    def _load_state_dict(self) -> None:
        inner = self._live.inner
        if self._groups is None:
            return inner.load_state_dict(self._rest)
        keys = {name: at for at, name in enumerate(self._live.parameters)}
        pairs = zip(self._groups, self._live.groups, strict=True)
        groups = [settings | {"params": [keys[name] for name in names]} for settings, names in pairs]
        state = self._rest.get("state", {}) | {keys[name]: state for name, state in self._new.items()}
        taken: dict[Any, Any] = {}

        # PyTorch would cast every tensor to its parameter's dtype, so the state travels past it.
        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            given_keys = (key for group in given["param_groups"] for key in group["params"])
            own = dict(zip(given_keys, parameters_of(inner), strict=False))
            taken.update({own.get(key, key): state for key, state in given["state"].items()})
            return given | {"state": {}}

        def put_back(_: Any) -> None:
            inner.state.update(taken)

        with contextlib.ExitStack() as stack:
            if hasattr(inner, "_optimizer_load_state_dict_pre_hooks") and not isinstance(inner, NativeOptimizer):
                stack.enter_context(inner.register_load_state_dict_pre_hook(take))
                stack.enter_context(inner.register_load_state_dict_post_hook(put_back, prepend=True))
            return inner.load_state_dict(self._rest | {"state": state, "param_groups": groups})


def _merged(group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A group with its saved settings."""

    def placed(key: str, value: Any) -> Any:
        now = group.get(key)
        return value.to(now.device) if isinstance(value, Tensor) and isinstance(now, Tensor) else value

    return group | {key: placed(key, value) for key, value in saved.items() if key not in _OWN_SETTINGS}
