"""Views and in-place operators: a write shows wherever it would in plain PyTorch, under every layout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import outgrow as og
from outgrow.layout import Grid
from outgrow.tensor import cuts, piece
from tests.ranks import run
from tests.tensor.support import data, line, split, whole

VIEWS = {
    "rows": lambda x: x[1:4],
    "stepped columns": lambda x: x[:, ::2],
    "one row": lambda x: x[3],
    "one element": lambda x: x[4, 5],
    "flat": lambda x: x.view(-1),
    "part of flat": lambda x: x.view(-1)[4:23:3],
    "reshaped": lambda x: x.view(6, 5),
    "transposed": lambda x: x.t()[2:],
    "chunk": lambda x: x.chunk(3, 1)[1],
    "diagonal": lambda x: x.diagonal(1),
    "windows": lambda x: x.unfold(1, 2, 3)[1:],
    "strided": lambda x: x[1:].as_strided((2, 3), (7, 2)),
    "complex": lambda x: torch.view_as_complex(x.view(5, 3, 2)).conj().imag,
    "detached": lambda x: x.data,
}


def _writes(dim):
    for name, view in VIEWS.items():
        plain = data(5, 6)
        x = split(plain.clone(), dim)
        views = view(x), view(plain)
        for base, part in zip((x, plain), views, strict=True):
            part.add_(3)
            base.mul_(2)
            part.clamp_(max=6.5)
        assert_close(whole((x, views[0])), (plain, views[1]), msg=name)
        x.redistribute_(og.Layout(line(), {1: "x"} if dim == 0 else {0: "x"}))
        for base, part in zip((x, plain), views, strict=True):
            base.sub_(1)
            part.neg_()
        assert_close(whole((x, views[0])), (plain, views[1]), msg=f"{name}, after redistribute_")


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("dim", [0, 1, None, "sum"])
def test_writes_travel_both_ways(dim, world):
    run(world, _writes, dim)


def _assignments(dim):
    def edit(x):
        y = x * 1
        y[1:3] = 0
        y[:, 4] = x[:, 0] ** 2
        y[0] += x[4]
        y.t()[2:4].mul_(3)
        y[y > 1.5] = -1
        y[torch.tensor([0, 4]), 1] = 5.0
        return y.t_().unsqueeze_(0)

    plain = data(5, 6).requires_grad_()
    x = split(plain.detach(), dim).requires_grad_()
    got, want = edit(x), edit(plain)
    for result in (got, want):
        result.sin().sum().backward()
    assert_close(whole((got, x.grad)), (want, plain.grad))


@pytest.mark.parametrize("dim", [0, 1, "sum"])
def test_assignments_are_differentiable(dim):
    run(2, _assignments, dim)


def _guards():
    x = split(data(5, 6))
    with pytest.raises(og.OutgrowError, match="assembled on demand"):
        piece(x[:4])
    with og.strict(), pytest.raises(og.OutgrowError, match="diagonal"):
        x.diagonal()
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((31,), (1,))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        x.t().view(-1)
    with pytest.raises(og.OutgrowError, match="cannot resize a view"):
        torch.add(x, 1, out=x[:2])
    saved = x.clone().requires_grad_().exp()
    saved[1:4].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    scale = torch.ones((), requires_grad=True)
    product = (x.t().to_local() * scale).sum()
    x[:, 0].mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        assert_close(whole(x.t().reshape(-1).softmax(0)), data(5, 6).t().reshape(-1).softmax(0))


def test_misuse_is_refused_on_all_ranks():
    run(2, _guards)


def _merged_dims_keep_chunk_sizes_in_public():
    x = split(data(5, 3))
    for flat in (x.flatten(), x.flatten() + 0):
        assert flat.dist_layout == x.dist_layout
        assert flat.to_local().equal(data(5, 3).flatten().chunk(2)[og.rank()])


def test_merged_dims_keep_chunk_sizes_in_public():
    run(2, _merged_dims_keep_chunk_sizes_in_public)


@st.composite
def reshapes(draw):
    def shape(primes):
        sizes = [1] * draw(st.integers(1, 4))
        for prime in primes:
            sizes[draw(st.integers(0, len(sizes) - 1))] *= prime
        return sizes

    primes = draw(st.lists(st.sampled_from([2, 2, 3, 5]), max_size=5))
    source, mesh = shape(primes), Grid({axis: draw(st.integers(1, 3)) for axis in "ab"})
    places = {axis: draw(st.integers(0, len(source) - 1)) for axis in draw(st.permutations("ab"))}
    return mesh, [(n, tuple(a for a in places if places[a] == d)) for d, n in enumerate(source)], shape(primes)


@given(reshapes())
def test_a_free_reshape_leaves_every_element_on_its_rank(case):
    mesh, factors, target = case
    found = cuts.unflatten(factors, target, mesh)
    merged = cuts.normal(factors, mesh)
    for rank in mesh.ranks:

        def elements(cut, rank=rank):
            return [i for start, n in cuts.runs(tuple(cut), mesh, rank) for i in range(start, start + n)]

        spans = [mesh.chunk(*factor, rank) for factor in factors]
        everything = torch.arange(math.prod(target)).view([n for n, _ in factors])
        want = everything[tuple(slice(start, start + n) for start, n in spans)].flatten().tolist()
        assert elements(merged) == want
        if found is not None:
            assert elements(f for n, cut in zip(target, found, strict=True) for f in cut or [(n, ())]) == want
