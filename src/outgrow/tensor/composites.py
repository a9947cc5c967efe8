"""The few operators that PyTorch takes apart before `__torch_dispatch__`, in ways that are wrong for a `DTensor`.

They are caught under the first dispatch key of any tensor subclass. Calls without a `DTensor` go on as they would have.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from outgrow._torch import OpOverload
from outgrow.errors import InputError
from outgrow.tensor.dtensor import DTensor

_aten = torch.ops.aten


def _may_take_data(op: OpOverload, x: Tensor, value: Tensor) -> Any:
    """PyTorch asks this before `x.data = value`, which would leave `x` pointing to no memory."""
    if isinstance(value, DTensor) and not isinstance(x, DTensor):
        raise InputError(
            "x.data = value: x is not distributed, so it cannot take on a DTensor. Replace it, as in "
            "module.weight = nn.Parameter(value), or assign value.to_global()."
        )
    return op.decompose(x, value)


def _split_at(op: OpOverload, x: Tensor, indices: Tensor, dim: int = 0) -> Any:
    """PyTorch reads the indices straight from memory."""
    return op.decompose(x, indices.to_global() if isinstance(indices, DTensor) else indices, dim)


def _rank_into(op: OpOverload, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """For a tensor subclass, PyTorch returns a new tensor and leaves `out` as it was."""
    rank = torch.linalg.matrix_rank(*args, **kwargs)
    if not torch.can_cast(rank.dtype, out.dtype):
        raise RuntimeError(f"{op}: cannot store a rank in an out of dtype {out.dtype}. Pass an integer tensor.")
    return out.resize_(rank.shape).copy_(rank)


_KERNELS: dict[OpOverload, Any] = {
    _aten._has_compatible_shallow_copy_type.default: _may_take_data,
    _aten.tensor_split.tensor_indices_or_sections: _split_at,
    _aten.linalg_matrix_rank.atol_rtol_tensor_out: _rank_into,
    _aten.linalg_matrix_rank.atol_rtol_float_out: _rank_into,
    _aten.linalg_matrix_rank.out: _rank_into,
    _aten.linalg_matrix_rank.out_tol_tensor: _rank_into,
}


def _intercept(op: OpOverload, usual: Any, keys: object, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, DTensor) for arg in (*args, *kwargs.values())):
        return _KERNELS[op](op, *args, **kwargs)
    return usual.call_boxed(keys, *args, **kwargs)


_KEY = "PythonTLSSnapshot"
_library: Any = torch.library
_ATEN = _library.Library("aten", "IMPL")  # A registration lasts as long as this object.
for _op in _KERNELS:
    _ATEN.impl(_op, functools.partial(_intercept, _op, _library.get_kernel(_op, _KEY)), _KEY, with_keyset=True)
