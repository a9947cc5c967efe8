"""The native kernels, in place of PyTorch's and of those parts of a model's code that are known to equal them."""

from outgrow.training.fused.modules import fuse_modules
from outgrow.training.fused.operators import use_native_operators

__all__ = ["fuse_modules", "use_native_operators"]
