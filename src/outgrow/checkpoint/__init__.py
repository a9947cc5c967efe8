"""Boxes of tensors to and from safetensors, in a stream: no call here holds a whole model, or maps a file."""

from outgrow.checkpoint.export import export_model
from outgrow.checkpoint.stored import Reader
from outgrow.checkpoint.weights import Weights, open_weights

__all__ = ["Reader", "Weights", "export_model", "open_weights"]
