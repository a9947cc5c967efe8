import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import outgrow as og
from outgrow.devices import upcast
from outgrow.fused import loss
from outgrow.planning import planner
from tests.support import zoo
from tests.support.twins import TIERS, Twins, data, ids


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_NUMEL", 1)
    monkeypatch.setattr(loss, "_FEWEST_COLUMNS", 7)
    monkeypatch.setattr(loss, "_MOST_TOKENS", 8)
    monkeypatch.setattr(loss, "_ROWS_NUMEL", 1)
    monkeypatch.setattr(loss, "_FEWEST_TOKENS", 4)


def _reference(hidden, weight, labels, reduction="mean"):
    logits = F.linear(hidden, weight).flatten(0, -2)
    result = F.cross_entropy(logits, labels.flatten(), reduction=reduction)
    return result.view(labels.shape) if reduction == "none" else result


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("trains", [(True, True), (True, False), (False, True)])
def test_plain_tensors(reduction, trains):
    labels, results = ids(0, 50, 3, 4).index_fill(1, torch.tensor([1]), -100), []
    for function in (og.linear_cross_entropy, _reference):
        operands = [(data(0, 3, 4, 8) * 30).double(), data(1, 8, 50).double().T]
        leaves = [t.requires_grad_() for t, wanted in zip(operands, trains, strict=True) if wanted]
        value = function(*operands, labels, reduction)
        results.append(
            [value, *torch.autograd.grad(value, leaves, data(2, 3, 4)[0, 0] if not value.dim() else data(2, 3, 4))]
        )
    assert_close(*results)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradients_from_the_forward_pass_serve_a_retained_graph_too(reduction):
    labels, results = ids(0, 50, 11).index_fill(0, torch.tensor([1]), -100), []
    for function in (og.linear_cross_entropy, _reference):
        operands = [(data(0, 11, 8) * 9).requires_grad_(), data(1, 8, 50).T.requires_grad_()]
        value = function(*operands, labels, reduction)
        results.append([value, *(torch.autograd.grad(value * k, operands, retain_graph=True) for k in (3, -2))])
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("tier", "precision"), [*((tier, "fp32") for tier in TIERS), ("disk", "bf16"), ("disk", "fp16")]
)
def test_a_weight_tied_to_the_embedding(tier, precision):
    twins = Twins(zoo.Tied, precision=precision, scaler=og.LossScaler(initial_scale=16), **TIERS[tier])
    twins.tolerance = twins.tolerance if precision == "fp32" else {"rtol": 0.02, "atol": 0.01}

    def loss_of(model, step):
        function = og.linear_cross_entropy if model is twins.model else _reference
        return function(model.mix(model.embed(ids(step, 90, 3, 7))) / 4, model.embed.weight, ids(step + 9, 90, 3, 7))

    twins.train(loss_of)


@pytest.mark.parametrize("standing", ["slower", "faster"])
@pytest.mark.parametrize("options", [{}, {"memory": "8GiB"}], ids=["no budget", "a roomy one"])
def test_a_bf16_weight_that_fits_gets_fp32_gradients_from_one_pass(standing, options, monkeypatch):
    monkeypatch.setattr(upcast, "speed_against_fp32", lambda dtype: standing)
    monkeypatch.setattr(planner, "SLAB_NUMEL", 256)
    monkeypatch.setattr(loss._Loss, "forward", pytest.fail)
    layer, labels = torch.nn.Linear(8, 90, bias=False).bfloat16().float(), ids(0, 90, 11)
    hidden, weight = (data(0, 11, 8) * 3).bfloat16().requires_grad_(), layer.weight.detach().clone().requires_grad_()
    want = _reference(hidden.float(), weight, labels)
    wanted = torch.autograd.grad(want * 5, (hidden, weight))
    og.prepare(layer, torch.optim.SGD(layer.parameters()), precision="bf16", **options)
    got = og.linear_cross_entropy(hidden, layer.weight, labels)
    (got * 2).backward(retain_graph=True)
    (got * 3).backward()
    grad = layer.weight.grad.clone()
    assert_close((got, hidden.grad, grad), (want, *wanted), rtol=0.02, atol=0.01)
    assert not grad.bfloat16().float().equal(grad)


def test_no_targets_give_what_pytorch_gives():
    hidden, weight, labels = data(0, 3, 8).requires_grad_(), data(1, 20, 8).requires_grad_(), torch.full((3,), -100)
    assert og.linear_cross_entropy(hidden, weight, labels).isnan()
    og.linear_cross_entropy(hidden, weight, labels, "sum").backward()
    assert not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize(
    ("labels", "reduction", "message"),
    [([0, 20], "mean", "label 20"), ([0, -1], "mean", "label -1"), ([0], "mean", "shapes"), ([0, 1], "max", "'max'")],
)
def test_bad_input(labels, reduction, message):
    with pytest.raises(ValueError, match=message):
        og.linear_cross_entropy(data(0, 2, 8), data(1, 20, 8), torch.tensor(labels), reduction)


@pytest.mark.parametrize("stored", [False, True])
def test_a_cap_bounds_each_logit_as_tanh_does(stored):
    torch.manual_seed(0)
    head, hidden, labels = torch.nn.Linear(8, 700), torch.randn(9, 8).requires_grad_(), torch.randint(700, (9,))
    labels[2] = -100
    want = F.cross_entropy(0.5 * torch.tanh(hidden @ head.weight.T / 0.5), labels)
    want_hidden, want_weight = torch.autograd.grad(want, (hidden, head.weight))
    og.prepare(head, torch.optim.SGD(head.parameters()), **({"host_cache": 0} if stored else {}))
    (got := og.linear_cross_entropy(hidden, head.weight, labels, cap=0.5)).backward()
    assert_close((got, hidden.grad, og.gradients(head)["weight"]), (want, want_hidden, want_weight))
