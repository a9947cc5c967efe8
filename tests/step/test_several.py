"""Several optimizers on one model, against plain PyTorch. Each function also runs on ranks, in test_ranks.py."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from tests.support import zoo
from tests.support.twins import adamw, built, data, sgd

SETTINGS = [{}, {"host_cache": 0}, {"precision": "bf16", "host_cache": 0}]


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    return [torch.optim.Muon(matrices, lr=0.01), adamw([p for p in model.parameters() if p.dim() != 2])]


def gan():
    return nn.ModuleDict({"generator": zoo.mlp(), "critic": nn.Sequential(nn.Linear(16, 32), nn.Tanh())})


def gan_optimizers(model):
    return [sgd(model.generator.parameters()), torch.optim.RMSprop(model.critic.parameters(), lr=0.01, eps=1)]


def critic_loss(model, seed):
    fake = model.generator(data(seed, 5, 16)).detach()
    return model.critic(fake).mean() - model.critic(data(seed + 50, 5, 16)).mean()


def generator_loss(model, seed):
    return -model.critic(model.generator(data(seed, 5, 16))).mean()


class Pair:
    """A prepared model with its optimizers, beside a plain one that runs all ranks' micro-batches."""

    def __init__(self, build, make, **options):
        self.plain, self.model = built(build), built(build)
        self.plain_optimizers = make(self.plain)
        _, self.optimizers = og.prepare(self.model, make(self.model), **options)
        self.options = options
        self.error = 0.1 if "precision" in options else 1e-4
        self.start = og.state_dict(self.model)
        self.rank, self.size = (og.rank(), og.world_size()) if "zero" in options else (0, 1)

    def backward(self, through, loss_of, seeds_and_weights):
        total = sum(weight + rank for _, weight in seeds_and_weights for rank in range(self.size))
        for seed, weight in seeds_and_weights:
            self.optimizers[through].backward(loss_of(self.model, seed + 10 * self.rank), weight + self.rank)
            for rank in range(self.size):
                (loss_of(self.plain, seed + 10 * rank) * (weight + rank) / total).backward()

    def step(self, which):
        params = self.plain_optimizers[which].param_groups[0]["params"]
        norm = nn.utils.clip_grad_norm_(params, self.options.get("max_grad_norm", torch.inf))
        for optimizer in (self.optimizers[which], self.plain_optimizers[which]):
            optimizer.step()
        assert self.optimizers[which].grad_norm == pytest.approx(norm.item(), rel=self.error)

    def zero_grad(self, *which):
        for at in which:
            self.optimizers[at].zero_grad()
            self.plain_optimizers[at].zero_grad()

    def check(self, error):
        weights = self.plain.state_dict()
        for name, got in og.state_dict(self.model).items():
            assert (got - weights[name]).norm() <= error * (weights[name] - self.start[name]).norm(), name


def train_with_muon(options):
    pair = Pair(lambda: nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)), muon_and_adamw, **options)
    for step in range(2):
        pair.backward(step, zoo.vector_loss, [(seed + 100 * step, 1 + seed) for seed in range(4)])
        pair.step(0)
        assert pair.optimizers[1].has_unused_gradients() and not pair.optimizers[0].has_unused_gradients()
        pair.step(1)
        pair.zero_grad(0, 1)
    pair.check(max(pair.error, 0.03))  # Muon orthogonalises in bf16, where a gradient's last bit can flip a rounding


def train_a_gan(options):
    pair = Pair(gan, gan_optimizers, **options)
    for step in range(2):
        pair.backward(1, critic_loss, [(step, 7), (step + 2, 2)])
        pair.step(1)
        pair.backward(0, generator_loss, [(step + 4, 1), (step + 6, 3)])
        pair.step(0)
        pair.zero_grad(0, 1)
    pair.check(pair.error)


def resume(options, folder):
    def step(pair, seed):
        pair.optimizers[0].backward(zoo.vector_loss(pair.model, seed + 10 * pair.rank))
        for optimizer in pair.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    first, second = (Pair(zoo.mlp, muon_and_adamw, **options) for _ in range(2))
    step(first, 0)
    og.save(folder, first.model, first.optimizers)
    og.load(folder, second.model, second.optimizers)
    step(first, 1)
    step(second, 1)
    assert_close(og.state_dict(second.model), og.state_dict(first.model), rtol=0, atol=0)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("train", [train_with_muon, train_a_gan])
def test_each_clips_and_steps_its_own(train, options):
    train(options | {"max_grad_norm": 0.1})


@pytest.mark.parametrize("options", SETTINGS[::2], ids=str)
def test_they_resume_together(options, tmp_path):
    resume(options, tmp_path / "saved")


def test_a_call_counts_for_an_optimizer_that_it_does_not_reach():
    pair = Pair(gan, gan_optimizers)
    pair.backward(0, lambda model, seed: (generator_loss if seed == 1 else critic_loss)(model, seed), [(0, 5), (1, 2)])
    pair.step(1)
    pair.step(0)
    pair.check(pair.error)


def test_the_loss_scale_moves_once_for_both():
    scaler = og.LossScaler(initial_scale=16, growth_interval=2, hysteresis=1)
    pair, scales = Pair(zoo.mlp, muon_and_adamw, precision="fp16", scaler=scaler), []
    for factor in (1, 1, torch.inf, 1):
        pair.optimizers[1].backward(zoo.vector_loss(pair.model, 0) * factor)
        for optimizer in pair.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scales.append(pair.optimizers[0].loss_scale)
    assert scales == [16, 32, 16, 16]


def test_a_parameter_has_one_optimizer():
    model = zoo.mlp()
    with pytest.raises(ValueError, match="optimizers 0 and 1 both have"):
        og.prepare(model, [sgd(model.parameters()), sgd(model[3].parameters())])
    _, (first, _) = og.prepare(model, [sgd(model[0].parameters()), sgd(model[3].parameters())])
    with pytest.raises(ValueError, match="another of the model's optimizers"):
        first.add_param_group({"params": model[3].parameters()})
    assert len(first.param_groups) == 1
