"""Operators with no rule, and the ways to give them one."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import outgrow as og
from tests.ranks import run
from tests.tensor.support import PLAIN, check, data, line, split, whole


@torch.library.custom_op("outgrow_tests::mixed", mutates_args=())
def mixed(xs: list[torch.Tensor], scale: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
    return torch.cat(xs).flip(0), [x.cumsum(0) * (1 if scale is None else scale) for x in xs]


@torch.library.custom_op("outgrow_tests::rotate_", mutates_args=("xs",))
def rotate_(xs: list[torch.Tensor]) -> None:
    for x in xs:
        x.copy_(x.roll(1, 0))


@torch.library.custom_op("outgrow_tests::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


product.register_autograd(
    lambda ctx, grad: (product(grad, ctx.saved_tensors[1].T), product(ctx.saved_tensors[0].T, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("outgrow_tests::ranks", mutates_args=())
def ranks(x: torch.Tensor, shift: torch.Tensor | None) -> torch.Tensor:
    return (x if shift is None else x + shift).argsort(-1)


ranks.register_fake(lambda x, shift: torch.empty_like(x, dtype=torch.long))


def resized(x):
    out = x.new_empty(0)
    assert torch.mm(x, x.T, out=out) is out
    return out


def updated(x):
    x, other = x.clone(), torch.arange(3.0)
    rotate_([x[1:], other])
    return x, other


def normalised(x, training):
    statistics, out = (x.new_zeros(4), x.new_ones(4)), (torch.zeros_like(x), x.new_empty(0), x.new_empty(0))
    torch.native_batch_norm(x, None, None, *statistics, training, 0.1, 1e-5, out=out)
    return out[0], statistics


CALLS = {
    "writes that the schema leaves out": lambda x: [normalised(x, training) for training in (True, False)],
    "lists and several results": lambda x: mixed([x, data(2, 4)], x[0]),
    "an optional tensor left out": lambda x: mixed([x], None),
    "shapes that depend on data": lambda x: (x[x > 0], x.round().unique(return_counts=True), (x > 0).nonzero()),
    "out": lambda x: torch.sort(x, 0, out=(torch.empty_like(x), torch.empty(5, 4, dtype=torch.long))),
    "out that is resized": resized,
    "in place": updated,
    "sizes and scales": lambda x: (
        torch.repeat_interleave(x, (x[:, 0] > 0) + 1, 0),
        F.interpolate(x[None], size=[(x > -9).sum()]),
        F.interpolate(x[None], scale_factor=(x[0, 0] * 0 + 2).item()),
        x.new_ones((x > 0).sum()),
    ),
    "complex kernels": lambda x: torch.linalg.pinv(torch.complex(x, x.flip(1))),
    "sparse results": lambda x: x.to_sparse().to_dense(),
}


def _falls_back(name, dim):
    with og.trace() as t:
        got = CALLS[name](split(data(5, 4), dim))
    assert_close(whole(got), CALLS[name](data(5, 4)))
    assert t.fallbacks or dim != 0  # other layouts may be replicated before there is anything to gather


@pytest.mark.parametrize("dim", [0, 1, "sum"])
@pytest.mark.parametrize("name", CALLS)
def test_any_operator_works(name, dim):
    run(2, _falls_back, name, dim)


def _reports():
    x = split(data(4, 4))
    with og.trace() as outer:
        with og.trace() as t:
            y = torch.linalg.matrix_exp(x + x)
            torch.linalg.matrix_exp(y)
        y.to_global()
    assert y.dist_layout == x.dist_layout
    assert (t.fallbacks, t.bytes_sent, outer.bytes_sent) == (["aten.linalg_matrix_exp.default"], 64, 96)
    assert [row.split() for row in str(t).splitlines()[1:]] == [
        ["aten.add.Tensor", "1", "0", "rule"],
        ["aten.linalg_matrix_exp.default", "2", "64", "fallback"],
        ["total", "3", "64"],
    ]
    with pytest.raises(og.OutgrowError, match=r"linalg_matrix_exp.*register_rule"), og.strict():
        torch.linalg.matrix_exp(x)
    with pytest.raises(og.OutgrowError, match="cummax"), og.strict():
        split(data(4)).cummax(0)  # has a rule, but none that could do better than gather
    torch.linalg.matrix_exp(x)
    with og.strict(), og.trace() as t:
        torch.linalg.matrix_exp(split(data(4, 4), None))  # has nothing to gather
    assert not t.fallbacks


def test_trace_and_strict_report_fallbacks():
    run(2, _reports)


def _registers():
    inputs = [data(5, 6), data(6, 3)]
    check(product, inputs, [0, PLAIN], fallbacks=["outgrow_tests.product.default"] * 2)
    og.register_rule(product, "mk,kn->mn")
    check(product, inputs, [0, PLAIN], sent=(0, 2 * 4 * 18))
    assert check(product, inputs, [1, 0], sent=(0, 0)).dist_layout.partial == ("x",)
    og.register_rule(torch.ops.outgrow_tests.ranks, "..._, ..._ -> ..._")
    check(ranks, [data(3, 2, 5), data(2, 5)], [1, 0], sent=(0, 0))
    check(lambda x: ranks(x, None), [data(4, 6)], [1], sent=(4 * 12, 0))
    with pytest.raises(og.OutgrowError, match="does not fit"):
        product(split(data(3, 5, 6)), data(6, 3))


def test_register_rule():
    run(2, _registers)


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (product, "mk,kn", "Pass letters"),
        (product, "m1,kn->mn", "Pass letters"),
        (product, "mk->mk", "takes 2 tensors"),
        (product, "mk,kn->mz", "no input has"),
        (product, "mm,mn->mn", "repeats a letter"),
        (torch.ops.aten.t, "mn->nm", "not views"),
        (len, "m->m", "local_map"),
    ],
)
def test_a_bad_rule_is_refused(op, rule, message):
    with pytest.raises(og.OutgrowError, match=message):
        og.register_rule(op, rule)


def _maps():
    rows, columns = og.Layout(line(), {0: "x"}), og.Layout(line(), {-1: "x"})
    replicated, terms = og.Layout(line()), og.Layout(line(), partial=("x",))

    def kernel(x, w, scale):
        return x @ w * scale, w.square(), "label"

    def plain_or_mapped(x, w):
        mapped = og.local_map(kernel, (rows, replicated, None), (rows, replicated, None))
        return (mapped if isinstance(x, og.DTensor) else kernel)(x, w, 2)[:2]

    inputs = [data(5, 6), data(6, 3)]
    check(plain_or_mapped, inputs, [0, PLAIN], sent=(0, 2 * 4 * 18))
    check(plain_or_mapped, inputs, [1, 0])
    inner = og.local_map(torch.mm, [columns, rows], terms)
    check(lambda x, w: (inner if isinstance(x, og.DTensor) else torch.mm)(x, w), inputs, [1, 0], sent=(0, 0))
    with pytest.raises(og.OutgrowError, match=r"torch\.chunk sizes"):
        og.local_map(lambda x: x[: 1 + og.rank()], rows, rows)(split(data(4)))
    with pytest.raises(og.OutgrowError, match="1 arguments for 2"):
        inner(data(2, 2))


def test_local_map():
    run(2, _maps)
