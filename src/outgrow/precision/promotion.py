"""Lets a 16-bit model take inputs of a wider dtype, without rounding them first.

Rounding an input at the door would turn a timestep of 998 into 1000 and a label of 2027 into 2024. So inputs go in as
they are, and autocast rounds them where it would in plain PyTorch. A few operators then meet two dtypes that neither
they nor autocast reconcile: `index_add`, a product in a custom function's backward. `PromoteDtypes` mends those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from outgrow._nested import tensors_in
from outgrow.precision.casts import cast


class PromoteDtypes(TorchFunctionMode):
    """Calls a function again, with its floating operands in one dtype, if it refused them for being in several."""

    def __init__(self) -> None:
        super().__init__()
        self._ran_without_grad = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._ran_without_grad |= not torch.is_grad_enabled()
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            dtypes = [tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
            if len(set(dtypes)) < 2 or "type" not in str(error).lower():
                raise
        name = getattr(func, "__name__", "")
        if kwargs.get("out") is not None:
            dtype = kwargs["out"].dtype
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            dtype = dtypes[0]  # the tensor that is written to has to stay itself
        else:
            dtype = functools.reduce(torch.promote_types, dtypes)
        args, kwargs = cast((args, kwargs), dtype)
        return func(*args, **kwargs)

    def cover_backward(self, inputs: Any, outputs: Any) -> None:
        """Turns this mode on in the backward of each custom autograd function between `inputs` and `outputs`."""
        if not self._ran_without_grad:  # as the forward of every such function does
            return
        seen = {None, *(tensor.grad_fn for tensor in tensors_in(inputs))}
        nodes = [tensor.grad_fn for tensor in tensors_in(outputs)]
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            nodes.extend(following for following, _ in node.next_functions)
            if isinstance(node, BackwardCFunction) and not type(node).__module__.startswith("outgrow."):
                node.register_prehook(self._enter)
                node.register_hook(self._exit)

    def _enter(self, *gradients: Any) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def _exit(self, *gradients: Any) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
