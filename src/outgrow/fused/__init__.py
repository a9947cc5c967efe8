"""The native kernels, in place of PyTorch's and of those parts of a model's code that are known to equal them."""

from outgrow.fused.modules import fuse_modules
from outgrow.fused.operators import native_replacements

__all__ = ["fuse_modules", "native_replacements"]
