"""Adam, AdamW, Adagrad and SGD on the native kernels, as drop-in classes and as functions."""

from outgrow.optim.classes import SGD, Adagrad, Adam, AdamW
from outgrow.optim.functional import adagrad_, adam_, unscale_

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "adagrad_", "adam_", "unscale_"]
