"""What one prepared model needs in order to run on several ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from outgrow import devices
from outgrow._nested import tensors_in
from outgrow._torch import in_backward
from outgrow.comm import Group, Mesh, RankError
from outgrow.parallel.reducer import Reducer
from outgrow.parallel.replicas import Replicas, same_on_all_ranks
from outgrow.parallel.tensor_parallel import made_whole


class ParallelState:
    """One prepared model's place on `mesh`. Every rank of the mesh must build it at the same time.

    `group` is all of the mesh's ranks, and `dp` and `tp` are those along each axis through this rank. `reducer` is
    set for a model that trains.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.group = Group(mesh.ranks, name="og.prepare()")
        self.dp = _along(mesh, "dp")
        self.tp = _along(mesh, "tp")
        self.reducer: Reducer | None = None
        overlaps = "gloo" in self.dp.communicator.transports or (devices.is_gpu(device) and self.dp.size > 1)
        self.replicas = Replicas(self.dp.communicator, overlaps=any(self.group.gather(overlaps)))

    def __deepcopy__(self, memo: object) -> ParallelState:
        """A copy of the model lies on the same ranks, and its weights travel by the same `replicas`."""
        return self

    def close(self) -> None:
        """Wait for what is under way, and take the reducer off the parameters."""
        self.replicas.drop_prefetched()
        if self.reducer is not None:
            self.reducer.close()
            self.reducer = None

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the first one's persistent buffers, as `DistributedDataParallel` does."""
        persistent = (
            buffer
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )
        self.group.broadcast(dict.fromkeys(persistent), "the model's buffers")

    def check_same_batch(self, inputs: Any) -> None:
        """Raise if the tensor-parallel ranks' inputs differ: they compute parts of one result."""
        if self.tp.size == 1:
            return
        plain = [tensor for tensor in tensors_in(inputs) if type(tensor) is torch.Tensor]
        if not same_on_all_ranks(self.tp.communicator, plain, "the model's inputs"):
            raise RankError(
                f"The tensor-parallel ranks {self.tp.ranks} passed different inputs to the model. Choose each "
                "batch by mesh.rank('dp'), not by og.rank()."
            )

    def finish_forward(self, result: Any) -> Any:
        """The model's `result` in plain tensors, which tell the reducer when backward has begun."""
        if self.tp.size > 1:
            result = made_whole(result)
        reducer = self.reducer
        if reducer is not None and not in_backward():
            reducer.end_failed_backward()
            for tensor in tensors_in(result):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: reducer.watch_backward())
        return result

    @contextlib.contextmanager
    def random_stream(self, device: torch.device) -> Iterator[None]:
        """Inside, random numbers agree between tensor-parallel ranks and differ between data-parallel ones.

        The stream is seeded from the caller's, which stays as alike between the ranks as it was.
        """
        if self.tp.size > 1:
            self.tp.broadcast_random_states(_generators(device))
        if self.dp.size == 1:
            yield
            return
        generator = devices.interface_for(device).generator()
        before_seed = generator.get_state()
        seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
        after_seed = generator.get_state()
        start = generator.manual_seed(seed + self.dp.index).get_state()
        try:
            yield
        finally:
            # A model that draws nothing leaves the caller's stream where plain PyTorch would.
            drew = not generator.get_state().equal(start)
            generator.set_state(after_seed if drew else before_seed)

    def same_random_numbers(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return self.group.same_random_numbers(_generators(device))


def _along(mesh: Mesh, axis: str) -> Group:
    return Group(mesh[axis].ranks) if axis in mesh.axes else Group.alone()


def _generators(device: torch.device) -> list[torch.Generator]:
    """The generators that code on `device` draws from: its own, and the CPU's, as for dropping a layer."""
    return list(dict.fromkeys([torch.default_generator, devices.interface_for(device).generator()]))
