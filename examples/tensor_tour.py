"""Distributed tensors on two local ranks: layouts, pending sums, an unmodified module, and what travels."""

import copy

import torch
from torch import nn

import outgrow as og


def show(*words):
    if og.rank() == 0:
        print(*words)


def compare(what, distributed, plain):
    show(f"{what}: off by {(distributed.to_global() - plain).abs().max():.1e} from one process")


def tour():
    torch.manual_seed(0)  # the same tensors on every rank
    mesh = og.Mesh({"x": 2})
    rows, columns = og.Layout(mesh, {0: "x"}), og.Layout(mesh, {1: "x"})
    a, b = torch.randn(5, 8), torch.randn(8, 3)

    # The shape is the whole tensor's, and pieces may be uneven.
    x = og.distribute(a, rows)
    show("shape", tuple(x.shape), "of which rank 0 holds", tuple(x.to_local().shape))
    compare("softmax over the split rows", x.softmax(0), a.softmax(0))

    # Any layout converts to any other. A product over a split inner dim is a sum that is still pending.
    product = x.redistribute(columns) @ og.distribute(b, rows)
    show("the product lies in", product.dist_layout)
    compare("its tanh", product.tanh(), (a @ b).tanh())

    # Splitting a module's weights is all that tensor parallelism takes.
    plain = nn.Sequential(nn.Linear(8, 32, bias=False), nn.GELU(), nn.Linear(32, 8, bias=False))
    split = copy.deepcopy(plain)
    split[0].weight = nn.Parameter(og.distribute(plain[0].weight.detach(), rows))
    split[2].weight = nn.Parameter(og.distribute(plain[2].weight.detach(), columns))
    plain(a).square().mean().backward()
    with og.strict(), og.trace() as traffic:  # strict: no operator may fall back to gathering its inputs
        split(a).square().mean().backward()
    compare("the first layer's gradient", split[0].weight.grad, plain[0].weight.grad)
    show(traffic)


if __name__ == "__main__":
    og.spawn(tour, 2)
