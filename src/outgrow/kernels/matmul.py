"""The matrix product that training uses."""

from typing import Literal

from torch import Tensor


def backend() -> Literal["native", "torch"]:
    """Who runs large fp32 products on this machine."""
    return "torch"


def addmm_(out: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """`out = beta * out + alpha * a @ b`, in `out`'s precision. With `beta=0`, what `out` held is ignored."""
    return out.addmm_(a.to(out.dtype), b.to(out.dtype), alpha=alpha, beta=beta)
