"""Runs the kernels on the local pieces of distributed tensors."""

from collections.abc import Sequence

from torch import Tensor

from outgrow.kernels import gradients
from outgrow.kernels.quantize import Blocks
from outgrow.kernels.update import update as update


class Whole:
    def piece(self, tensor: Tensor) -> Tensor:
        return tensor

    read = wrap = piece

    def blocks(self) -> Blocks | None:
        return None


def sharding_of(tensor: Tensor) -> Whole:
    return Whole()


def conform(params: Sequence[Tensor], grads: list[Tensor]) -> list[Tensor]:
    return grads


def sum_squares(params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[float]:
    return gradients.sum_squares(grads)
