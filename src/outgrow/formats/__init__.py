"""Tensors to and from files, in a stream: no call here holds a whole model, or maps a file.

Pretrained weights come in through `sources`, `weight_file`, `quantised` and `weights`, and go out through `export`. A
checkpoint is specified by `manifest` and `values`. All read tensors through the one protocol of `tensors`.
"""

from outgrow.formats.checkpoint_reader import read_extra as read_extra
from outgrow.formats.checkpoint_reader import verify as verify
from outgrow.formats.checkpoint_writer import remove_checkpoint as remove_checkpoint
from outgrow.formats.manifest import DamagedCheckpointError as DamagedCheckpointError
from outgrow.formats.manifest import is_checkpoint as is_checkpoint
from outgrow.formats.tensors import Reader as Reader
from outgrow.formats.tensors import TensorSource as TensorSource
from outgrow.formats.weights import open_weights as open_weights
