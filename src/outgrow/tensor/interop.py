"""To and from PyTorch's own DTensor, which is imported only here because that is slow."""

import functools

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor as TorchDTensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.tensor.create import from_local
from outgrow.tensor.dtensor import DTensor
from outgrow.tensor.spec import require_present


def to_torch(x: DTensor) -> TorchDTensor:
    require_present(x._state.spec, "to_torch")
    mesh, partial = x.dist_layout.mesh, x.dist_layout.partial
    assert isinstance(mesh, comm.Mesh)
    # PyTorch splits a dim over several axes in the order of the mesh only.
    layout = Layout(mesh, {d: sorted(a, key=mesh.axes.index) for d, a in x.dist_layout.shard.items()}, partial)
    if layout != x.dist_layout:
        x = x.redistribute(layout)
    dims = {axis: dim for dim, axes in layout.shard.items() for axis in axes}
    placements = [
        Shard(dims[axis]) if axis in dims else Partial() if axis in partial else Replicate() for axis in mesh.axes
    ]
    groups = tuple(mesh.group(axis) for axis in mesh.axes)
    device_mesh = _device_mesh(mesh, groups, x.device.type)
    stride = x._state.spec.dense().stride
    return TorchDTensor.from_local(x.to_local(), device_mesh, placements, shape=x.shape, stride=stride)


@functools.lru_cache(maxsize=64)
def _device_mesh(mesh: comm.Mesh, groups: tuple[torch.distributed.ProcessGroup, ...], device_type: str) -> DeviceMesh:
    ranks = torch.tensor(mesh.ranks, dtype=torch.int).reshape(mesh.shape)
    return DeviceMesh.from_group(list(groups), device_type, mesh=ranks, mesh_dim_names=mesh.axes)


def from_torch(x: TorchDTensor) -> DTensor:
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
    return from_local(
        local if local.numel() else local.reshape(layout.box(x.shape, comm.rank()).shape), layout, x.shape
    )
