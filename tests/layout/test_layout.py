import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outgrow.errors import InputError
from outgrow.layout import Box, Grid, Layout
from tests.layout.cases import draw_case

MESH = Grid({"dp": 2, "tp": 3})


def test_ranks_lie_row_major():
    mesh = Grid({"a": 2, "b": 3}, [5, 4, 3, 9, 1, 0])
    assert (mesh.coordinate(3), mesh.coordinate(9)) == ((0, 2), (1, 0))
    assert (mesh.size("b"), mesh.size(("a", "b")), mesh.size()) == (3, 6, 6)
    assert (mesh.along("a", 1), mesh.along("b", 1), mesh.along((), 1)) == ((4, 1), (9, 1, 0), (1,))
    assert mesh.along(("b", "a"), 1) == (5, 9, 4, 1, 3, 0)
    assert 9 in mesh and 2 not in mesh


@given(st.randoms(use_true_random=True))
def test_boxes_are_nested_torch_chunks(rng):
    shape, layout, _ = draw_case(rng, 9)
    whole = torch.randn(shape)
    for rank in layout.mesh.ranks:
        piece, where = whole, dict(zip(layout.mesh.axes, layout.mesh.coordinate(rank), strict=True))
        for dim, axes in layout.shard.items():
            for axis in axes:
                chunks = piece.chunk(layout.mesh.size(axis), dim)
                piece = chunks[where[axis]] if where[axis] < len(chunks) else piece.narrow(dim, 0, 0)
        assert whole[layout.box(shape, rank).slices()].equal(piece)


@pytest.mark.parametrize("shape", [(), (4,), (4, 5)])
def test_a_rank_outside_the_mesh_holds_nothing(shape):
    assert Layout(MESH).box(shape, 6).numel == 0


def test_boxes_intersect():
    assert Box((0, 2), (4, 4)).intersect(Box((3, 0), (5, 3))) == Box((3, 2), (1, 1))
    assert Box((0,), (2,)).intersect(Box((3,), (2,))).numel == 0


def test_a_box_of_a_piece_is_a_box_of_the_whole():
    whole, outer, inner = torch.randn(6, 7), Box((1, 2), (4, 5)), Box((2, 1), (2, 3))
    assert whole[inner.inside(outer).slices()].equal(whole[outer.slices()][inner.slices()])


@given(st.randoms(use_true_random=True), st.integers(1, 6))
def test_no_two_pieces_share_a_block_where_the_cuts_lie_between_blocks(rng, block_numel):
    shape, layout, _ = draw_case(rng, 9)
    places = torch.arange(torch.Size(shape).numel()).view(shape)
    pieces = [places[layout.box(shape, rank).slices()].flatten().tolist() for rank in layout.mesh.ranks]
    aligned = all(piece[0] % block_numel == 0 and piece[-1] - piece[0] < len(piece) for piece in pieces if piece)
    by_rows = all(dim == 0 or layout.mesh.size(axes) == 1 for dim, axes in layout.resolved(len(shape)).shard.items())
    assert layout.cuts_between_blocks(shape, block_numel) == (aligned and by_rows)


def test_layouts_are_values():
    layout = Layout(MESH, {1: "tp", 0: ["dp"], 2: ()})
    same = Layout(Grid({"dp": 2, "tp": 3}), {0: ("dp",), 1: ("tp",)})
    assert len({layout, same, pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout)}) == 1
    assert Layout(MESH, partial=("tp", "dp")) == Layout(MESH, partial=("dp", "tp"))
    assert Layout(MESH, {0: ("dp", "tp")}) != Layout(MESH, {0: ("tp", "dp")})
    assert Layout(MESH) != Layout(Grid({"dp": 2, "tp": 3}, range(1, 7)))
    assert Layout(MESH, {-1: "tp", -2: "dp"}).resolved(2) == layout
    with pytest.raises(AttributeError, match="immutable"):
        layout.partial = ("dp",)
    with pytest.raises(AttributeError, match="immutable"):
        MESH.shape = (6, 1)
    with pytest.raises(TypeError):
        layout.shard[0] = ("tp",)


def test_layouts_print_as_they_are_written():
    text = "Layout(Mesh({'a': 2, 'b': 1}, ranks=[3, 1]), shard={0: 'a'}, partial=('b',))"
    assert repr(eval(text, {"Layout": Layout, "Mesh": Grid})) == text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grid({}), "Pass a dict from axis names"),
        (lambda: Grid((2, 2)), "Pass a dict from axis names"),
        (lambda: Grid({"a": 0}), "whole size of 1 or more"),
        (lambda: Grid({"a": 2.0}), "whole size of 1 or more"),
        (lambda: Grid({"a": 2}, [0, 0]), "2 different ranks"),
        (lambda: Grid({"a": 2}, [0, 1, 2]), "2 different ranks"),
        (lambda: Grid({"a": 2}, [[0], [1]]), "flat list"),
        (lambda: MESH.size("pp"), "no axis 'pp'"),
        (lambda: MESH.coordinate(6), "rank 6 is not part"),
        (lambda: Layout({"dp": 2}), "Pass an og.Mesh"),
        (lambda: Layout(MESH, {"dp": 0}), "dict from tensor dims"),
        (lambda: Layout(MESH, {0: "pp"}), "no axis 'pp'"),
        (lambda: Layout(MESH, {0: "dp", 1: "dp"}), "twice"),
        (lambda: Layout(MESH, {0: "dp"}, partial="dp"), "twice"),
        (lambda: Layout(MESH, {2: "dp"}).box((4, 4), 0), "splits dim 2, but the tensor has 2"),
        (lambda: Layout(MESH, {1: "dp", -1: "tp"}).resolved(2), "names dim 1 of a 2-d tensor twice"),
    ],
)
def test_bad_geometry_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
