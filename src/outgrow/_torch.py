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
    from torch._C._distributed_c10d import HashStore as HashStore
    from torch._C._distributed_c10d import PrefixStore as PrefixStore
    from torch._C._distributed_c10d import Store as Store
    from torch._C._distributed_c10d import TCPStore as TCPStore
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    pytree = _pytree
else:
    OpOverload = find("torch._ops:OpOverload")
    OpOverloadPacket = find("torch._ops:OpOverloadPacket")
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")
    HashStore = getattr(torch.distributed, "HashStore", None)  # PyTorch for Windows has none
    PrefixStore = find("torch.distributed:PrefixStore")
    Store = find("torch.distributed:Store")
    TCPStore = find("torch.distributed:TCPStore")
    pytree = find("torch.utils._pytree")

# Tensor subclasses.
make_wrapper_subclass = find("torch:Tensor._make_wrapper_subclass")
swap_tensor_impl = find("torch:_C._swap_tensor_impl")
set_conj = find("torch:_C._set_conj")
set_neg = find("torch:_C._set_neg")
has_compatible_shallow_copy_type = find("torch:_has_compatible_shallow_copy_type")
DisableTorchFunctionSubclass = find("torch:_C.DisableTorchFunctionSubclass")
storage_use_count = find("torch:_C._storage_Use_Count")
dispatch_has_kernel_for_dispatch_key = find("torch:_C._dispatch_has_kernel_for_dispatch_key")
dispatch_key_for_device = find("torch:_C._dispatch_key_for_device")
TensorBase = find("torch:_C.TensorBase")
disabled_torch_function_impl = find("torch:_C._disabled_torch_function_impl")
debug_has_internal_overlap = find("torch:_debug_has_internal_overlap")
is_alias_of = find("torch:_C._is_alias_of")

# Autograd and the transforms over it.
current_graph_task_id = find("torch:_C._current_graph_task_id")
queue_callback = find("torch.autograd:Variable._execution_engine.queue_callback")
are_functorch_transforms_active = find("torch:_C._are_functorch_transforms_active")
is_legacy_batchedtensor = find("torch:_C._functorch.is_legacy_batchedtensor")
disable_dynamo = find("torch:_disable_dynamo")
sequence_nr = find("torch.autograd:_get_sequence_nr")
find("torch.autograd.forward_ad:_current_level")
is_tracing = find("torch:_C._is_tracing")
profiler_enabled = find("torch:_C._autograd._profiler_enabled")
eval_frame = find("torch:_C._dynamo.eval_frame")

# Thread-local modes.
is_fwd_grad_enabled = find("torch:_C._is_fwd_grad_enabled")
set_fwd_grad_enabled = find("torch:_C._set_fwd_grad_enabled")
get_torch_function_state = find("torch:_C._get_torch_function_state")
set_torch_function_state = find("torch:_C._set_torch_function_state")
push_saved_tensors_hooks = find("torch:_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = find("torch:_C._autograd._pop_saved_tensors_default_hooks")
get_current_function_mode_stack = find("torch:overrides._get_current_function_mode_stack")
pop_function_mode = find("torch.overrides:_pop_mode")
push_function_mode = find("torch.overrides:_push_mode")
get_current_dispatch_mode_stack = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
pop_dispatch_mode = find("torch.utils._python_dispatch:_pop_mode")
push_dispatch_mode = find("torch.utils._python_dispatch:_push_mode")
is_torch_function_enabled = find("torch:_C._is_torch_function_enabled")
EnableTorchFunction = find("torch:_C._EnableTorchFunction")
saved_tensors_hooks_is_enabled = find("torch:_C._autograd._saved_tensors_hooks_is_enabled")
top_saved_tensors_default_hooks = find("torch:_C._autograd._top_saved_tensors_default_hooks")
DisableAutocast = find("torch:_C._DisableAutocast")
len_torch_dispatch_stack = find("torch:_C._len_torch_dispatch_stack")
DisableTorchDispatch = find("torch:_C._DisableTorchDispatch")
get_obj_in_tls = find("torch:_C._get_obj_in_tls")
is_key_in_tls = find("torch:_C._is_key_in_tls")
stash_obj_in_tls = find("torch:_C._stash_obj_in_tls")
SetExcludeDispatchKeyGuard = find("torch:_C._SetExcludeDispatchKeyGuard")
remove_obj_from_tls = getattr(torch._C, "_remove_obj_from_tls", None)  # only newer releases have it

# Modules.
NormBase = find("torch.nn.modules.batchnorm:_NormBase")
has_any_global_hook = find("torch.nn.modules.module:_has_any_global_hook")

# Devices.
get_sdp_priority_order = find("torch:_C._get_sdp_priority_order")
set_sdp_priority_order = find("torch:_C._set_sdp_priority_order")
get_default_mps_generator = find("torch:mps._get_default_mps_generator")
init_amx = find("torch:cpu._init_amx")

# Process groups.
get_default_store = find("torch.distributed.distributed_c10d:_get_default_store")
new_process_group_helper = find("torch.distributed.distributed_c10d:_new_process_group_helper")
distributed_world = find("torch.distributed.distributed_c10d:_world")
set_pg_timeout = find("torch.distributed.distributed_c10d:_set_pg_timeout")
# The older names are deprecated where the newer ones exist.
all_gather_single = getattr(torch.distributed, "all_gather_single", None) or find(
    "torch.distributed:all_gather_into_tensor"
)
reduce_scatter_single = getattr(torch.distributed, "reduce_scatter_single", None) or find(
    "torch.distributed:reduce_scatter_tensor"
)

# Optimizers.
foreach_mul = find("torch:_foreach_mul")
foreach_copy_ = find("torch:_foreach_copy_")
foreach_norm = find("torch:_foreach_norm")
fused_adamw_ = find("torch:_fused_adamw_")
fused_adam_ = find("torch:_fused_adam_")
fused_sgd_ = find("torch:_fused_sgd_")
foreach_add_ = find("torch:_foreach_add_")
global_optimizer_pre_hooks = find("torch.optim.optimizer:_global_optimizer_pre_hooks")
global_optimizer_post_hooks = find("torch.optim.optimizer:_global_optimizer_post_hooks")


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return bool(current_graph_task_id() != -1)


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is tracing the current call."""
    return bool(are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0
