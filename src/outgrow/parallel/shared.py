"""# SHIM: import from `outgrow.parallel`."""

from outgrow.parallel.slabs import Replicated as Replicated
from outgrow.parallel.slabs import Sharded as Sharded
