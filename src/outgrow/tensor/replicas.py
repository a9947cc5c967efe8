"""Keeping replicas equal through random operators."""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from outgrow import comm
from outgrow.layout import Grid
from outgrow.tensor.cuts import Axes
from outgrow.tensor.move import communicator


@contextlib.contextmanager
def agreeing(mesh: Grid, axes: Axes, device: torch.device, generator: torch.Generator | None) -> Iterator[None]:
    """Makes the ranks on `axes` draw the same numbers. Any that were seeded otherwise borrow the first one's stream."""
    if mesh.size(axes) == 1:
        yield
        return
    if generator is None and device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    elif generator is None:
        generator = torch.default_generator
    own, group = generator.get_state(), communicator(mesh, axes)
    digests = group.gather_objects(zlib.crc32(own.numpy().tobytes()), tag="random seeds")
    if all(digest == digests[0] for digest in digests):
        yield
        return
    first = group.ranks[0]
    borrowed = own.to(device, copy=True)
    group.broadcast(borrowed, first, tag="random seeds")
    generator.set_state(borrowed.cpu())
    try:
        yield
    finally:
        if comm.rank() != first:
            generator.set_state(own)
