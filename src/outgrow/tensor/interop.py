"""Pieces and layouts, to and from PyTorch's own DTensor, which is imported only here because that is slow."""

import functools

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor as TorchDTensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.tensor.spec import Spec


def assemble(local: torch.Tensor, spec: Spec) -> TorchDTensor:
    """PyTorch's tensor of which `local` is this rank's piece. `spec` must name a dim's axes in the mesh's order."""
    mesh = spec.mesh
    assert isinstance(mesh, comm.Mesh)
    placements: dict[str, Placement] = dict.fromkeys(mesh.axes, Replicate())
    placements.update(dict.fromkeys(spec.partial, Partial()))
    placements.update({axis: Shard(dim) for dim, axes in spec.layout.shard.items() for axis in axes})
    device_mesh = _device_mesh(mesh, tuple(map(mesh.group, mesh.axes)), local.device.type)
    shape = torch.Size(spec.shape)
    return TorchDTensor.from_local(local, device_mesh, [*placements.values()], shape=shape, stride=spec.dense().stride)


@functools.lru_cache(maxsize=64)
def _device_mesh(mesh: comm.Mesh, groups: tuple[torch.distributed.ProcessGroup, ...], device_type: str) -> DeviceMesh:
    ranks = torch.tensor(mesh.ranks, dtype=torch.int).reshape(mesh.shape)
    return DeviceMesh.from_group(list(groups), device_type, mesh=ranks, mesh_dim_names=mesh.axes)


def take_apart(x: TorchDTensor) -> tuple[torch.Tensor, Layout]:
    """This rank's piece of PyTorch's tensor, and its layout. What no `Layout` can express is gathered."""
    if not isinstance(x, TorchDTensor):
        raise InputError(f"from_torch(): got a {type(x).__name__}. Pass a torch.distributed.tensor.DTensor.")
    kept: list[Placement] = [p if type(p) is Shard or p == Partial("sum") else Replicate() for p in x.placements]
    if kept != list(x.placements):
        x = x.redistribute(placements=kept)
    device_mesh = x.device_mesh
    names = device_mesh.mesh_dim_names or tuple(f"axis{i}" for i in range(device_mesh.ndim))
    mesh = comm.Mesh(dict(zip(names, device_mesh.shape, strict=True)), device_mesh.mesh.flatten().tolist())
    shard: dict[int, list[str]] = {}
    for name, placement in zip(names, kept, strict=True):
        if isinstance(placement, Shard):
            shard.setdefault(placement.dim % x.ndim, []).append(name)
    layout = Layout(mesh, shard, [name for name, p in zip(names, kept, strict=True) if p.is_partial()])
    gradients = [Replicate() if placement.is_partial() else placement for placement in kept]
    local = x.to_local(grad_placements=gradients)
    # PyTorch may give an empty piece any shape, and the result of a collective that is still running.
    local = local.wait() if hasattr(local, "wait") else local
    if not local.numel():
        local = local.reshape(layout.box(x.shape, comm.rank()).shape)
    return local, layout
