"""Moving averages and other copies of a 16-bit model's weights follow its fp32 masters."""

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import outgrow as og
from tests.ranks import run
from tests.support import zoo
from tests.support.twins import TIERS, Twins

DECAY = 0.999


def by_diffusers(model):
    from diffusers.training_utils import EMAModel

    averages = [EMAModel(model.parameters(), DECAY, DECAY, foreach=foreach) for foreach in (False, True)]
    for average in averages:
        average.optimization_step = 5
    return lambda: [a.step(model.parameters()) for a in averages], lambda: [
        p for a in averages for p in a.shadow_params
    ]


def by_swa_utils(model):
    ways = [{}, {"avg_fn": swa_utils.get_ema_avg_fn(DECAY)}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(DECAY)}]
    averages = [swa_utils.AveragedModel(model, **way) for way in ways]
    return (
        lambda: [a.update_parameters(model) for a in averages],
        lambda: [p for a in averages for p in og.state_dict(a.module).values()],
    )


def by_hand(model):
    copies = [
        (p.detach().clone(), p.data.clone(), torch.zeros_like(p), p.detach().float().clone())
        for p in model.parameters()
    ]

    @torch.no_grad()
    def update():
        for (first, second, third, fourth), p in zip(copies, model.parameters(), strict=True):
            first.lerp_(p, 1 - DECAY)
            second.mul_(DECAY).add_(p.data, alpha=1 - DECAY)
            third.copy_(DECAY * third + (1 - DECAY) * p)
            fourth.lerp_(p.float(), 1 - DECAY)

    return update, lambda: [c.to_global() if isinstance(c, og.DTensor) else c for own in copies for c in own]


def check(start_average, atol, build=zoo.mlp, **options):
    """The oracle is the same average of a plain model that is given the masters after each step."""
    twins = Twins(build, lambda p: torch.optim.AdamW(p, lr=1e-3), precision="bf16", **options)
    (update, values), (plain_update, plain_values) = twins.both(start_average)
    for step in range(5):
        twins.optimizer.backward(zoo.vector_loss(twins.model, step))
        twins.step()
        twins.plain.load_state_dict(og.state_dict(twins.model))
        update()
        plain_update()
    assert_close(values(), plain_values(), rtol=0, atol=atol)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("start_average", [by_diffusers, by_swa_utils, by_hand])
def test_an_average_is_that_of_the_masters(start_average, tier):
    check(start_average, 3e-7, **TIERS[tier])


def _on_ranks():
    check(by_hand, 3e-7, zero=0)
    check(by_swa_utils, 3e-7, lambda: torch.nn.Linear(16, 16, bias=False), zero=3)
    check(by_swa_utils, 3e-7, zoo.Branches, mesh=og.Mesh({"tp": 2}), tensor_parallel={"a": "column", "b": "row"})
    # Here each rank has only a part of the masters, so it averages the rounded weights, in fp32.
    check(by_hand, 2**-9, zero=1)
    check(by_swa_utils, 2**-8, zero=1)
    model = Twins(zoo.mlp, precision="bf16", zero=1).model
    if og.rank() == 0:
        assert model[0].weight.detach().clone().dtype == torch.float32


def test_on_ranks():
    run(2, _on_ranks)


def test_a_backup_by_clone_keeps_the_masters():
    twins = Twins(zoo.mlp, precision="bf16", host_cache=0)
    for parameter in twins.model.parameters():
        backup = parameter.detach().cpu().clone()
        parameter.data.zero_().copy_(backup)
    twins.tolerance = {"rtol": 0, "atol": 0}
    twins.check_weights()


def test_a_weight_equals_its_copy():
    weight = Twins(zoo.mlp, precision="bf16").model[0].weight
    start = weight.detach().clone()
    assert torch.equal(weight, start) and torch.allclose(start, weight, rtol=0, atol=0) and (weight == start).all()
    penalty = (weight - start).square().sum() + torch.dist(weight, start)
    penalty.backward()
    assert penalty == 0 and not weight.grad.any()


def test_inside_the_model_a_copy_has_16_bits():
    class Copies(torch.nn.Linear):
        def forward(self, x):
            self.seen = {self.weight.clone().dtype, (self.weight.detach() * 2).dtype, torch.zeros_like(self.bias).dtype}
            return super().forward(x)

    model = Twins(lambda: Copies(2, 2), precision="bf16").model
    model(torch.ones(2))
    assert model.seen == {torch.bfloat16}
