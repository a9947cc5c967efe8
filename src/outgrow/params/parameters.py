"""Changes to an `nn.Parameter` in place, so that whoever holds the parameter keeps it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from outgrow import system
from outgrow._torch import swap_tensor_impl
from outgrow.params.geometry import span
from outgrow.params.handle import Handle
from outgrow.tensor.dtensor import DTensor, GradientHook


def replace_data(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Makes `parameter` the tensor `data`, of that tensor's class, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` refuses a tensor that anything refers to, as recurrent layers and weight_norm do.
    """
    requires_grad = parameter.requires_grad
    backward_hooks = parameter._backward_hooks
    accumulate_hooks = parameter._post_accumulate_grad_hooks
    new = nn.Parameter(data, requires_grad=False) if type(data) is torch.Tensor else data
    if type(new) is not nn.Parameter:
        vars(parameter).update(vars(new), _is_param=True)
    if type(new) is not nn.Parameter or isinstance(parameter, Handle | DTensor):
        parameter.__class__, new.__class__ = type(new), type(parameter)
    if type(parameter) is nn.Parameter:
        for name in ("source", "_is_param", "_state", "_gradient_hook"):  # what a handle or a DTensor had put there
            vars(parameter).pop(name, None)
        hooks = backward_hooks or {}
        for key in [key for key, hook in hooks.items() if isinstance(hook, GradientHook)]:
            del hooks[key]
    swap_tensor_impl(parameter, new)
    # Also an empty table: PyTorch connects one to the tensor only when it is assigned, and later hooks go into it.
    if backward_hooks is not None:
        parameter._backward_hooks = backward_hooks
    if accumulate_hooks is not None:
        parameter._post_accumulate_grad_hooks = accumulate_hooks
    parameter.requires_grad_(requires_grad)


@contextlib.contextmanager
def empty() -> Iterator[None]:
    """Models built inside have parameters without memory, for `og.prepare(weights=...)` to fill. Buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta and not nn.parameter.is_lazy(parameter):
            replace_data(parameter, torch.empty_like(parameter.detach(), dtype=parameter.dtype, device="meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def page_out_if_mapped(tensor: torch.Tensor, files: Sequence[range]) -> bool:
    """Drops the tensor's pages from resident memory if they belong to one of the mapped `files`, and says whether."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    address = tensor.data_ptr()
    if not any(address in file for file in files):
        return False
    first, end = span(tensor)
    system.page_out(address, (end - first) * tensor.dtype.itemsize)
    return True
