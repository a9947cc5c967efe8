"""A prepared model beside a plain one that is built from the same seed."""

import torch
from torch.testing import assert_close

import outgrow as og

TIERS = {"memory": {}, "cached": {"host_cache": "24KiB"}, "disk": {"host_cache": 0}}


def data(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def ids(seed, high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def sgd(parameters):
    """Unlike Adam it shows a wrong factor, and its momentum and decay show a wrong state."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.5, eps=1e-4)


def built(build):
    torch.manual_seed(0)
    return build()


class Twins:
    def __init__(self, build, make_optimizer=sgd, **options):
        self.plain, self.model = built(build), built(build)
        self.plain_optimizer = make_optimizer(self.plain.parameters())
        self.inner = make_optimizer(self.model.parameters())
        self.model, self.optimizer = og.prepare(self.model, self.inner, **options)
        self.max_grad_norm = options.get("max_grad_norm")
        self.tolerance = {"rtol": 1e-4, "atol": 1e-5}

    def both(self, action):
        """Runs `action(model)` on each twin from the same random state."""
        results = []
        for model in (self.model, self.plain):
            torch.manual_seed(1)
            results.append(action(model))
        return results

    def backward(self, loss_of):
        got, want = self.both(loss_of)
        assert_close(got, want, **self.tolerance)
        self.optimizer.backward(got)
        want.backward()

    def step(self):
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.plain.parameters(), self.max_grad_norm)
        for optimizer in (self.optimizer, self.plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def check_gradients(self):
        want = {name: p.grad.to_dense() for name, p in self.plain.named_parameters() if p.grad is not None}
        got = {name: grad.to_dense() for name, grad in og.gradients(self.model).items()}
        assert_close(got, want, **self.tolerance)

    def check_weights(self):
        assert_close(og.state_dict(self.model), dict(self.plain.state_dict()), **self.tolerance)

    def train(self, loss_of, steps=3):
        """`loss_of(model, step)`. Looks only at the ends, because a look runs the updates that were deferred."""
        for step in range(steps):
            self.backward(lambda model, step=step: loss_of(model, step))
            if not step:
                self.check_gradients()
            self.step()
        self.check_weights()
