"""Runs real code on tensors without memory, to see what it would allocate and compute.

Every tensor is an ordinary CPU tensor, so the code takes the branches that it takes in training. But an operator's
result is *hollow*: mapped, never written, and so not resident. It reads as zeros. Only small integer results, such as
positions and masks, are really computed, because models branch on them. PyTorch's fake tensors would not do:
transformers builds other attention masks for those, and the fused layers refuse them.
"""

import itertools
import mmap
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from outgrow import system
from outgrow._torch import TorchDispatchMode, pytree
from outgrow.kernels.attention import has_kernel_for
from outgrow.kernels.launch import dry_run
from outgrow.memory import MIB

aten = torch.ops.aten
_LARGEST_COMPUTED_BYTES = 8 * MIB
# For each matrix product, the position of its left operand.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def hollow(like: Tensor) -> Tensor:
    """A CPU tensor with the layout of `like`, in a storage of the same size that takes no memory."""
    nbytes = max(like.untyped_storage().nbytes(), like.itemsize)
    pages = mmap.mmap(-1, nbytes) if is_computed(like) else system.map_zeros(nbytes)
    flat = torch.frombuffer(pages, dtype=like.dtype)
    return flat.as_strided(like.shape, like.stride(), like.storage_offset()).data


def meta_like(tensor: Tensor) -> Tensor:
    """A meta tensor with the layout of `tensor`, in a storage of the same size."""
    flat = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_computed(tensor: Tensor) -> bool:
    """Whether a dry run gives a result like this one its real values."""
    return not tensor.is_floating_point() and tensor.nbytes <= _LARGEST_COMPUTED_BYTES


class DryRun(TorchDispatchMode):
    """Inside, operators make hollow results, and their bytes and arithmetic are counted.

    With `upcasts_attention` and `upcasts_products`, those operators are counted with fp32 copies of their activations.
    """

    def __init__(self, *, upcasts_attention: bool = False, upcasts_products: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.product_flops = 0
        self.attention_flops = 0  # forward only
        self.alive_bytes = 0
        self._upcasts_attention = upcasts_attention
        self._upcasts_products = upcasts_products
        self._changes = [0]  # of the bytes that are allocated, in the order of time
        self._births: dict[int, int] = {}  # for each living storage, its place in `_changes`
        self._layouts: dict[Any, Any] = {}

    def __enter__(self) -> "DryRun":
        self._token = dry_run.set(True)
        return super().__enter__()  # type: ignore[no-any-return, no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        dry_run.reset(self._token)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def birth(self, tensor: Tensor) -> int | None:
        """A number that is unique to the tensor's storage, or None if that is older than this run, as weights are."""
        return self._births.get(tensor.untyped_storage()._cdata)

    def peak_bytes(self, leave_out: Iterable[Tensor] = ()) -> int:
        """The most that was allocated at one moment, without the living tensors `leave_out`."""
        births = {self.birth(tensor) for tensor in leave_out}
        return max(itertools.accumulate(0 if time in births else change for time, change in enumerate(self._changes)))

    def track(self, tensor: Tensor) -> Tensor:
        """Counts the tensor's storage from now until it dies."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._births:
            self._births[storage._cdata] = len(self._changes)
            self._changes.append(storage.nbytes())
            self.alive_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        return tensor

    def _free(self, address: int, nbytes: int) -> None:
        del self._births[address]
        self._changes.append(-nbytes)
        self.alive_bytes -= nbytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if func._schema.is_mutable:
            result = kwargs.get("out", args[0])
            if all(map(is_computed, operands)):
                func(*args, **kwargs)
        else:
            result = pytree.tree_map_only(Tensor, self.track, self._result(func, args, kwargs, leaves))
        self._count(func, args, operands, result)
        return result

    def _result(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        # Most meta kernels are slow Python, and every layer asks them the same.
        key = (func, *kwargs, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves))
        if key not in self._layouts:
            self._layouts[key] = _on_meta(func, args, kwargs)
        layouts = self._layouts[key]
        tensors = [leaf for leaf in (*pytree.tree_leaves(layouts), *leaves) if isinstance(leaf, Tensor)]
        if layouts is None or all(map(is_computed, tensors)):
            return func(*args, **kwargs)
        return pytree.tree_map_only(Tensor, hollow, layouts)

    def _count(self, func: Any, args: Any, operands: list[Tensor], result: Any) -> None:
        upcast = []
        if (left := _PRODUCTS.get(func.overloadpacket)) is not None:
            self.product_flops += 2 * args[left].numel() * args[left + 1].shape[-1]
            upcast = operands if self._upcasts_products else []
        elif func.overloadpacket is _ATTENTION:
            # Two products, which under a causal mask have half of the keys on average.
            is_causal = len(args) > 4 and args[4]
            self.attention_flops += (2 if is_causal else 4) * args[0].numel() * args[1].shape[-2]
        if self._upcasts_attention and func.__name__.startswith(_ATTENTION.__name__):
            upcast = [*operands, *result]
            if has_kernel_for(args[0]):  # which makes only its gradients in fp32
                upcast = [] if func.overloadpacket is _ATTENTION else list(result)
        if nbytes := sum(4 * x.numel() for x in upcast if x.itemsize == 2 and self.birth(x) is not None):
            self._changes += [nbytes, -nbytes]


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    """The operator's results as meta tensors, or None if their sizes depend on the values."""
    if func.overloadpacket is aten._grouped_mm:  # its meta kernel takes only what a GPU does
        left, right, offsets = args[:3]
        groups = () if right.ndim == 3 else (len(offsets),)
        return left.new_empty((*groups, len(left), right.shape[-1]), device="meta")
    if "device" in kwargs:
        kwargs = kwargs | {"device": "meta"}
    try:
        args, kwargs = pytree.tree_map_only(Tensor, meta_like, (args, kwargs))
        return func(*args, **kwargs)
    except (RuntimeError, NotImplementedError):
        if _NEEDS_VALUES.isdisjoint(func.tags):
            raise
        return None
