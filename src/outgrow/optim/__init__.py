"""Adam, AdamW, Adagrad and SGD on the native kernels, as drop-in classes and as functions."""

from outgrow.optim.classes import SGD, Adagrad, Adam, AdamW

__all__ = ["SGD", "Adagrad", "Adam", "AdamW"]
