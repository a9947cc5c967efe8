"""AmbientState that a model's code depends on without being passed it: random generators, and PyTorch's modes."""

import contextlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from outgrow import _torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class AmbientState(NamedTuple):
    """One piece of such state, which can be read and put back."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def is_generator(item: Any) -> bool:
    return issubclass(type(item), _GENERATORS) and not isinstance(item, random.SystemRandom)  # which has no state


def generator_state(generator: Any) -> AmbientState:
    """The state of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return AmbientState(generator.get_state, generator.set_state)
    if isinstance(generator, np.random.Generator):
        return _attribute_state(generator.bit_generator, "state")
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return AmbientState(partial(generator.get_state, legacy=False), generator.set_state)
    return AmbientState(generator.getstate, generator.setstate)


def autocast_as_now(kind: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A function that makes a context in which autocast for this kind of device is as it is now."""
    if not torch.amp.is_autocast_available(kind):
        return contextlib.nullcontext
    dtype = torch.get_autocast_dtype(kind)
    return partial(torch.autocast, kind, dtype, torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())


def _attribute_state(owner: Any, name: str) -> AmbientState:
    return AmbientState(partial(getattr, owner, name), partial(setattr, owner, name))


def requires_grad_state(parameters: list[nn.Parameter]) -> AmbientState:
    """Which of `parameters` train, which decides what is saved. A GAN freezes its critic for a forward pass only."""

    def write(flags: list[bool]) -> None:
        for parameter, flag in zip(parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)

    return AmbientState(lambda: [parameter.requires_grad for parameter in parameters], write)


def stack_state(
    read: Callable[[], list[Any]], pop: Callable[[], object], push: Callable[[Any], object]
) -> AmbientState:
    """A stack of modes, which `read` lists from the bottom."""

    def write(modes: list[Any]) -> None:
        for _ in read():
            pop()
        for mode in modes:
            push(mode)

    return AmbientState(read, write)


_cuda = torch.backends.cuda  # its switches for attention hold on a CPU too
MODES = (
    AmbientState(_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    AmbientState(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    AmbientState(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    AmbientState(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    AmbientState(_torch.get_sdp_priority_order, _torch.set_sdp_priority_order),
    AmbientState(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    AmbientState(torch.get_default_dtype, torch.set_default_dtype),
    AmbientState(torch.get_num_threads, torch.set_num_threads),
    _attribute_state(torch.backends.mkldnn, "enabled"),
    _attribute_state(torch.backends.cudnn, "enabled"),
    _attribute_state(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    _attribute_state(_cuda.matmul, "fp32_precision"),
    stack_state(_torch.get_current_function_mode_stack, _torch.pop_function_mode, _torch.push_function_mode),
    stack_state(_torch.get_current_dispatch_mode_stack, _torch.pop_dispatch_mode, _torch.push_dispatch_mode),
)
