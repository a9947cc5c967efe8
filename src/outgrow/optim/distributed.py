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


def local_gradients(params: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    having = [param for param in params if param.grad is not None]
    return having, [param.grad for param in having]  # type: ignore[misc]


def sum_squares(params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[float]:
    return gradients.sum_squares(grads)
