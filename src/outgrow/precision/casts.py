"""Where 16-bit weights meet fp32 tensors.

Autocast settles that for matmul, convolution and attention. The functions here take operands of one dtype only, and
autocast leaves them alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from outgrow._nested import map_tensors, tensors_in
from outgrow.params import HALF, Handle, Slabs


def converter(dtype: torch.dtype | None, device: torch.device | None = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function that puts a floating tensor in `dtype`, and any tensor on `device`."""
    return lambda tensor: tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)


def cast(value: Any, dtype: torch.dtype) -> Any:
    """`value`, with every floating tensor in it in `dtype`."""
    return map_tensors(converter(dtype), value)


@torch.no_grad()
def refine(master: Slabs, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Takes `values` into `master` wherever the two differ by no more than rounding to `dtype` does."""
    limits = torch.finfo(dtype)
    for index, box in enumerate(master.geometry.boxes):
        given = values[box.slices()].to(master.store.device, torch.float32, copy=True)
        with master.edit(index) as flat:
            now = master.geometry.shaped(index, flat)
            now.copy_(given.where(given.isclose(now, limits.eps, limits.eps * limits.tiny), now))


def _norm(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A norm over mixed dtypes, in fp32, so that fp32 statistics keep their bits and are updated in place."""
    tensors = tensors_in((args, kwargs))
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 or dtypes.isdisjoint(HALF):
        return NotImplemented
    has_statistics = func in (F.batch_norm, F.instance_norm) and len(args) > 2 and args[1] is not None
    if has_statistics and args[1].dtype in HALF:
        return func(*cast(args, args[1].dtype), **cast(kwargs, args[1].dtype)).to(tensors[0].dtype)
    # Batch norm takes 16-bit input beside fp32 weights, and then saves half as much for backward.
    first = args[:1] if func is F.batch_norm else cast(args[:1], torch.float32)
    return func(*first, *cast(args[1:], torch.float32), **cast(kwargs, torch.float32)).to(tensors[0].dtype)


def _layer(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A layer over mixed dtypes, in its weights' 16 bits. A hidden state from `torch.zeros`, for one, is fp32."""
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    dtype = next((t.dtype for t in tensors if isinstance(t, Handle) and t.dtype in HALF), None)
    if dtype is None or all(tensor.dtype == dtype for tensor in tensors):
        return NotImplemented
    with torch.autocast(tensors[0].device.type, enabled=False):
        return func(*cast(args, dtype), **cast(kwargs, dtype))


_NORMS = (F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm, F.instance_norm)
_LAYERS: tuple[Callable[..., Any], ...] = (
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
    *(torch.bilinear, F.embedding_bag),
    # Autocast covers these, but is off in a method that is not `forward`, and in the user's code around the model.
    *(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.addmm, torch.einsum),
    *(torch.conv1d, torch.conv2d, torch.conv3d),
)
Handle.functions.update({func: functools.partial(_norm, func) for func in _NORMS})
Handle.functions.update({func: functools.partial(_layer, func) for func in _LAYERS})
