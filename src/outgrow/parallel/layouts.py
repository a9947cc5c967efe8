"""# SHIM: import from `outgrow.parallel`."""

from outgrow.parallel.tensor_parallel import TensorParallel as TensorParallel
from outgrow.parallel.tensor_parallel import choose_layouts as choose_layouts
from outgrow.parallel.tensor_parallel import local_part as local_part
from outgrow.parallel.tensor_parallel import made_whole as made_whole
from outgrow.parallel.tensor_parallel import shaped_like as shaped_like
