"""Compares a function on distributed tensors with the same function on plain ones."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import outgrow as og
from outgrow import comm


def data(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def line():
    return og.Mesh({"x": og.world_size()})


def split(tensor, dim=0):
    """`tensor` over all ranks: sharded on `dim`, replicated for `None`, or in unequal terms for "sum"."""
    if dim != "sum":
        return og.distribute(tensor, og.Layout(line(), {} if dim is None else {dim: "x"}))
    noise = [data(*tensor.shape, seed=rank, dtype=tensor.dtype) for rank in range(1, og.world_size())]
    term = [tensor.detach() - sum(noise), *noise][og.rank()]
    return og.from_local(term, og.Layout(line(), partial=("x",)), tensor.shape)


def whole(value):
    return tree_map_only(og.DTensor, lambda x: x.to_global(), value)


def total_sent(trace):
    """The bytes that all ranks sent inside a trace."""
    return sum(comm.communicator().gather_objects(trace.bytes_sent))


PLAIN = "plain"


def check(fn, inputs, dims, sent=None, fallbacks=(), **tolerance):
    """Values and gradients of `fn`, and with `sent` the bytes that all ranks send, as (forward, backward).

    `dims` says how to `split` each input. The gradients that flow in lie as the results do.
    """
    plain = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    mixed = [x.clone() if dim == PLAIN else split(x, dim) for x, dim in zip(inputs, dims, strict=True)]
    mixed = [x.requires_grad_(x.is_floating_point()) for x in mixed]
    torch.manual_seed(1)
    want = fn(*plain)
    torch.manual_seed(1)
    with og.trace() as forward:
        got = fn(*mixed)
        # A view moves its data when it is read.
        results = [x.clone() for x in tree_leaves(got) if torch.is_tensor(x)]
    assert_close(whole(got), want, equal_nan=True, **tolerance)
    wanted = [x for x in tree_leaves(want) if torch.is_tensor(x)]
    pairs = [
        (a, b, data(*b.shape, seed=7, dtype=b.dtype)) for a, b in zip(results, wanted, strict=True) if b.requires_grad
    ]
    seeds = [torch.empty_like(a).copy_(grad) for a, _, grad in pairs]
    with og.trace() as backward:
        if pairs:
            torch.autograd.backward([a for a, _, _ in pairs], seeds)
    if pairs:
        torch.autograd.backward([b for _, b, _ in pairs], [grad for _, _, grad in pairs])
    assert_close(whole([x.grad for x in mixed]), [x.grad for x in plain], equal_nan=True, **tolerance)
    for x in mixed:
        assert x.grad is None or type(x.grad) is type(x)
        if isinstance(x.grad, og.DTensor):
            assert x.grad.dist_layout == og.Layout(x.dist_layout.mesh, x.dist_layout.shard)
    fell_back = forward.fallbacks + backward.fallbacks
    assert fell_back == list(fallbacks), f"fell back: {fell_back}"
    if sent is not None:
        measured = total_sent(forward), total_sent(backward)
        assert measured == sent, f"sent {measured}, not {sent}"
    return got
