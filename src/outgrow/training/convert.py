"""Turns a model's parameters into what the plan says, in place, so that whoever holds one keeps it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from outgrow.checkpoint import Reader
from outgrow.errors import InputError
from outgrow.layout import Box
from outgrow.memory import Access, Store
from outgrow.training.handles import HALF, Handle, Stored, make_trainable
from outgrow.training.planner import Placement, Plan


def become(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Makes `parameter` the tensor `data`, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` refuses a tensor that anything refers to, as recurrent layers and weight_norm do.
    """
    wanted, hooks = parameter.requires_grad, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    new = data if isinstance(data, Handle) else nn.Parameter(data, requires_grad=False)
    if isinstance(new, Handle):
        vars(parameter).update(vars(new), _is_param=True)
    if isinstance(new, Handle) or isinstance(parameter, Handle):
        parameter.__class__, new.__class__ = type(new), type(parameter)
    torch._C._swap_tensor_impl(parameter, new)
    parameter.requires_grad_(wanted)
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]


@contextlib.contextmanager
def empty() -> Iterator[None]:
    """Models built inside have parameters without memory, for `og.prepare(weights=...)` to fill. Buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta and not nn.parameter.is_lazy(parameter):
            become(parameter, torch.empty_like(parameter, device="meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def check_values_exist(model: nn.Module, readers: Mapping[str, Reader]) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and name not in readers:
            raise InputError(
                f"og.prepare(): {name} has no values. Pass weights= with a file that holds it, or create it outside "
                "og.empty() and off the meta device."
            )


def has_16_bit_weights(model: nn.Module) -> bool:
    return any(parameter.dtype in HALF for parameter in model.parameters())


@torch.no_grad()
def convert(model: nn.Module, plan: Plan, store: Store, readers: Mapping[str, Reader]) -> None:
    widened = plan.precision == "fp32" and has_16_bit_weights(model)
    for parameter, placement in zip(model.parameters(), plan.placements, strict=True):
        grad, reader = parameter.grad, readers.get(placement.name)
        if placement.geometry is not None:
            become(parameter, Handle(_stored(parameter, placement, store, reader)))
            make_trainable(parameter)  # type: ignore[arg-type]
            parameter.grad = grad
        else:
            _in_memory(parameter, placement.dtype, plan.device, reader)
            if grad is not None:
                parameter.grad = grad.to(parameter)
    converted: dict[torch.Tensor, torch.Tensor] = {}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer not in converted:
            dtype = torch.float32 if widened and buffer.dtype in HALF else buffer.dtype
            converted[buffer] = _filled(buffer, dtype, plan.device, readers.get(name))
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._buffers[attribute] = converted[buffer]


def _stored(parameter: torch.Tensor, placement: Placement, store: Store, reader: Reader | None) -> Stored:
    geometry = placement.geometry
    assert geometry is not None
    source = Stored(store, geometry, placement.dtype, "weights")
    if placement.has_master:
        source.add_master()
    for index, box in enumerate(geometry.boxes):
        with source.exact.edit(index, Access.REPLACE) as flat:
            if reader is None:
                geometry.shaped(index, flat).copy_(parameter[box.slices()])
            else:
                _read(reader, box, geometry.shaped(index, flat))
    return source


def _in_memory(parameter: torch.Tensor, dtype: torch.dtype, device: torch.device, reader: Reader | None) -> None:
    data = _filled(parameter, dtype, device, reader)
    if data is not parameter:
        become(parameter, data)


def _filled(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, reader: Reader | None) -> torch.Tensor:
    """`tensor` itself wherever it already is what is asked for."""
    if isinstance(tensor, Handle):
        tensor = tensor.clone()
    result = torch.empty_like(tensor, dtype=dtype, device=device) if tensor.is_meta else tensor.to(device, dtype)
    if reader is not None:
        _read(reader, Box.whole(result.shape), result.detach())
    return result


def _read(reader: Reader, box: Box, out: torch.Tensor) -> None:
    staged = out if out.device.type == "cpu" else torch.empty_like(out, device="cpu")
    reader(box, staged)
    if staged is not out:
        out.copy_(staged)
