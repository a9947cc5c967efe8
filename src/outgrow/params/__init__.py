"""Parameters, gradients and optimizer state whose elements live in the store.

Such a tensor has three layers:

- A `Handle` is what PyTorch and the user see: a tensor without memory, whose data is fetched when an operator runs.
- Its `source`, a `Slabs`, hands the data out one slab at a time. A slab is a run of rows, cut by a `Geometry`.
- The store keeps each slab in a block: on the GPU, in RAM or on disk.
"""

from outgrow.params import layers as layers  # adds its functions to Handle
from outgrow.params.codecs import BlockCodec, Codec, Encoded, PlainCodec, held_here
from outgrow.params.geometry import Geometry, is_dense, span
from outgrow.params.gradient import HALF, Gradient, LazyGrad, gradient_dtype
from outgrow.params.handle import Handle, make_trainable, stored_gradient, whole_source
from outgrow.params.operators import computing_in_16_bits, storing_results
from outgrow.params.parameters import empty, page_out_if_mapped, replace_data
from outgrow.params.slabs import Plain, Slabs, Stored, new_key, scratch

__all__ = [
    "HALF",
    "BlockCodec",
    "Codec",
    "Encoded",
    "Geometry",
    "Gradient",
    "Handle",
    "LazyGrad",
    "Plain",
    "PlainCodec",
    "Slabs",
    "Stored",
    "computing_in_16_bits",
    "empty",
    "gradient_dtype",
    "held_here",
    "is_dense",
    "make_trainable",
    "new_key",
    "page_out_if_mapped",
    "replace_data",
    "scratch",
    "span",
    "stored_gradient",
    "storing_results",
    "whole_source",
]
