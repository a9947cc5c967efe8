"""The fp32 value behind a 16-bit weight.

An fp16 weight's master is an fp32 tensor. A bf16 weight is the upper half of its master already, so only the lower 16
bits are kept, as int16: the weight is rounded to nearest with ties away from zero, and they are the signed remainder.
Where a GPU has room, it keeps an fp32 tensor all the same, since its operators take a dozen passes to join and split.

A bf16 weight can also do without, if it is rounded stochastically: 16 random bits are added to the lower half before
that is cut off, so the weight is right on average. The bits are a hash of a counter, which is `noise` for a tensor's
first element and goes up by one for each. A part of a tensor therefore rounds as it would in the whole.
"""

from enum import IntEnum

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.library import library
from outgrow.kernels.overlap import check_overlap
from outgrow.kernels.table import FORMATS, UNUSED, Table, address

COUNTER_MASK = 0xFFFFFFFF


class MasterKind(IntEnum):
    """`Master` of `csrc/optim/weights.h`."""

    NONE = 0
    FP32 = 1
    FP32_UNLESS_EDITED = 2
    LOW_BITS = 3
    STOCHASTIC = 4


def master_dtype(dtype: torch.dtype, *, on_roomy_gpu: bool = False) -> torch.dtype | None:
    """What a parameter of this dtype keeps beside it to be updated in fp32; None if it needs nothing."""
    if dtype is torch.bfloat16 and not on_roomy_gpu:
        return torch.int16
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else None


def master_kind(param: torch.dtype, master: torch.dtype | None, follow_edits: bool = False) -> MasterKind | None:
    """How C++ reads such a pair; None if it cannot."""
    if param not in FORMATS:
        return None
    if master is None:
        return MasterKind.NONE
    if master is torch.float32:
        return MasterKind.FP32_UNLESS_EDITED if follow_edits else MasterKind.FP32
    return MasterKind.LOW_BITS if (param, master) == (torch.bfloat16, torch.int16) else None


def check_master(call: str, param: Tensor, master: Tensor) -> None:
    if not master.is_floating_point() and (param.dtype, master.dtype) != (torch.bfloat16, torch.int16):
        raise InputError(f"{call}: a {param.dtype} parameter cannot have a {master.dtype} master. Pass a float32 one.")


def join_master(param: Tensor, master: Tensor | None, out: Tensor) -> None:
    """Writes the exact weights into the fp32 tensor `out`."""
    _check("join_master()", param, master, out)
    if not _convert_natively("join_master", param, master, out, written=[out]):
        with torch.no_grad():
            out.copy_(read_weights(param, master).reshape(out.shape))


def split_master(values: Tensor, param: Tensor, master: Tensor | None) -> None:
    """Stores fp32 `values` so that `join_master` returns them exactly."""
    _check("split_master()", param, master, values)
    written = [param] if master is None else [param, master]
    if not _convert_natively("split_master", param, master, values, written):
        with torch.no_grad():
            write_weights(values.reshape(param.shape), param, master)


def round_stochastically(values: Tensor, param: Tensor, noise: int) -> None:
    """Rounds fp32 `values` into the bf16 tensor `param`. `noise` is the counter of the first element."""
    _check("round_stochastically()", param, None, values)
    numel = param.numel()
    target = address(param, torch.bfloat16, numel)
    source = address(values, torch.float32, numel)
    if library() is None or not target or not source:
        with torch.no_grad():
            write_weights(values.reshape(param.shape), param, None, noise)
        return
    form = FORMATS[torch.bfloat16] | MasterKind.STOCHASTIC << 8
    table = Table([numel, form, target, 0, source], [[(2, 1), UNUSED, (4, 1)]])
    table.run("round_stochastically", [noise & COUNTER_MASK])
    torch.autograd.graph.increment_version(param)


def _random_bits(noise: int, like: Tensor) -> Tensor:
    """16 bits for each element. The hash is Chris Wellons' lowbias32, without a last step that leaves these alone."""
    x = torch.arange(noise, noise + like.numel(), device=like.device).bitwise_and_(COUNTER_MASK)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - (1 << 32))):  # negative, so that 64 bits hold the product
        x.bitwise_xor_(x >> shift).mul_(factor).bitwise_and_(COUNTER_MASK)
    return (x >> 16).int().view(like.shape)


def read_weights(param: Tensor, master: Tensor | None, follow_edits: bool = False) -> Tensor:
    """The exact weights in `param`'s shape, by operators. With `follow_edits`, a value written to `param` wins."""
    if master is None:
        return param
    master = master.reshape(param.shape)
    if master.dtype is torch.int16:
        high = param.float()
        whole = (high.view(torch.int32) + master).view(torch.float32)
        return torch.where(whole.isnan(), high, whole)
    return torch.where(master.to(param.dtype) == param, master, param.to(master.dtype)) if follow_edits else master


def write_weights(values: Tensor, param: Tensor, master: Tensor | None, noise: int | None = None) -> None:
    """Stores exact weights, by operators. With `noise`, rounds them stochastically into a bf16 `param` alone."""
    if noise is not None:
        param.copy_(((_bits(values) + _random_bits(noise, values)) & -0x10000).view(torch.float32))
        return
    if master is not None and master.dtype is torch.int16:
        bits = _bits(values)
        master.copy_(bits.reshape(master.shape))  # keeps the lower half
        param.copy_(bits.add_(0x8000).bitwise_and_(-0x10000).view(torch.float32))
        return
    if master is not None:
        master.copy_(values.reshape(master.shape))
    param.copy_(values)


def _bits(values: Tensor) -> Tensor:
    """A copy of the bits of fp32 values, with the one NaN that rounding cannot turn into a number, 0x7FC00000."""
    return values.float().nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)


def _check(call: str, param: Tensor, master: Tensor | None, values: Tensor) -> None:
    lengths = [tensor.numel() for tensor in (param, master, values) if tensor is not None]
    if len(set(lengths)) > 1:
        raise InputError(f"{call}: the tensors have {lengths} elements. Pass tensors of one length.")
    if master is not None:
        check_master(call, param, master)


def _convert_natively(name: str, param: Tensor, master: Tensor | None, values: Tensor, written: list[Tensor]) -> bool:
    kind = master_kind(param.dtype, None if master is None else master.dtype)
    if kind is None or master is None or library() is None:  # without a master it is a plain copy
        return False
    numel = param.numel()
    addresses = [address(t, dtype, numel) for t, dtype in ((param, param.dtype), (master, master.dtype))]
    addresses.append(address(values, torch.float32, numel))
    if not all(addresses):
        return False
    slots = [(tensor.itemsize, 1) for tensor in (param, master, values)]
    table = Table([numel, FORMATS[param.dtype] | kind << 8, *addresses], [slots])
    if not table.is_disjoint():
        check_overlap(f"{name}()", {"the parameter": param, "its master": master}, {})
        return False
    table.run(name, [])
    torch.autograd.graph.increment_version(written)
    return True
