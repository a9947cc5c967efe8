"""A model that fits on the GPU costs no more operators and waits than in plain PyTorch, and gives its numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import outgrow as og
from benchmarks import gpu_counts
from outgrow.fused import loss
from outgrow.params import layers
from tests.gpu.small import cramped
from tests.support import emulator
from tests.support.twins import data, ids

count_plain = functools.cache(gpu_counts.count_plain)


@pytest.mark.parametrize("options", gpu_counts.CASES.values(), ids=["own loss", "chunked", "budget", "lora"])
def test_a_step_takes_few_more_operators_and_waits_than_autocast(gpu, options):
    plain = count_plain(2, options.get("lora", False))
    ours = gpu_counts.count_outgrow(2, **options)
    assert ours.operators.total() <= gpu_counts.MOST_OPERATORS * plain.operators.total(), ours.operators
    assert ours.waits.total() <= plain.waits.total() + gpu_counts.MOST_EXTRA_WAITS, ours.waits
    assert ours.losses == pytest.approx(plain.losses, abs=0.02)
    assert ours.losses[-1] < ours.losses[0] - 0.1


def test_a_weight_in_slabs_is_waited_for_once_by_the_embedding_and_once_by_the_loss(gpu, monkeypatch):
    for name, value in {"_DEVICE_CHUNK_NUMEL": 1, "_FEWEST_COLUMNS": 7, "_MOST_TOKENS": 8}.items():
        monkeypatch.setattr(loss, name, value)
    table = nn.Embedding(90, 8)
    tokens, labels = ids(0, 90, 21), ids(1, 90, 21).index_fill(0, torch.tensor([3]), -100)
    want = F.cross_entropy(table(tokens) @ table.weight.T, labels)
    (want_grad,) = torch.autograd.grad(want, table.weight)
    with cramped() as options:
        og.prepare(table, torch.optim.SGD(table.parameters()), **options)
    assert len(table.weight.source.geometry) > 1
    tokens, labels = tokens.cuda(), labels.cuda()
    with emulator.census() as census:
        got = og.linear_cross_entropy(table(tokens), table.weight, labels)
        got.backward()
    assert census.waits.total() == 2, census.waits
    assert_close((got.cpu(), og.gradients(table)["weight"]), (want, want_grad))
    with pytest.raises(IndexError, match="ids -1 to 5"):
        table(torch.tensor([5, -1]))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_bf16_products_add_into_fp32_with_or_without_a_kernel_for_that(gpu, monkeypatch, has_kernel):
    def refuse(*args, **kwargs):
        raise RuntimeError("self and mat2 must have the same dtype")

    monkeypatch.setattr(layers, "_multiplies_into_fp32", functools.cache(layers._multiplies_into_fp32.__wrapped__))
    if not has_kernel:
        monkeypatch.setattr(torch, "addmm", refuse)
    start, a, b = data(0, 5, 7), data(1, 5, 9).bfloat16(), data(2, 9, 7).bfloat16()
    layers.add_product(out := start.cuda(), a.cuda(), b.cuda(), alpha=2, beta=0.5)
    product = a.float() @ b.float()
    assert_close(out.cpu(), 0.5 * start + 2 * (product if has_kernel else product.bfloat16().float()))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("value", "skipped"), [(0.5, False), (1e30, False), (torch.inf, True), (torch.nan, True)])
def test_the_norm_is_finite_exactly_when_the_gradients_are(precision, value, skipped):
    model = nn.Linear(3, 1)
    _, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()), device="cuda", precision=precision)
    for parameter in model.parameters():
        parameter.grad = torch.full(parameter.shape, value, device="cuda")
    optimizer.step()
    assert optimizer.skipped == skipped
    assert optimizer.grad_norm == pytest.approx(2 * value, nan_ok=True)


def _prepared(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    return og.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4), precision="bf16", **options)


def _step(model, optimizer):
    optimizer.backward(model(data(0, 4, 8)).square().mean())
    optimizer.step()
    optimizer.zero_grad()


def test_a_checkpoint_is_the_same_whichever_way_the_masters_are_kept(tmp_path):
    model, optimizer = _prepared(device="cuda")
    _step(model, optimizer)
    og.save(tmp_path / "saved", model, optimizer)
    saved = og.state_dict(model)
    assert not saved["0.weight"].equal(saved["0.weight"].bfloat16().float())
    _step(model, optimizer)
    for options in ({"device": "cuda"}, {"device": "cuda", "device_memory": "1GiB"}):
        resumed = _prepared(**options)
        og.load(tmp_path / "saved", *resumed)
        assert_close(og.state_dict(resumed[0]), saved, rtol=0, atol=0)
        _step(*resumed)
        assert_close(og.state_dict(resumed[0]), og.state_dict(model), rtol=0, atol=1e-7)


def test_a_write_through_a_weights_address_outlasts_the_update():
    model, optimizer = _prepared(device="cuda")
    before = og.state_dict(model)
    model[0].weight.data_ptr()
    assert_close(og.state_dict(model), before, rtol=0, atol=0)
    model[0].weight.source.pinned.fill_(0.25)  # the memory at that address
    _step(model, optimizer)
    assert_close(og.state_dict(model)["0.weight"], torch.full((16, 8), 0.25), rtol=0, atol=2e-3)
