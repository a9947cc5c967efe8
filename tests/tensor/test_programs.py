"""Seeded random chains of operators on a two-axis mesh, where layouts meet that no hand-written case thinks of."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import outgrow as og
from tests.ranks import run
from tests.tensor.support import data, whole


def placed(x, mesh, rng):
    shard, partial = {}, []
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        role = rng.randrange(x.ndim + 2)
        if role < x.ndim:
            shard[role] = (*shard.get(role, ()), axis)
        elif role == x.ndim:
            partial.append(axis)
    return og.distribute(x, og.Layout(mesh, shard, partial))


def reshaped(x, rng):
    sizes, rest = [1] * rng.randint(1, 4), x.numel()
    for prime in range(2, rest + 1):
        while rest % prime == 0:
            sizes[rng.randrange(len(sizes))] *= prime
            rest //= prime
    return x.reshape(sizes)


def step(x, other, rng):
    """`other(*shape)` gives a new operand."""
    x = x.reshape(1) if not x.ndim else x
    d = rng.randrange(x.ndim)
    n = x.shape[d]
    start = rng.randrange(n)
    choices = [
        lambda: reshaped(x, rng),
        lambda: reshaped(x, rng),
        lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
        lambda: x.movedim(d, 0)[start :: rng.randint(1, 2)],
        lambda: x.select(d, start),
        lambda: x * other(*x.shape[d:]),
        lambda: (x + other(*x.shape)).tanh(),
        lambda: x @ other(x.shape[-1], rng.randint(1, 6)),
        lambda: F.linear(x, other(3, x.shape[-1]), other(3)),
        lambda: torch.cat([other(*x.shape), x], d),
        lambda: torch.stack([x, other(*x.shape)], d),
        lambda: rng.choice([torch.sum, torch.mean, torch.logsumexp])(x, d, keepdim=rng.random() < 0.5),
        lambda: x.max(d).values,
        lambda: x.var(d, correction=0) + x.norm(),
        lambda: x.log_softmax(d),
        lambda: F.layer_norm(x, x.shape[d:], other(*x.shape[d:]), eps=0.1),
        lambda: F.cross_entropy(x.reshape(-1, n), torch.arange(x.numel() // n) % n, reduction="none"),
        lambda: x.unsqueeze(d).expand(*x.shape[:d], 2, *x.shape[d:]),
        lambda: x.cumsum(d),
        lambda: F.dropout(x, 0.3),
        lambda: written(x.clone(), d, start, other),
    ]
    return rng.choice(choices)()


def written(x, dim, start, other):
    part = x.narrow(dim, start, x.shape[dim] - start)
    part.add_(other(*part.shape)).sin_()
    return x


def program(seed, convert):
    rng, leaves = random.Random(seed), []

    def other(*shape):
        leaves.append(convert(data(*shape, seed=len(leaves), dtype=torch.float64)).requires_grad_())
        return leaves[-1]

    torch.manual_seed(seed)
    x = other(*(rng.randint(1, 6) for _ in range(rng.randint(1, 3))))
    for _ in range(6):
        x = step(x, other, rng)
    return whole((x, torch.autograd.grad(x.sin().sum(), leaves)))


def _programs(sizes, seeds):
    mesh = og.Mesh(sizes)
    for seed in seeds:
        rng = random.Random(-seed)
        try:
            got = program(seed, lambda x, rng=rng: x if rng.random() < 0.2 else placed(x, mesh, rng))
            assert_close(got, program(seed, lambda x: x))
        except Exception as error:
            error.add_note(f"in program {seed}")
            raise


@pytest.mark.parametrize("sizes", [{"a": 2, "b": 2}, {"a": 1, "b": 4}], ids=str)
def test_random_programs(sizes):
    run(4, _programs, sizes, range(25))


def _in_order():
    plain = data(7, 2)
    x = og.distribute(plain, og.Layout(og.Mesh({"a": 2, "b": 2}), {0: ("b", "a")}))
    with og.strict():
        assert_close(*(whole([y.cumsum(0), y.cumprod(0), y.flip(0), y.argmax(0)]) for y in (x, plain)))


def test_order_matters_on_a_dim_split_against_the_order_of_the_mesh():
    run(4, _in_order)
