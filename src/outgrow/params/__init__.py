"""Tensors whose elements live in the store, slab by slab, and are fetched when an operator needs them."""

from outgrow.params import layers as layers  # adds its functions to Handle
from outgrow.params.geometry import Geometry, is_dense, span
from outgrow.params.gradient import HALF, Gradient, LazyGrad, gradient_dtype
from outgrow.params.handle import Handle, make_trainable, stored_gradient, whole_source
from outgrow.params.operators import storing_results
from outgrow.params.slabs import Plain, Slabs, Stored, new_key, scratch

__all__ = [
    "HALF",
    "Geometry",
    "Gradient",
    "Handle",
    "LazyGrad",
    "Plain",
    "Slabs",
    "Stored",
    "gradient_dtype",
    "is_dense",
    "make_trainable",
    "new_key",
    "scratch",
    "span",
    "stored_gradient",
    "storing_results",
    "whole_source",
]
