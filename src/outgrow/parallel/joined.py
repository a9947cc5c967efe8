"""# SHIM: import from `outgrow.parallel`."""

from outgrow.parallel.slabs import TensorParallelSlabs
from outgrow.parallel.slabs import exact_source as exact_source

Joined = TensorParallelSlabs
