"""`og.save` and `og.load`: between a model with its optimizer, however they are kept, and a checkpoint's boxes."""

from outgrow.checkpoint.loading import load
from outgrow.checkpoint.saving import save

__all__ = ["load", "save"]
