"""Boxes of tensors to and from safetensors, in a stream: no call here holds a whole model, or maps a file."""

from outgrow.checkpoint.export import export_model
from outgrow.checkpoint.folders import is_checkpoint, remove_checkpoint
from outgrow.checkpoint.manifest import DamagedCheckpointError
from outgrow.checkpoint.reading import read_extra, verify
from outgrow.checkpoint.stored import Reader
from outgrow.checkpoint.weights import Weights, open_weights

__all__ = [
    "DamagedCheckpointError",
    "Reader",
    "Weights",
    "export_model",
    "is_checkpoint",
    "open_weights",
    "read_extra",
    "remove_checkpoint",
    "verify",
]
