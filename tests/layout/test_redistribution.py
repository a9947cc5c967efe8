"""The planner, checked by carrying its plans out on a dict of pieces in one process."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outgrow.layout import Grid, Layout, plan_redistribution
from tests.layout.cases import assemble, draw_case, make_pieces, numel_sent

randoms = st.randoms(use_true_random=True)
UNWRITTEN = -1


def carry_out(plan, old):
    shape, source, target = plan.shape, plan.source, plan.target
    new = {rank: torch.full(target.box(shape, rank).shape, UNWRITTEN) for rank in target.mesh.ranks}
    for transfers, layout, pieces in ((plan.fetch, source, old), (plan.share, target, new)):
        for t in transfers:
            terms = [pieces[rank][t.box.slices(layout.box(shape, rank))] for rank in t.sources]
            view = new[t.destination][t.box.slices(target.box(shape, t.destination))]
            assert all(part.shape == t.box.shape for part in (view, *terms)), "a box lies outside a piece"
            assert (view == UNWRITTEN).all(), "a value arrives twice"
            assert all((term != UNWRITTEN).all() for term in terms), "a value is passed on before it is there"
            view.copy_(sum(terms, torch.zeros_like(view)))
    assert all((piece != UNWRITTEN).all() for piece in new.values())
    return new


def traffic(shape, source, target):
    plan = plan_redistribution(shape, source, target)
    return [numel_sent(plan, rank) for rank in source.mesh.ranks]


@settings(max_examples=400)
@given(randoms)
def test_any_layout_reaches_any_other(rng):
    shape, source, target = draw_case(rng, 9)
    whole, pieces = make_pieces(shape, source)
    assert assemble(shape, target, carry_out(plan_redistribution(shape, source, target), pieces)).equal(whole)


@settings(max_examples=200)
@given(randoms)
def test_a_rank_receives_exactly_what_it_lacks(rng):
    shape, source, target = draw_case(rng, 9, sums=False)
    plan = plan_redistribution(shape, source, target)
    for rank in target.mesh.ranks:
        lacking = torch.zeros(shape, dtype=torch.bool)
        lacking[target.box(shape, rank).slices()] = True
        if rank in source.mesh:
            lacking[source.box(shape, rank).slices()] = False
        arriving = [t for t in plan.fetch + plan.share if t.destination == rank and t.sources != (rank,)]
        assert sum(t.box.numel for t in arriving) == lacking.sum()


@settings(max_examples=200)
@given(randoms)
def test_refining_or_opening_a_sum_sends_nothing(rng):
    shape, source, _ = draw_case(rng, 9)
    shard, partial = dict(source.shard), list(source.partial)
    used = {*partial, *(axis for axes in shard.values() for axis in axes)}
    for axis in source.mesh.axes:
        if axis not in used:
            dim = rng.choice([None, *range(len(shape))])
            if dim is None:
                partial.append(axis)
            else:
                shard[dim] = (*shard.get(dim, ()), axis)
    assert not any(traffic(shape, source, source))
    assert not any(traffic(shape, source, Layout(source.mesh, shard, partial)))
    assert not any(traffic(shape, source, Layout(source.mesh, partial=source.mesh.axes)))


def test_the_classic_collectives_cost_what_they_should():
    mesh = Grid({"x": 4})
    rows, columns, whole, terms = Layout(mesh, {0: "x"}), Layout(mesh, {1: "x"}), Layout(mesh), Layout(mesh, {}, "x")
    assert traffic((8, 8), rows, columns) == [12] * 4
    assert traffic((8, 8), rows, whole) == [48] * 4
    assert traffic((8, 8), terms, rows) == [48] * 4
    assert traffic((8, 8), terms, whole) == [96] * 4


def test_traffic_stays_on_the_axis_that_changes():
    mesh = Grid({"dp": 2, "tp": 3})
    for source, target in [
        (Layout(mesh, {0: "tp"}), Layout(mesh)),
        (Layout(mesh, {0: "tp"}, "dp"), Layout(mesh, {1: "tp"}, "dp")),
        (Layout(mesh, {}, ("dp", "tp")), Layout(mesh, {}, "dp")),
    ]:
        plan = plan_redistribution((6, 6), source, target)
        assert all(set(t.sources) <= set(mesh.along("tp", t.destination)) for t in plan.fetch + plan.share)


def test_a_plan_prints():
    mesh = Grid({"x": 2})
    lines = str(plan_redistribution((3, 2), Layout(mesh, partial="x"), Layout(mesh, {0: "x"}))).splitlines()
    assert lines[1:] == ["  fetch: rank 0 [0:2, 0:2] = rank 0 + rank 1", "  fetch: rank 1 [2:3, 0:2] = rank 0 + rank 1"]
