"""Calls in which PyTorch bypasses a tensor subclass: it reads memory, rebinds a result or leaves work to the kernel."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import rnn
from torch.testing import assert_close

import outgrow as og
from tests.ranks import run
from tests.tensor.support import data, split, whole


def _rank_into_out():
    plain = data(3, 4, 2) @ data(3, 2, 4)
    for args, kwargs in (((), {}), ((1e-3,), {}), ((torch.tensor(1e-3),), {}), ((), {"rtol": torch.tensor(1e-3)})):
        for out in (torch.zeros(3, dtype=torch.long), split(torch.zeros(3)), split(torch.zeros(0, dtype=torch.long))):
            assert torch.linalg.matrix_rank(split(plain), *args, **kwargs, out=out) is out
            assert out.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="integer tensor"):
        torch.linalg.matrix_rank(split(plain), out=torch.zeros(3, dtype=torch.bool))


def _assignment_to_data():
    weight = nn.Parameter(data(4, 2))
    with pytest.raises(og.OutgrowError, match=r"nn\.Parameter\(value\)"):
        weight.data = split(data(4, 2, seed=1))
    assert_close(weight * 2, data(4, 2) * 2)


def _constructors_and_casts():
    def made(x):
        casts = x.type(torch.FloatTensor), x.type_as(data(1)), data(1).type_as(x), torch.as_tensor(x), x.to(x)
        return [x.new([1, 2]), x.new(2, 3).fill_(1), x.new_tensor([1, 2]), x[[0, 2]], *casts]

    plain = data(3, dtype=torch.float64)
    assert_close(whole(made(split(plain))), made(plain))
    assert split(plain).type() == plain.type() and isinstance(split(plain), torch.DoubleTensor)


def test_other_subclasses_are_left_alone():
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), FakeTensorMode():
            x = torch.zeros(3, 3)
            x.data = torch.zeros(4, 4)
            assert x.shape == (4, 4) and torch.linalg.matrix_rank(x, out=torch.tensor(0)).shape == ()


def _split_at_distributed_indices():
    plain = data(5, 3).requires_grad_()
    for x in (plain, split(plain)):
        for at, dim in ((torch.tensor([1, 4]), 0), (torch.tensor(2), None)):
            got, want = x.tensor_split(split(at, dim)), plain.tensor_split(at)
            assert_close(whole(got), want)
            assert_close(*(torch.autograd.grad(parts[1].square().sum(), plain) for parts in (got, want)))


def _packed_sequences():
    torch.manual_seed(0)
    layer, plain, lengths = nn.GRU(4, 3), data(3, 5, 4), torch.tensor([2, 5, 3])
    results = []
    for x, sizes in ((plain, lengths), (split(plain), lengths), (split(plain), split(lengths))):
        packed = rnn.pack_padded_sequence(x.requires_grad_(), sizes, batch_first=True, enforce_sorted=False)
        out, counts = rnn.pad_packed_sequence(layer(packed)[0])
        results.append(whole([out, counts, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])]))
    assert_close(results[1:], [results[0]] * 2)


def _a_step_before_backward():
    steps = [
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch._foreach_add_([w, w.clone()], [split(data(4, 2))] * 2),
        lambda w: torch.optim.AdamW([w], foreach=True).step(),
        lambda w: og.optim.AdamW([w]).step(),
    ]
    for step in steps:
        for weight in (nn.Parameter(split(data(4, 2))), nn.Parameter(data(4, 2))):
            loss, weight.grad = weight.square().sum(), torch.ones_like(weight)
            with torch.no_grad():
                step(weight)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize(
    "case",
    [
        _rank_into_out,
        _assignment_to_data,
        _split_at_distributed_indices,
        _packed_sequences,
        _a_step_before_backward,
        _constructors_and_casts,
    ],
)
def test_as_in_plain_pytorch_or_refused(case):
    run(2, case)
