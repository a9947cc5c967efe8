"""The classes and kernels on distributed tensors, against the same work in one process."""

import math

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from outgrow.optim.sharding import whole
from tests import ranks
from tests.optim.twins import build

# Uneven rows inside 8-bit blocks, rows of whole blocks, and fewer rows than ranks.
SHAPES = [(5, 111), (8, 128), (1, 7)]


def ours(sizes, shard=None, partial=(), members=None):
    layout = og.Layout(og.Mesh(sizes, members), shard or {}, partial)
    return lambda tensor: og.distribute(tensor, layout)


def theirs(shape, *placements):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor

    mesh = init_device_mesh("cpu", shape)
    return lambda tensor: distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def gathered(optimizer):
    return {i: {name: whole(t) for name, t in state.items()} for i, state in optimizer.state_dict()["state"].items()}


def follows_one_process(place, place_grad=None, between=lambda param: None, kinds=("amsgrad", "momentum")):
    for kind, bits, dtype in zip(kinds, (8, 32), (torch.bfloat16, torch.float16), strict=True):
        torch.manual_seed(0)
        wants = [torch.randn(shape).to(dtype) for shape in SHAPES] + [torch.randn(3, 300), torch.randn(9)]
        params = [*map(place, wants[:-1]), wants[-1].clone()]
        plain, sharded = (build(kind, side, state_bits=bits, max_grad_norm=1e9) for side in (wants, params))
        for step in range(3):
            for want, param in zip(wants, params, strict=True):
                want.grad = torch.randn_like(want)
                param.grad = (place_grad or place)(want.grad) if want.dim() == 2 else want.grad.clone()
            plain.step()
            sharded.step()
            assert sharded.grad_norm == pytest.approx(plain.grad_norm, rel=1e-6)
            if step == 0:  # a whole state dict, then a sharded one
                sharded.load_state_dict(plain.state_dict())
                sharded.load_state_dict(sharded.state_dict())
            for param in params[:-1] if step == 1 else ():
                between(param)
        assert_close([list(map(whole, params)), gathered(sharded)], [wants, gathered(plain)], rtol=0, atol=0)


def _layouts_on_two_ranks():
    line = {"x": 2}
    rows, columns = ours(line, {0: "x"}), ours(line, {1: "x"})
    for place in (rows, columns, ours(line), ours(line, partial="x")):
        follows_one_process(place)
    follows_one_process(rows, place_grad=ours(line, partial="x"))
    follows_one_process(rows, between=lambda param: param.redistribute_(og.Layout(og.Mesh(line), {1: "x"})))


def _torchs_tensors():
    from torch.distributed.tensor import Replicate, Shard

    rows = theirs((2,), Shard(0))
    follows_one_process(rows)
    follows_one_process(theirs((2,), Shard(1)), place_grad=theirs((2,), Replicate()), kinds=("adagrad", "adamw"))
    grad = rows(torch.tensor([2.0, 4.0, math.inf]))
    assert og.optim.unscale_([grad], 2.0).item() and whole(grad).tolist() == [1, 2, math.inf]


def _layouts_on_four_ranks():
    square = {"a": 2, "b": 2}
    for shard in ({0: ("b", "a")}, {0: "a", 1: "b"}, {0: "b"}):
        follows_one_process(ours(square, shard))
    # Each rank knows only the lines through itself, or holds nothing of some tensors.
    mesh = og.Mesh(square)
    for meshes in ([mesh["a"]], [mesh["a"], mesh["b"]], [og.Mesh({"a": 2}, pair) for pair in ([0, 1], [2, 3])]):
        params = [og.distribute(torch.zeros(5), og.Layout(part, {0: part.axes[0]})) for part in meshes]
        for param in params:
            param.grad = og.distribute(torch.arange(5.0), param.dist_layout)
        optimizer = og.optim.SGD(params, max_grad_norm=1.0)
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx((30 * len(meshes)) ** 0.5)


def _clipping_and_overflow():
    rows = ours({"x": 2}, {0: "x"})
    param = rows(torch.ones(2, 2)).requires_grad_()
    optimizer = og.optim.SGD([param], lr=1.0, max_grad_norm=1.0)
    (param * torch.tensor([[3.0, 0.0], [0.0, 4.0]])).sum().backward()
    loss = param.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    param.grad = rows(torch.tensor([[1.0, 1.0], [math.nan, 1.0]]))  # on one rank only
    optimizer.step()
    assert optimizer.skipped
    assert_close(param.to_global(), torch.tensor([[0.4, 1.0], [1.0, 0.2]]))


def _kernels():
    line = {"x": og.world_size()}
    rows, columns = ours(line, {0: "x"}), ours(line, {1: "x"})
    torch.manual_seed(0)
    bad = torch.randn(3, 5)
    assert not og.optim.unscale_([rows(bad)], 2.0)
    bad[2, 4] = math.inf
    grad = rows(bad)
    assert og.optim.unscale_([grad], rows(torch.tensor([8.0]))).item() and grad.to_global().equal(bad / 8)

    def run(first, second, plain):
        torch.manual_seed(0)
        weight, grad, m, v, top = torch.rand(5, 3, 6)
        param, master = first(weight.half()), second(weight)
        m, v, top, total = first(m), second(v), plain(top), first(top)
        powers = [tuple(first(torch.tensor([beta**3])) for beta in (0.9, 0.999))]
        rate = first(torch.tensor([0.2], dtype=torch.float64))
        og.optim.adam_(
            [param],
            [second(grad.half())],
            [m],
            [v],
            lr=[rate],
            beta_powers=powers,
            masters=[master],
            max_exp_avg_sqs=[top],
        )
        og.optim.adagrad_([param], [plain(grad)], [total], lr=rate, grad_scale=rate, masters=[master])
        return [whole(tensor) for tensor in (param, master, m, v, top, total, *powers[0])]

    want = run(torch.clone, torch.clone, torch.clone)
    assert_close(run(rows, rows, rows), want, rtol=0, atol=0)
    assert_close(run(rows, columns, torch.clone), want, rtol=0, atol=0)
    with pytest.raises(InputError, match="overlap"):
        og.optim.adagrad_([grad], [rows(bad)], [grad], lr=0.1)


@pytest.mark.parametrize(
    ("world_size", "check"),
    [
        (1, _kernels),
        (2, _kernels),
        (2, _layouts_on_two_ranks),
        (2, _torchs_tensors),
        (2, _clipping_and_overflow),
        (4, _layouts_on_four_ranks),
    ],
)
def test_on_ranks(world_size, check):
    ranks.run(world_size, check)
