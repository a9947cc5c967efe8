"""Meshes and the executor of redistributions, on real ranks."""

import random

import pytest
import torch
import torch.distributed as dist

import outgrow as og
from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Grid, plan_redistribution
from outgrow.tensor.exchange import exchange, scatter
from tests.comm.worlds import TRANSPORTS, run_over
from tests.layout.cases import assemble, draw_case, make_pieces, numel_sent
from tests.ranks import run

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.complex64]


def _cases(count, kind):
    rng = random.Random(count)
    return [(*draw_case(rng, 4, kind), rng.choice(DTYPES)) for _ in range(count)]


def _exchange_sample(count):
    results = []
    for shape, source, target, dtype in _cases(count, og.Mesh):
        local = make_pieces(shape, source, dtype)[1].get(og.rank(), torch.empty(0, dtype=dtype))
        kept, before = local.clone(), comm.bytes_sent()
        results.append(exchange(local, shape, source, target))
        assert local.equal(kept) and results[-1].shape == target.box(shape, og.rank()).shape
        planned = numel_sent(plan_redistribution(shape, source, target), og.rank())
        assert comm.bytes_sent() - before == planned * dtype.itemsize
    return results


@pytest.mark.parametrize(("transport", "count"), list(zip(TRANSPORTS, [400, 100, 101], strict=False)))
def test_a_sample_of_layout_pairs_on_four_ranks(transport, count):
    results = run_over(transport, 4, _exchange_sample, count)
    for i, (shape, source, target, dtype) in enumerate(_cases(count, Grid)):
        whole = assemble(shape, target, [pieces[i] for pieces in results])
        assert whole.equal(make_pieces(shape, source, dtype)[0]), (shape, source, target)


def _views_and_scatter():
    mesh, whole = og.Mesh({"a": 2, "b": 2}), torch.arange(35.0).view(5, 7)
    layout = og.Layout(mesh, {0: "a", -1: "b"})
    piece = exchange(whole, whole.shape, og.Layout(mesh), layout)
    assert piece.untyped_storage().data_ptr() == whole.data_ptr()
    local, shape = scatter(whole if og.rank() == 2 else None, layout, 2)
    assert shape == (5, 7) and local.equal(piece)
    local, shape = scatter(torch.tensor(og.rank() + 5), og.Layout(og.Mesh({"x": 2}, [0, 1])), 3)
    assert (local.tolist(), shape) == ([8, 8, [], []][og.rank()], ())
    with pytest.raises(InputError, match="that rank passed no tensor"):
        scatter(None, layout, 0)
    with pytest.raises(InputError, match="holds a piece of shape"):
        exchange(whole, whole.shape, layout, og.Layout(mesh))


def test_refining_takes_a_view_and_one_rank_can_scatter():
    run(4, _views_and_scatter)


def _meshes():
    me, mesh = og.rank(), og.Mesh({"dp": 2, "tp": 2})
    assert (mesh.rank("dp"), mesh.rank("tp"), mesh.rank(("tp", "dp"))) == (me // 2, me % 2, [0, 2, 1, 3][me])
    assert mesh["dp"] == og.Mesh({"dp": 2}, [me % 2, me % 2 + 2]) and mesh["dp", "tp"] == mesh
    # Only some ranks make this group, so their histories differ from here on.
    if me in (trio := og.Mesh({"x": 3}, [3, 0, 1])):
        gathered = [None] * 3
        dist.all_gather_object(gathered, me, group=trio.group("x"))
        assert gathered == [3, 0, 1] and dist.get_rank(trio.group("x")) == trio.rank("x")
    else:
        with pytest.raises(InputError, match="rank 2 is not part"):
            trio.rank("x")
    for axis in mesh.axes:
        value = torch.tensor(10**me)
        dist.all_reduce(value, group=mesh.group(axis))
        assert value == sum(10**rank for rank in mesh[axis].ranks)
        assert mesh.group(axis) is og.Mesh({"dp": 2, "tp": 2}).group(axis)
    with pytest.raises(InputError, match="covers 3 ranks, but the world has 4"):
        og.Mesh({"x": 3})
    with pytest.raises(InputError, match="ranks 0 to 3"):
        og.Mesh({"x": 2}, [0, 4])
    return og.Layout(mesh["tp"], {0: "tp"})


def test_meshes_sub_meshes_and_their_groups():
    assert run(4, _meshes)[3] == og.Layout(Grid({"tp": 2}, [2, 3]), {0: "tp"})
