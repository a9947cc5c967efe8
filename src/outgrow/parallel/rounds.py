"""# SHIM: import from `outgrow.parallel`."""

from outgrow.parallel.reducer import DistributedGrad

Unreduced = DistributedGrad
