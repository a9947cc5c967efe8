"""`og.save` and `og.load`: between a model with its optimizer, however they are kept, and a checkpoint's boxes."""

from outgrow.training.saving.record import save
from outgrow.training.saving.restore import load

__all__ = ["load", "save"]
