"""The ranks that train one model, and what they must agree on."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from outgrow._nested import tensors_in
from outgrow.comm import Communicator, Mesh, RankError, communicator, rank
from outgrow.errors import DiskError, InputError
from outgrow.formats import DamagedCheckpointError
from outgrow.parallel.layouts import made_whole
from outgrow.parallel.reducer import Reducer
from outgrow.parallel.replicas import Replicas, alike

_KINDS = (DamagedCheckpointError, DiskError, InputError)
_teams: weakref.WeakKeyDictionary[nn.Module, Team] = weakref.WeakKeyDictionary()


def team_of(model: nn.Module) -> Team | None:
    return next((_teams[module] for module in model.modules() if module in _teams), None)


@contextlib.contextmanager
def together(ranks: Communicator, what: str) -> Iterator[None]:
    """What fails on one rank in here raises on all, as an error of its kind. No rank may wait for it in the body."""
    try:
        yield
    except Exception as error:
        kind = next((at for at, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        ranks.gather_objects([kind, f"{error}"], tag=what)
        raise
    for member, failure in zip(ranks.ranks, ranks.gather_objects(None, tag=what), strict=True):
        if failure is not None:
            raise _KINDS[failure[0]](f"{what} failed on rank {member}: {failure[1]}")


def _generators(device: torch.device) -> list[torch.Generator]:
    """The device's comes last. Code on a GPU draws from the CPU's too, as for dropping a layer."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def _take_first_ranks_states(ranks: Communicator, generators: list[torch.Generator]) -> None:
    states = [generator.get_state() for generator in generators]
    ranks.broadcast(states, ranks.ranks[0], tag="the random state")
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


class Team:
    def __init__(self, mesh: Mesh) -> None:
        self.everyone = mesh.communicator()
        self.dp, self.tp = (mesh.communicator(a) if a in mesh.axes else communicator([rank()]) for a in ("dp", "tp"))
        self.replicas = Replicas(self.dp)
        self.reducer: Reducer | None = None

    def adopt(self, model: nn.Module, device: torch.device) -> None:
        _teams.update(dict.fromkeys(model.modules(), self))
        aside = "gloo" in self.dp.transports or (device.type == "cuda" and self.dp.size > 1)
        self.replicas.overlaps = any(self.everyone.gather_objects(aside, tag="og.prepare()"))

    def together(self, what: str) -> contextlib.AbstractContextManager[None]:
        return together(self.everyone, what)

    def check_same(self, values: dict[str, str]) -> None:
        first, *others = self.everyone.gather_objects(values, tag="og.prepare()")
        for member, theirs in zip(self.everyone.ranks[1:], others, strict=True):
            for name in (name for name in [*first, *theirs] if first.get(name) != theirs.get(name)):
                raise InputError(
                    f"og.prepare(): the ranks differ in {name}: {first.get(name)} on rank "
                    f"{self.everyone.ranks[0]}, {theirs.get(name)} on rank {member}. Pass the same on every rank."
                )

    @torch.no_grad()
    def take_first_ranks(self, tensors: Iterable[torch.Tensor], tag: str) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor.data)
        for bucket in by_device.values():
            self.everyone.broadcast(bucket, self.everyone.ranks[0], tag=tag)

    def keep_first_ranks_buffers(self, model: nn.Module) -> None:
        saved = (
            buffer
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )
        self.take_first_ranks(dict.fromkeys(saved), "the model's buffers")

    def check_same_batch(self, inputs: Any) -> None:
        """Tensor-parallel ranks compute parts of one result, which is nobody's if their inputs differ."""
        if self.tp.size > 1:
            plain = [tensor for tensor in tensors_in(inputs) if type(tensor) is torch.Tensor]
            if not alike(self.tp, plain, "the model's inputs"):
                raise RankError(
                    f"The tensor-parallel ranks {self.tp.ranks} passed different inputs to the model. Choose each "
                    "batch by mesh.rank('dp'), not by og.rank()."
                )

    @contextlib.contextmanager
    def random_stream(self, device: torch.device) -> Iterator[None]:
        """Inside the model, random numbers agree between tensor-parallel ranks and differ between data-parallel ones.

        The stream is seeded from the caller's, which stays as alike between the ranks as it was.
        """
        if self.tp.size > 1:
            _take_first_ranks_states(self.tp, _generators(device))
        if self.dp.size == 1:
            yield
            return
        generator = _generators(device)[-1]
        before = generator.get_state()
        seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
        after, start = generator.get_state(), generator.manual_seed(seed + self.dp.index).get_state()
        try:
            yield
        finally:
            generator.set_state(before if generator.get_state().equal(start) else after)

    @contextlib.contextmanager
    def same_random_numbers(self, device: torch.device) -> Iterator[None]:
        """All ranks draw the first one's. One whose stream was another goes on with that afterwards."""
        generators = _generators(device)
        before = [generator.get_state() for generator in generators]
        _take_first_ranks_states(self.everyone, generators)
        own = [(g, state) for g, state in zip(generators, before, strict=True) if not g.get_state().equal(state)]
        try:
            yield
        finally:
            for generator, state in own:
                generator.set_state(state)

    def hand_out(self, result: Any) -> Any:
        """A call's result, in plain tensors that tell the reducer when backward has begun."""
        result = made_whole(result) if self.tp.size > 1 else result
        if (reducer := self.reducer) is not None and torch._C._current_graph_task_id() == -1:
            reducer.abandon_backward()
            for tensor in tensors_in(result):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: reducer.watch_backward())
        return result
