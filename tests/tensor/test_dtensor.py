"""The public calls on distributed tensors."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import outgrow as og
from outgrow.tensor import piece
from tests.ranks import run
from tests.tensor.support import PLAIN, check, data, line, split, whole


def layouts(mesh):
    shards = [{}, {0: "a"}, {1: ("b", "a")}, {0: "b", -1: "a"}]
    return [*(og.Layout(mesh, shard) for shard in shards), og.Layout(mesh, {0: "a"}, partial=("b",))]


def _refines_for_free():
    torch.manual_seed(0)
    net, batch, rank = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), data(4, 8), og.rank()
    mesh = og.Mesh({"a": 2, "b": 2})
    x = og.distribute(batch, og.Layout(mesh, {0: "a"}))
    assert (x.shape, x.dtype, x.layout) == (batch.shape, batch.dtype, torch.strided)
    assert x.to_local().equal(batch.chunk(2)[rank // 2]) and x.to_global().equal(batch)
    with og.strict():
        assert_close(net(x).to_local(), net(batch).chunk(2)[rank // 2])
    with og.trace() as t:
        assert x.redistribute_(og.Layout(mesh, {0: ("a", "b")})) is x
    assert t.bytes_sent == 0 and x.to_local().equal(batch[rank : rank + 1])


def test_a_module_runs_on_halves_and_refining_them_is_free():
    run(4, _refines_for_free)


def _conversions_are_differentiable():
    for source, target in itertools.product(layouts(og.Mesh({"a": 2, "b": 2})), repeat=2):
        leaf = data(5, 3).requires_grad_()
        x = og.distribute(leaf, source).redistribute(target)
        assert x.dist_layout == target.resolved(2)
        y = og.from_local(x.to_local() * 2, target, x.shape).to_global()
        (first,) = torch.autograd.grad((y**3).sum(), leaf, create_graph=True)
        first.sum().backward()
        assert_close([y, first, leaf.grad], [2 * leaf, 24 * leaf**2, 48 * leaf])


def test_conversions_are_twice_differentiable():
    run(4, _conversions_are_differentiable)


def _gradients_own_their_memory():
    rows = og.Layout(line(), {0: "x"})
    conversions = [
        (0, og.DTensor.to_local),
        (0, lambda x: (x + 1).to_local()),
        (0, og.local_map(lambda x: x + 1, rows, rows)),
        (None, og.DTensor.to_global),
        (None, lambda x: x),
        (PLAIN, lambda x: og.from_local(x, rows, (8, 3))),
        (PLAIN, lambda x: split(x, None)),
    ]
    seeds = [lambda y: y.sum().backward(), lambda y: y.backward(torch.ones(y.shape))]
    seeds += [lambda y: y.backward(torch.ones_like(y)), lambda y: (y * torch.ones_like(y)).sum().backward()]
    for (dim, convert), backward in itertools.product(conversions, seeds):
        a, b = ((data(4, 3) if dim == PLAIN else split(data(4, 3), dim)).requires_grad_() for _ in range(2))
        for _ in range(2):
            backward(convert(a) + convert(b))
        assert_close(whole([a.grad, b.grad]), [torch.full((4, 3), 2.0)] * 2)
    x, addresses = split(data(4, 3)).requires_grad_(), []
    local = x.to_local()
    local.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    (local * 2).sum().backward()
    assert addresses == [piece(x.grad).data_ptr()], "a gradient that nothing else needs is not copied"


def test_gradients_that_cross_a_conversion_own_their_memory():
    run(2, _gradients_own_their_memory)


def _default_dtypes():
    counts = torch.arange(6)
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert_close(whole(split(counts).logsumexp(0)), counts.logsumexp(0))


def test_results_follow_the_default_dtype():
    run(2, _default_dtypes)


def _copies_and_shares():
    plain = data(4, 3)
    x = split(plain, None)
    for result in (x.to_global(), x.redistribute(x.dist_layout), copy.deepcopy(x), plain):
        result.zero_()
    assert x.to_global().equal(data(4, 3))
    local = torch.zeros(2, 3)
    x = og.from_local(local, og.Layout(line(), {0: "x"}), (4, 3)).add_(1)
    x.to_local().add_(1)
    assert local.eq(2).all() and piece(x).data_ptr() == local.data_ptr()


def test_what_copies_and_what_shares_memory():
    run(2, _copies_and_shares)


def _from_one_rank():
    leaf = data(5, 2).requires_grad_() if og.rank() == 1 else None
    x = og.distribute(leaf, og.Layout(line(), {0: "x"}), src=1)
    assert x.to_global().equal(data(5, 2))
    x.square().sum().backward()
    if leaf is not None:
        assert_close(leaf.grad, 2 * leaf)
    with pytest.raises(og.OutgrowError, match="rank 0"):
        og.distribute(leaf, og.Layout(line()), src=0)


def test_distribute_from_one_rank():
    run(2, _from_one_rank)


def _other_meshes():
    mesh, pair = og.Mesh({"a": 2, "b": 2}), og.Mesh({"x": 2}, ranks=[1, 2])
    own = data(5, 2, seed=mesh.rank("a"))
    on_line = og.distribute(own, og.Layout(mesh["b"], {0: "b"}))
    assert_close(whole(on_line.softmax(0)), own.softmax(0))
    x = og.distribute(data(5, 2), og.Layout(mesh, {0: "a"}))
    assert_close(whole(x + split(data(5, 2), 1)), 2 * data(5, 2))
    with pytest.raises(og.OutgrowError, match="different ranks"):
        x + on_line
    y = (x.redistribute(og.Layout(pair, {0: "x"})) * 2)[:4].t().flatten().softmax(0)
    assert_close(whole(y.redistribute(og.Layout(mesh))), (data(5, 2) * 2)[:4].t().flatten().softmax(0))
    for shard in ({}, {0: "x"}):
        leaf = og.distribute(data(5, 2), og.Layout(pair, shard)).requires_grad_()
        leaf.data = data(5, 2, seed=1)
        leaf.backward(data(5, 2, seed=2))
        got = [value.redistribute(og.Layout(mesh)) for value in (leaf, leaf.grad)]
        assert_close(whole(got), [data(5, 2, seed=1), data(5, 2, seed=2)])
    if og.rank() not in pair:
        assert not y.to_local().numel()
        with pytest.raises(og.OutgrowError, match="not on that mesh"):
            y.to_global()


def test_sub_meshes_and_other_meshes():
    run(4, _other_meshes)


def _behaves_like_a_tensor():
    plain = data(5, 2)
    x = split(plain)
    if og.rank() == 0:  # one rank alone
        assert "shape=(5, 2)" in str(x) and "{0: 'x'}" in repr(x[:4]) and str(plain[:3]) in f"{x}"
    with og.strict():
        assert x.sum().item() == pytest.approx(plain.sum().item()) and f"{x.max():.2f}" == f"{plain.max():.2f}"
        assert x.tolist() == plain.tolist() and len(x) == 5 and bool((x < 9).all())
        assert np.array_equal(x.numpy(), plain.numpy()) and np.array_equal(np.asarray(x), plain.numpy())
        assert torch.equal(x, plain) and torch.allclose(plain, x) and not x.equal(x + 1)
    assert_close(x, x.clone())
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    for export in (pickle.dumps, torch.from_dlpack, og.DTensor.share_memory_, lambda x: x.apply_(abs)):
        with pytest.raises(og.OutgrowError, match="to_global"):
            export(x)

    torch.manual_seed(0)  # The bias is a plain tensor, which must be the same on all ranks.
    layer = nn.Linear(2, 5)
    layer.weight = nn.Parameter(x)
    layer(data(3, 2)).sum().backward()
    twin = copy.deepcopy(layer)
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.grad is None and twin.bias.grad is None
    twin(data(3, 2)).sum().backward()
    leaf = split(plain).requires_grad_()
    leaf.square().sum().backward()
    assert_close(whole(copy.deepcopy(leaf).grad), 2 * plain)
    assert isinstance(twin.double().weight, nn.Parameter) and twin.weight.dist_layout == twin.weight.grad.dist_layout
    assert_close(whole(twin.weight), plain.double())
    # Two products in fp32 need not agree in their last bit, which fp64's own tolerance would ask.
    assert_close(whole(twin.weight.grad), whole(layer.weight.grad).double(), rtol=1.3e-6, atol=1e-5)
    layer.weight.data = plain * 2
    layer.weight.redistribute_(og.Layout(line(), {1: "x"}))
    layer(data(3, 2)).sum().backward()
    assert layer.weight.grad.dist_layout.shard == {1: ("x",)}
    assert_close(whole([layer.weight, layer.weight.grad]), [plain * 2, 2 * whole(twin.weight.grad).float()])


def test_behaves_like_a_tensor():
    run(2, _behaves_like_a_tensor)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * x for x in reversed(ctx.saved_tensors))


def _plain_leaves():
    x = data(5, 3)
    check(lambda a, b: a * (b * 2).exp()[1:], [x, data(6, 3)], [0, PLAIN])
    check(lambda a, b: Product.apply(a, b + 1), [x, x], [0, PLAIN])
    check(lambda a, b: (b * 1).add_(a), [x, x], [0, PLAIN])
    weight, seen = data(3, 3).requires_grad_(), []
    weight.register_hook(lambda grad: seen.append(type(grad)))
    for _ in range(2):
        (grad,) = torch.autograd.grad((split(x) @ weight).sum(), weight)
    assert seen == [torch.Tensor] * 2 and len(weight._backward_hooks) == 2
    assert_close(grad, x.sum(0)[:, None].expand(3, 3))


def test_plain_leaves_get_plain_gradients():
    run(2, _plain_leaves)


def _frees_memory():
    split(data(2)).exp()  # PyTorch's meta kernels import on first use, which leaves cycles of its own
    gc.disable()
    try:
        y = split(data(4, 13)).requires_grad_().exp()
        memory, view = weakref.ref(piece(y)), y[:3].t()
        # New shapes, so that each of these is planned and cached now.
        y.amax(0), torch.rand_like(y), y.diagonal(), torch._foreach_exp([y, y]), y.softmax(0)
        del y, view
        assert memory() is None
    finally:
        gc.enable()


def test_pieces_are_freed_without_the_cycle_collector():
    run(2, _frees_memory)


def _sixteen_bits():
    x = torch.tensor([[300.0], [1.0], [-300.0], [0.0]]).bfloat16()
    assert split(x).sum().item() == 1
    assert split(torch.full((4000,), 60.0).half()).mean().item() == 60
    check(
        lambda a, w: F.layer_norm(a, [6], w).softmax(1),
        [data(5, 6).bfloat16(), data(6).bfloat16()],
        [1, 0],
        atol=0.03,
        rtol=0.03,
    )
    with torch.autocast("cpu", torch.bfloat16):
        check(F.linear, [data(5, 6), data(4, 6)], [PLAIN, 0], atol=0.05, rtol=0.05)


def test_sixteen_bit_values_add_up_in_fp32():
    run(2, _sixteen_bits)


RANDOM = [
    torch.rand_like,
    lambda x: torch.randint_like(x, 9),
    lambda x: x.clone().normal_(2, 3),
    lambda x: x.clone().t()[1:].uniform_(),
    lambda x: x.clone().uniform_(generator=torch.Generator().manual_seed(5)),
    lambda x: F.dropout(x, 0.4),
    lambda x: F.dropout1d(x, 0.4),
    lambda x: torch.native_dropout(x, 0.4, True),
    lambda x: nn.init.trunc_normal_(x.clone()),
]


def _random():
    for layout, (i, fn) in itertools.product(layouts(og.Mesh({"a": 2, "b": 2})), enumerate(RANDOM)):
        torch.manual_seed(i)
        want = fn(data(5, 7)), torch.rand(1)
        torch.manual_seed(i)
        with og.strict():
            got = fn(og.distribute(data(5, 7), layout)), torch.rand(1)
        assert_close(whole(got), want, msg=f"operator {i} under {layout}")
    x = split(data(5, 7))
    with og.trace() as t:
        F.dropout(x.normal_())
    assert t.bytes_sent == 0


def test_seeded_random_operators_give_the_one_process_values():
    run(4, _random)


def _different_seeds():
    torch.manual_seed(0)
    want = torch.rand(6), torch.multinomial(torch.ones(50), 9)
    torch.manual_seed(og.rank())
    got = torch.rand_like(split(torch.ones(6), None)), torch.multinomial(split(torch.ones(50)), 9)
    assert_close([x.to_local() for x in got], list(want))


def test_replicas_agree_even_if_their_seeds_do_not():
    run(2, _different_seeds)


def _pytorchs_own():
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh = og.Mesh({"a": 2, "b": 2})
    for layout in layouts(mesh):
        leaf = data(3, 5).requires_grad_()
        x = og.distribute(leaf, layout)
        theirs = x.to_torch()
        assert_close(theirs.full_tensor(), leaf)
        back = og.from_torch(theirs)
        back.square().sum().backward()
        assert_close([back.to_global(), leaf.grad], [leaf, 2 * leaf])
        if layout.shard.get(1) != ("b", "a"):
            assert back.dist_layout == x.dist_layout and back.to_local().data_ptr() == x.to_local().data_ptr()
    assert theirs.placements == (Shard(0), Partial())
    largest = type(theirs).from_local(torch.tensor([og.rank()]), theirs.device_mesh, [Replicate(), Partial("max")])
    assert og.from_torch(largest).to_local().item() == og.rank() | 1


def test_to_and_from_pytorchs_dtensor():
    run(4, _pytorchs_own)


class Handle(torch.Tensor):
    """A tensor with no memory of its own, whose views are handles too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        handle = torch.Tensor._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype)
        handle.held = held
        return handle

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Handle, lambda x: x.held, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Handle, op(*args, **kwargs)) if op.is_view else op(*args, **kwargs)


def _pieces_that_dispatch():
    plain = data(5, 4).requires_grad_()
    handle = Handle(plain.detach().chunk(2)[og.rank()].clone())
    x = og.from_local(handle, og.Layout(line(), {0: "x"}), plain.shape).requires_grad_()
    results = []
    for w in (x, plain):
        with torch.no_grad():
            w[:4].mul_(2)
        results.append([F.linear(data(3, 4), w), w[2], w.view(4, 5), torch.cat([w, w]), w.trace(), w.amax(0)])
        sum(result.sum() for result in results[-1]).backward()
    assert_close(whole([results[0], x, x.grad]), [results[1], plain, plain.grad])
    assert type(piece(x)) is Handle


def test_a_piece_may_be_a_subclass_that_dispatches():
    run(2, _pieces_that_dispatch)


def _bad_input():
    rows, x = og.Layout(line(), {0: "x"}), split(data(4, 2))
    refusals = {
        "Pass an og.Layout": lambda: og.distribute(data(2), {0: "x"}),
        "Pass a plain torch.Tensor": lambda: og.distribute([1.0], rows),
        "only dense": lambda: og.distribute(torch.eye(2).to_sparse(), rows),
        "has 0 dims": lambda: og.distribute(torch.tensor(1.0), rows),
        "not a rank": lambda: og.distribute(data(2), rows, src=7),
        "torch.chunk sizes": lambda: og.from_local(data(3), rows, [4]),
        "sizes of the whole": lambda: og.from_local(data(2), rows, [-4]),
        "redistribute_": lambda: x.redistribute_("x"),
        "og.distribute": lambda: og.DTensor(data(2)),
        "from_torch": lambda: og.from_torch(x),
    }
    for message, call in refusals.items():
        with pytest.raises(og.OutgrowError, match=message):
            call()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([4]), x)
    for scores, targets in ((x, split(torch.tensor([0, 1, 1, 2]))), (x.t(), torch.tensor([0, 4]))):
        with pytest.raises(IndexError, match="out of bounds"):
            F.cross_entropy(scores, targets)


def test_bad_input_is_refused_on_every_rank():
    run(2, _bad_input)
