"""A plan knows what it was made for."""

import pytest
import torch
from torch import nn

from outgrow.errors import InputError
from outgrow.planning.inputs import checked_plan, plan_for
from outgrow.planning.options import Options


def mlp(width=8):
    return nn.Sequential(nn.Linear(64, width, bias=False), nn.Linear(width, 64, bias=False))


def planned(model, optimizers, **options):
    return plan_for(model, optimizers, Options.parse(options), None)


def test_each_optimizer_counts_the_state_that_it_will_hold():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    kinds = (torch.optim.Muon, torch.optim.AdamW, torch.optim.SGD, torch.optim.Rprop)
    optimizers = [kind(layer.parameters(), lr=0.1) for kind, layer in zip(kinds, model, strict=True)]
    plan = planned(model, optimizers)
    assert not any(optimizer.state for optimizer in optimizers)
    model(torch.ones(2, 64)).sum().backward()
    for optimizer, layer, placement in zip(optimizers, model, plan.placements, strict=True):
        optimizer.step()
        state = [value for value in optimizer.state[layer.weight].values() if value is not None and value.ndim]
        assert placement.state_bytes == sum(value.nbytes for value in state)


def test_a_plan_is_refused_for_what_it_was_not_made_for():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    plan = planned(model, [optimizer])
    assert checked_plan(plan, model, [optimizer], {}) is plan
    with pytest.raises(InputError, match=r"0.weight had shape=\(8, 64\), and now has \(9, 64\)"):
        checked_plan(plan, mlp(9), [optimizer], {})
    with pytest.raises(InputError, match=r"optimizers \['AdamW'\], and these are \['SGD'\]"):
        checked_plan(plan, model, [torch.optim.SGD(model.parameters())], {})
    with pytest.raises(InputError, match="had 2 parameters, and this has 4"):
        checked_plan(plan, nn.Sequential(*model, nn.Linear(1, 1)), [optimizer], {})
    with pytest.raises(InputError, match="got plan='auto'"):
        checked_plan("auto", model, [optimizer], {})
    model[1].requires_grad_(False)
    with pytest.raises(InputError, match=r"1.weight had state_bytes_per_element=8.0, and now has 0.0"):
        checked_plan(plan, model, [optimizer], {})


def test_options_beside_a_plan_may_repeat_it_but_not_contradict_it(tmp_path):
    model = mlp()
    options = {"memory": "2GiB", "disk": tmp_path, "precision": "auto", "max_grad_norm": 1.0}
    plan = planned(model, [], **options)
    assert checked_plan(plan, model, [], options | {"memory": 2 << 30, "device": "cpu", "zero": 0}) is plan
    for name, value in {"memory": "3GiB", "activations": "spill", "max_grad_norm": 2.0, "host_cache": 0}.items():
        with pytest.raises(InputError, match=f"got {name}={value!r}, and the plan was made with"):
            checked_plan(plan, model, [], {name: value})
    assert checked_plan(planned(model, []), model, [], {"max_grad_norm": 2.0}).options.max_grad_norm == 2.0
