"""Random layouts, and pieces for them, drawn from any `random.Random`."""

import math

import torch

from outgrow.layout import Grid, Layout

MESH_SHAPES = [(1,), (2,), (3,), (4,), (2, 2), (1, 4), (2, 1, 2), (5,), (2, 3), (3, 2), (2, 2, 2), (4, 2), (3, 3)]


def draw_mesh(rng, world_size, kind=Grid):
    shape = rng.choice([shape for shape in MESH_SHAPES if math.prod(shape) <= world_size])
    count = math.prod(shape)
    ranks = rng.sample(range(world_size), count) if rng.random() < 0.4 else range(count)
    return kind(dict(zip("abc", shape, strict=False)), ranks)


def draw_layout(rng, mesh, ndim, sums=True):
    shard, partial = {}, []
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        role = rng.choice(["replicate", *["partial"] * sums, *range(ndim)])
        if role == "partial":
            partial.append(axis)
        elif role != "replicate":
            shard[role] = (*shard.get(role, ()), axis)
    return Layout(mesh, shard, partial)


def draw_case(rng, world_size, kind=Grid, sums=True):
    """A shape and two layouts, now and then on different meshes."""
    shape = tuple(rng.choice([0, *[1, 2, 3, 4, 5, 7, 8, 19] * 3]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3])))
    mesh = draw_mesh(rng, world_size, kind)
    other = draw_mesh(rng, world_size, kind) if rng.random() < 0.25 else mesh
    return shape, draw_layout(rng, mesh, len(shape), sums), draw_layout(rng, other, len(shape), sums)


def make_pieces(shape, layout, dtype=torch.int64):
    """A whole tensor and each rank's piece of it. The values are small integers, so that every sum is exact."""
    generator = torch.Generator().manual_seed(0)
    terms = {term: torch.randint(1, 30, shape, generator=generator) for term in map(layout.term, layout.mesh.ranks)}
    pieces = {r: terms[layout.term(r)][layout.box(shape, r).slices()].to(dtype) for r in layout.mesh.ranks}
    return sum(terms.values()).to(dtype), pieces


def assemble(shape, layout, pieces):
    """The whole tensor that the pieces stand for. Replicas must be identical."""
    whole, seen = pieces[layout.mesh.ranks[0]].new_zeros(shape), {}
    for rank in layout.mesh.ranks:
        box = layout.box(shape, rank)
        assert pieces[rank].shape == box.shape
        if (box, layout.term(rank)) not in seen:
            whole[box.slices()] += pieces[rank]
        assert pieces[rank].equal(seen.setdefault((box, layout.term(rank)), pieces[rank]))
    return whole


def numel_sent(plan, rank):
    return sum(t.box.numel for t in plan.fetch + plan.share if rank in t.sources and rank != t.destination)
