"""Tensors whose elements live in the store, slab by slab, and are fetched when an operator needs them."""

from outgrow.training.handles import layers as layers  # adds its functions to Handle
from outgrow.training.handles.geometry import Geometry, is_dense, span
from outgrow.training.handles.gradient import HALF, Gradient, Term, gradient_dtype
from outgrow.training.handles.handle import Handle, make_trainable, stored_gradient, whole_source
from outgrow.training.handles.operators import storing_results
from outgrow.training.handles.slabs import Plain, Slabs, Stored, new_key, scratch

__all__ = [
    "HALF",
    "Geometry",
    "Gradient",
    "Handle",
    "Plain",
    "Slabs",
    "Stored",
    "Term",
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
