"""Several optimizers on one model, saved and loaded as a list."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from tests.checkpoint.runs import assert_same, on, weights
from tests.support.twins import adamw, data, sgd


def muon_with_adamw():
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24))
    matrices, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))

    def step(optimizers, backward, seed):
        backward(optimizers[0], (model(data(seed, 6, 24)) - data(seed + 50, 6, 24)).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return model, [torch.optim.Muon(matrices, lr=0.02), adamw(others)], step


def gan():
    model = nn.ModuleDict({"generator": nn.Linear(24, 40), "critic": nn.Linear(40, 20)})

    def step(optimizers, backward, seed):
        def score(rows):
            return model.critic(rows).tanh().mean()

        def update(optimizer, loss):
            backward(optimizer, loss)
            optimizer.step()
            for each in optimizers:
                each.zero_grad()

        update(optimizers[1], score(model.generator(data(seed, 6, 24)).detach()) - score(data(seed + 50, 6, 40)))
        update(optimizers[0], -score(model.generator(data(seed, 6, 24))))

    return model, [adamw(model.generator.parameters()), sgd(model.critic.parameters())], step


def started(build, seed, options):
    """The model, its optimizers, and a function that takes steps. Without `options` it is plain PyTorch."""
    torch.manual_seed(seed)
    model, optimizers, step = build()
    if options is not None:
        model, optimizers = og.prepare(model, optimizers, **options)

    def train(seeds):
        for seed in seeds:
            step(optimizers, lambda optimizer, loss: optimizer.backward(loss) if options else loss.backward(), seed)
        return weights(model)

    return model, optimizers, train


def _resume(path, build, options, wait=True):
    model, optimizers, train = started(build, 0, options)
    train(range(2))
    saving = og.save(path, model, optimizers, "extra", wait=wait)
    want = train(range(2, 4))
    wait or saving.result()
    # Into a new model, and back in time in the one that has gone on.
    for resumed, again, go_on in (started(build, 1, options), (model, optimizers, train)):
        assert og.load(path, resumed, again) == "extra"
        assert_same(go_on(range(2, 4)), want)
    return want


@pytest.mark.parametrize("build", [muon_with_adamw, gan])
@pytest.mark.parametrize("options", [None, {"memory": "8GiB", "host_cache": 0}])
def test_a_list_resumes_bit_for_bit_and_follows_plain_pytorch(ckpt, build, options):
    got = _resume(ckpt, build, options)
    # Muon orthogonalises in bf16, which turns a last bit of a gradient into a part in 256 of an update.
    assert_close(got, started(build, 0, None)[2](range(4)), rtol=0, atol=1e-5 if build is gan else 1e-3)


def test_a_list_that_two_ranks_saved_goes_on_in_plain_pytorch(ckpt):
    want, _ = on(2, _resume, ckpt, gan, {"zero": 3}, False)
    model, optimizers, train = started(gan, 1, None)
    og.load(ckpt, model, optimizers)
    assert_close(train(range(2, 4)), want)


def test_another_number_or_order_of_optimizers_is_refused_before_a_change(ckpt):
    model, optimizers, train = started(gan, 0, None)
    saved = train(range(1))
    og.save(ckpt, model, optimizers)
    later = train(range(1, 2))
    for given, message in [(optimizers[0], r"state of 2 \(AdamW, SGD\)"), (optimizers[::-1], "of AdamW, not of SGD")]:
        with pytest.raises(InputError, match=message):
            og.load(ckpt, model, given)
    assert_same(weights(model), later)
    og.load(ckpt, model, None)
    assert_same(weights(model), saved)


def test_a_list_of_one_is_stored_as_that_optimizer(ckpt):
    model, optimizers, train = started(gan, 0, None)
    train(range(1))
    sections = []
    for given in (optimizers[0], optimizers[:1]):
        og.save(ckpt, model, given)
        sections.append(json.loads((ckpt / "manifest.json").read_bytes())["state"]["optimizer"])
    assert sections[0] == sections[1] and sections[0]["kind"] == "AdamW"
