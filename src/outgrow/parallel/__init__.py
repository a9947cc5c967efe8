"""Training over several ranks: ZeRO along the mesh's "dp" axis, tensor parallelism along its "tp" axis."""

from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.reducer import DistributedGrad, Reducer
from outgrow.parallel.replicas import BUCKET_BYTES, Replicas
from outgrow.parallel.slabs import Replicated, Sharded, exact_source, owned_slabs
from outgrow.parallel.state import ParallelState
from outgrow.parallel.tensor_parallel import TensorParallel, choose_layouts, local_part, made_whole, shaped_like

__all__ = [
    "BUCKET_BYTES",
    "DistributedGrad",
    "ParallelState",
    "Reducer",
    "Replicas",
    "Replicated",
    "Sharded",
    "TensorParallel",
    "ZeroPartition",
    "choose_layouts",
    "exact_source",
    "local_part",
    "made_whole",
    "owned_slabs",
    "shaped_like",
]
