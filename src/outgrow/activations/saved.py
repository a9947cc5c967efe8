"""What spilling and recomputation share: a tensor that autograd has saved, and a checksum of its values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from outgrow import _torch
from outgrow.kernels.launch import dry_run
from outgrow.tensor import DTensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_COLUMNS = 1021  # a prime, so that the rows of a tensor do not line up with these
_MIXER = 0x2545F4914F6CDD1D  # any large odd number


class SavedTensor:
    """A tensor that is saved for backward. Hooks turn off PyTorch's check that it has not changed, so this makes it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.alias = tensor.detach()
        self.version = tensor._version

    @property
    def unchanged(self) -> bool:
        return self.alias._version == self.version

    def drop_data(self) -> None:
        """From now on the alias shares the tensor's version counter, but not its memory."""
        self.alias.data = self.alias.new_empty(0)

    def check_version(self) -> None:
        if not self.unchanged:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"{self.alias.dtype} tensor is at version {self.alias._version}; expected version {self.version}. "
                "Change a copy of it, or change it after backward."
            )

    def unpack(self) -> torch.Tensor:
        self.check_version()
        return self.alias


class SavedShard(SavedTensor):
    """A saved distributed tensor: a `shell` with its version counter, this rank's piece, and the way back."""

    def __init__(self, shell: DTensor, piece: SavedTensor, rebuild: Callable[[torch.Tensor], DTensor]) -> None:
        self.alias = shell
        self.version = shell._version
        self._piece = piece
        self._rebuild = rebuild

    def unpack(self) -> torch.Tensor:
        self.check_version()
        return self._rebuild(self._piece.unpack())


def hooks_allowed() -> bool:
    """Whether saved-tensor hooks may be set here. The transforms of `torch.func` forbid them."""
    return bool(_torch.saved_tensors_hooks_is_enabled())


def hooks_in_force() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    """The innermost pack and unpack hooks, if there are any."""
    return _torch.top_saved_tensors_default_hooks(True) or None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has elements, and its storage, offset, shape and strides are all that there is to it."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor() or tensor.is_meta) and tensor.numel() > 0


def checksum(tensor: torch.Tensor) -> int | torch.Tensor:
    """A hash of a plain tensor's bits, in their order in memory. On a GPU it is a tensor, so the host need not wait."""
    if dry_run.get():
        return 0
    if not tensor.is_contiguous():
        # A transposed or broadcast tensor is read where it is. Only one with gaps is copied.
        dims = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
        strides = [stride for stride, _ in dims]
        tensor = tensor.as_strided([size if stride else 1 for stride, size in dims], strides).contiguous()
    flat = tensor.as_strided([tensor.numel()], [1])
    if not flat.is_cpu:
        return checksum_by_operators(flat)
    # `numpy()` would forbid resizing the tensor for good.
    return xxhash.xxh3_64_intdigest(np.from_dlpack(flat.view(torch.uint8)).data)


def checksum_by_operators(flat: torch.Tensor) -> torch.Tensor:
    """Lays the bits out as a matrix, and hashes the sums of its rows and columns. A move changes one or the other."""
    words = flat.view(_INTEGERS.get(flat.itemsize, torch.int64))
    if whole := len(words) - len(words) % _COLUMNS:
        matrix = words[:whole].view(-1, _COLUMNS)
        words = torch.cat([matrix.sum(0, dtype=words.dtype), matrix.sum(1, dtype=words.dtype), words[whole:]])
    # In place, since a GPU that keeps no record of its peak may hide short-lived temporaries from the budget.
    mixed = torch.arange(len(words), device=flat.device).mul_(_MIXER).add_(words).mul_(_MIXER)
    return mixed.bitwise_xor_(mixed >> 29).mul_(_MIXER).sum()
