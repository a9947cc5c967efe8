"""The old place of `LazyTensor`."""

from outgrow.formats.tensors import LazyTensor

Stored = LazyTensor  # SHIM
