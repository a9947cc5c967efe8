"""What the public kernels refuse."""

import math

import pytest
import torch

import outgrow as og
from outgrow.errors import InputError

SHARED = torch.ones(4, 4)
POWERS = [(torch.tensor([0.9]), torch.tensor([0.9]))] * 2
# Tensors replace the second entry of a list, so that the first would be updated if checks came late.
REFUSALS = [
    ({"grads": torch.ones(2, 8)}, r"grads\[1\] has shape \(2, 8\)"),
    ({"exp_avgs": torch.ones(4, 4).int()}, r"exp_avgs\[1\] is torch.int32"),
    ({"exp_avgs": torch.ones(4, 4, device="meta")}, "is on meta"),
    ({"exp_avgs": torch.ones(4, 4).to_sparse()}, "dense"),
    ({"exp_avgs": torch.ones(4).expand(4, 4)}, r"elements of exp_avgs\[1\] overlap"),
    ({"exp_avgs": SHARED, "exp_avg_sqs": SHARED.T}, "overlap"),
    ({"params": SHARED, "grads": SHARED}, "overlap"),
    ({"exp_avg_sqs": []}, "0 exp_avg_sqs for 2 params"),
    ({"grads": [torch.ones(4, 4), None]}, r"grads\[1\] is a NoneType"),
    ({"masters": [None, torch.ones(4, 4).short()]}, "master"),
    ({"masters": torch.ones(2, 4, 4)}, "list of tensors"),
    ({"lr": [0.1]}, "1 values of lr"),
    ({"lr": math.nan}, "lr=nan"),
    ({"step": 0}, "count from 1"),
    ({"step": None}, "step or beta_powers"),
    ({"beta_powers": POWERS}, "step or beta_powers"),
    ({"step": None, "beta_powers": [(0.9, 0.9)] * 2}, "advanced in place"),
    ({"betas": (0.9, 1.0)}, r"betas\[1\]=1.0"),
    ({"eps": torch.ones(2)}, "one-element"),
    ({"grad_scale": 0}, "other than 0"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS)
def test_bad_arguments_are_refused_before_anything_is_written(changes, message):
    lists = {name: [torch.ones(4, 4), torch.ones(4, 4)] for name in ("params", "grads", "exp_avgs", "exp_avg_sqs")}
    arguments = {**lists, "lr": 0.1, "step": 1}
    for name, value in changes.items():
        arguments[name] = [lists[name][0], value] if name in lists and torch.is_tensor(value) else value
    with pytest.raises(InputError, match=message):
        og.optim.adam_(**arguments)
    assert all(tensors[0].eq(1).all() for tensors in lists.values())


def test_a_gradient_is_not_divided_twice():
    grad = torch.ones(8)
    with pytest.raises(InputError, match=r"unscale_\(\): grads\[0\] and grads\[1\] overlap"):
        og.optim.unscale_([grad[:5], grad[4:]], 2.0)


def test_parameters_may_share_a_gradient():
    params, grad = [torch.ones(9), torch.ones(9)], torch.ones(9)
    og.optim.adagrad_(params, [grad, grad], [torch.zeros(9), torch.zeros(9)], lr=[0.25, 0.5])
    assert [param[8].item() for param in params] == [0.75, 0.5]
