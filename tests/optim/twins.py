"""One of our optimizers beside its `torch.optim` namesake in float64, fed the same gradients."""

import pytest
import torch
from torch.testing import assert_close

import outgrow as og

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The decay is large enough to tell Adam from AdamW.
OPTIMIZERS = {
    "adam": ("Adam", {"weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}),
    "adamw": ("AdamW", {"weight_decay": 0.3}),
    "amsgrad": ("Adam", {"amsgrad": True, "betas": (0.5, 0.3), "weight_decay": 0.3, "decoupled_weight_decay": True}),
    "adagrad": ("Adagrad", {"weight_decay": 0.3, "lr_decay": 0.2, "initial_accumulator_value": 0.1, "maximize": True}),
    "sgd": ("SGD", {"weight_decay": 0.3, "maximize": True}),
    "momentum": ("SGD", {"weight_decay": 0.3, "momentum": 0.9, "dampening": 0.25}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True}),
}


def build(kind, params, namespace=og.optim, **options):
    name, defaults = OPTIMIZERS[kind]
    return getattr(namespace, name)(params, **{"lr": 0.05, **defaults, **options})


def wide(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


class Twins:
    def __init__(self, kind, params, **our_options):
        self.params, self.wants = params, [wide(param) for param in params]
        self.ours, self.theirs = build(kind, params, **our_options), build(kind, self.wants, torch.optim)

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def step(self, having=None):
        for index, (param, want) in enumerate(zip(self.params, self.wants, strict=True)):
            param.grad = want.grad = None
            if having is None or index in having:
                param.grad = torch.randn(param.shape, dtype=param.grad_dtype)
                want.grad = wide(param.grad)
        grads = [(param.grad, param.grad.clone()) for param in self.params if param.grad is not None]
        self.ours.step()
        assert all(grad.equal(before) for grad, before in grads)
        if self.ours.max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_(self.wants, self.ours.max_grad_norm)
            assert self.ours.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        self.theirs.step()
        self.compare()

    def compare(self):
        saved, got, expected = self.ours.state_dict()["state"], [], []
        for index, (param, want) in enumerate(zip(self.params, self.wants, strict=True)):
            state = saved.get(index, {})
            exact = state.get("master", param)
            got.append(exact)
            expected.append(want)
            if exact is not param:
                assert ((param - exact).abs() <= exact.abs() * torch.finfo(param.dtype).eps / 2 + 2**-25).all()
            if state and self.ours.defaults["state_bits"] == 32:
                assert state.keys() - {"master"} == self.theirs.state[want].keys()
                got += [state[name] for name in self.theirs.state[want]]
                expected += self.theirs.state[want].values()
        assert [tensor.shape for tensor in got] == [tensor.shape for tensor in expected]
        assert_close(*(torch.cat([wide(t).flatten() for t in side]) for side in (got, expected)), rtol=1e-5, atol=1e-5)
