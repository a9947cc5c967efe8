"""Boxes of tensors to and from safetensors, in a stream: no call here holds a whole model, or maps a file."""

from outgrow.formats.export import export_model
from outgrow.formats.folders import is_checkpoint, remove_checkpoint
from outgrow.formats.manifest import DamagedCheckpointError
from outgrow.formats.reading import read_extra, verify
from outgrow.formats.stored import Reader
from outgrow.formats.weights import Weights, open_weights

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
