"""Every private name of PyTorch's modules that outgrow relies on.

PyTorch may change them in any release, so pyproject.toml bounds its version. Where one is missing all the same, the
first import says so, in place of an AttributeError in the middle of a step.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

import torch

from outgrow.errors import OutgrowError

SUPPORTED_VERSIONS = ">=2.11,<2.15"


def find(name: str) -> Any:
    """The object with this dotted name."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        raise OutgrowError(
            f"outgrow needs {name}, which PyTorch {torch.__version__} does not have. "
            f"Install a release that has it: pip install 'torch{SUPPORTED_VERSIONS}'."
        ) from None


if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.utils import _pytree

    pytree = _pytree
else:
    OpOverload = find("torch._ops:OpOverload")
    OpOverloadPacket = find("torch._ops:OpOverloadPacket")
    pytree = find("torch.utils._pytree")

# Tensor subclasses.
make_wrapper_subclass = find("torch:Tensor._make_wrapper_subclass")
swap_tensor_impl = find("torch:_C._swap_tensor_impl")
set_conj = find("torch:_C._set_conj")
set_neg = find("torch:_C._set_neg")
has_compatible_shallow_copy_type = find("torch:_has_compatible_shallow_copy_type")
DisableTorchFunctionSubclass = find("torch:_C.DisableTorchFunctionSubclass")

# Autograd and the transforms over it.
current_graph_task_id = find("torch:_C._current_graph_task_id")
queue_callback = find("torch.autograd:Variable._execution_engine.queue_callback")
are_functorch_transforms_active = find("torch:_C._are_functorch_transforms_active")
is_legacy_batchedtensor = find("torch:_C._functorch.is_legacy_batchedtensor")
disable_dynamo = find("torch:_disable_dynamo")
sequence_nr = find("torch.autograd:_get_sequence_nr")
find("torch.autograd.forward_ad:_current_level")

# Thread-local modes.
is_fwd_grad_enabled = find("torch:_C._is_fwd_grad_enabled")
set_fwd_grad_enabled = find("torch:_C._set_fwd_grad_enabled")
get_torch_function_state = find("torch:_C._get_torch_function_state")
set_torch_function_state = find("torch:_C._set_torch_function_state")
push_saved_tensors_hooks = find("torch:_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = find("torch:_C._autograd._pop_saved_tensors_default_hooks")

# Modules.
NormBase = find("torch.nn.modules.batchnorm:_NormBase")
has_any_global_hook = find("torch.nn.modules.module:_has_any_global_hook")


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return bool(current_graph_task_id() != -1)


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is tracing the current call."""
    return bool(are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0
