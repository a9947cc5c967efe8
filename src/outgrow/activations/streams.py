"""A random stream for each micro-batch, so that dropout does not depend on whether they take turns.

What a micro-batch draws before it calls the model, such as a diffusion's noise, comes from the global generators in
the plain order. From that call on it has generators of its own, seeded from the global ones and its number.
"""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from outgrow.activations.ambient import AmbientState, generator_state
from outgrow.devices import interface_for


class _Generator(NamedTuple):
    state: AmbientState
    seed: Callable[[int], object]
    draw: Callable[[], object]


def _torch_generator(generator: torch.Generator) -> _Generator:
    def draw() -> object:
        return torch.rand((), generator=generator, device=generator.device)

    return _Generator(generator_state(generator), generator.manual_seed, draw)


def _digest(state: Any, salt: int = 0) -> int:
    data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return xxhash.xxh32_intdigest(data, salt)


class RandomStreams:
    """The streams of one call of `accumulate`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        torch_generators = dict.fromkeys((torch.default_generator, interface_for(device).generator()))
        self.generators = [
            *map(_torch_generator, torch_generators),
            _Generator(generator_state(random), random.seed, random.random),
            _Generator(generator_state(np.random), np.random.seed, np.random.random),
        ]
        self.modules = list(model.modules())
        self._streams: dict[int, RandomStream] = {}

    def read(self) -> list[Any]:
        return [generator.state.read() for generator in self.generators]

    def write(self, states: Sequence[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.state.write(state)

    def start(self, number: int) -> RandomStream:
        """The stream of the micro-batch with this number, from its beginning."""
        stream = self._streams[number] = RandomStream(self, number)
        return stream

    def finish(self) -> None:
        """Advances each global generator that a stream has drawn from, so that the next call gets other streams."""
        for at, generator in enumerate(self.generators):
            if any(stream.has_drawn(at) for stream in self._streams.values()):
                generator.draw()


class RandomStream:
    """One micro-batch's random numbers."""

    def __init__(self, streams: RandomStreams, number: int) -> None:
        self._streams = streams
        self._number = number
        self._first: list[Any] = []  # its generators' states as they were seeded; empty until then
        self._own: list[Any] = []
        self._global: list[Any] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around each stretch of the micro-batch's code."""
        streams = self._streams
        if self._first:
            self._global = streams.read()
            streams.write(self._own)
        else:
            self._watch_for_first_call()
        try:
            yield
        finally:
            if self._first:
                self._own = streams.read()
                streams.write(self._global)
            else:
                self._stop_watching()

    def has_drawn(self, at: int) -> bool:
        return bool(self._first) and _digest(self._own[at]) != _digest(self._first[at])

    def _watch_for_first_call(self) -> None:
        # Straight into the dictionaries: a handle for each module would cost a small model more than its forward.
        for module in self._streams.modules:
            module._forward_pre_hooks[id(self)] = self._branch_off

    def _stop_watching(self) -> None:
        for module in self._streams.modules:
            module._forward_pre_hooks.pop(id(self), None)

    def _branch_off(self, module: nn.Module, args: Any) -> None:
        self._stop_watching()
        self._global = self._streams.read()
        for generator, state in zip(self._streams.generators, self._global, strict=True):
            generator.seed(_digest(state, self._number))
        self._first = self._streams.read()
