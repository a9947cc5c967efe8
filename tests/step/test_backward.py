"""A pass reaches what its loss depends on, and nothing else."""

import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import outgrow as og
from tests.support import zoo
from tests.support.twins import Twins, built, data


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "scaler": og.LossScaler(initial_scale=64)}], ids=str)
def test_two_models_on_two_threads(options):
    first, second = Twins(zoo.mlp, **options), Twins(zoo.mlp, **options)

    def train_second():
        for seed, weight in ((2, 5), (3, 2)):
            second.optimizer.backward(zoo.vector_loss(second.model, seed), weight)

    def meanwhile(_):
        (thread := threading.Thread(target=train_second)).start()
        thread.join()

    first.optimizer.backward(zoo.vector_loss(first.model, 0), 1)
    (loss := zoo.vector_loss(first.model, 1)).register_hook(meanwhile)
    first.optimizer.backward(loss, 3)
    for twins, shares in ((first, {0: 1 / 4, 1: 3 / 4}), (second, {2: 5 / 7, 3: 2 / 7})):
        sum(zoo.vector_loss(twins.plain, seed) * share for seed, share in shares.items()).backward()
        twins.tolerance = {"rtol": 1e-2, "atol": 1e-3} if options else twins.tolerance
        twins.check_gradients()


def test_scale_and_weight_reach_what_only_a_reentrant_checkpoint_uses():
    first, second = Twins(zoo.mlp, scaler=og.LossScaler(initial_scale=64)), Twins(zoo.mlp, host_cache=0)
    tail, plain_tail = built(zoo.mlp), built(zoo.mlp)
    for seed, weight in enumerate((1, 3, 4)):
        got, want = first.both(lambda model, seed=seed: model(data(seed, 5, 16)))
        if seed < 2:  # the last call reaches only the first model, and still counts for the tail
            got = checkpoint(lambda x: tail(x), got, use_reentrant=True)
            want = plain_tail(want)
        got = checkpoint(lambda x: second.model(x), got, use_reentrant=True)
        first.optimizer.backward(got.square().mean(), weight)
        (second.plain(want).square().mean() * weight / 8).backward()
    first.check_gradients()
    second.check_gradients()
    assert_close([p.grad for p in tail.parameters()], [p.grad for p in plain_tail.parameters()])


def test_an_unscaled_optimizer_may_run_backward_through_a_scaled_model():
    first, second = Twins(zoo.mlp), Twins(zoo.mlp, scaler=og.LossScaler(initial_scale=64))
    first.optimizer.backward(zoo.vector_loss(torch.nn.Sequential(first.model, second.model), 0))
    zoo.vector_loss(torch.nn.Sequential(first.plain, second.plain), 0).backward()
    second.check_gradients()
