"""Streamed experts against plain transformers and peft."""

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import outgrow as og
from outgrow.params import Slabs, experts, whole_source
from tests.parallel.test_ranks import Team, on
from tests.support import tiny
from tests.support.twins import TIERS, Twins, ids

SHAPE = tiny.FAMILIES["qwen3"] | {"intermediate_size": 32, "num_experts_per_tok": 2, "pad_token_id": 0}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 8},  # two of its second matrices share a slab
    "mixtral": {"num_local_experts": 6, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "granitemoe": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6, "layer_types": ["full_attention"] * 2},
}


def build(family, **changes):
    config = transformers.AutoConfig.for_model(family, **(SHAPE | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def adapted(family):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(build(family), config)


def loss_of(model, step, tokens=7):
    input_ids = ids(step, tiny.VOCAB, 1, tokens)
    return model(input_ids=input_ids, labels=input_ids, use_cache=False).loss


@pytest.fixture(autouse=True)
def short_runs_and_no_whole_stack(monkeypatch):
    joined = Slabs.joined

    def checked(self, indices, access):
        assert len(self.geometry.shape) < 3 or len(indices) == 1
        return joined(self, indices, access)

    monkeypatch.setattr(experts, "_MOST_ROWS", 3)
    monkeypatch.setattr(Slabs, "joined", checked)


@pytest.mark.parametrize("activations", ["keep", "spill", "recompute"])
@pytest.mark.parametrize("family", FAMILIES)
def test_full_tuning(family, activations):
    Twins(lambda: build(family), activations=activations, **TIERS["disk"]).train(loss_of, steps=2)


@pytest.mark.parametrize("activations", ["spill", "recompute"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_adapters_on_experts_never_make_a_whole_stack(family, activations):
    twins = Twins(lambda: adapted(family), activations=activations, **TIERS["disk"])
    twins.backward(lambda model: loss_of(model, 0))
    twins.check_gradients()
    with twins.model.disable_adapter(), twins.plain.disable_adapter():
        assert_close(*twins.both(lambda model: loss_of(model, 0)))


@pytest.mark.parametrize(("activations", "streams"), [("auto", False), ("recompute", True)])
def test_stacks_in_memory_stream_only_to_save_activations(activations, streams):
    twins = Twins(lambda: build("gpt_oss"), activations=activations)
    twins.train(loss_of, steps=1)
    out = twins.model.model.layers[0].mlp.experts(torch.ones(1, 16), torch.tensor([[0, 1]]), torch.ones(1, 2))
    assert (out.grad_fn.name() == "_ExpertsBackward") == streams


def test_bf16_is_as_near_to_fp32_as_plain_pytorchs_bf16():
    def first_layers_gradient(model, optimizer=None):
        x = torch.randn(9, 16, generator=torch.Generator().manual_seed(0)).to(model.down_proj.dtype)
        loss = model(x, ids(1, 6, 9, 2), x[:, :2].abs()).float().square().sum()
        (torch.Tensor.backward if optimizer is None else optimizer.backward)(loss)
        return model.gate_up_proj.grad.float() if optimizer is None else og.gradients(model)["gate_up_proj"]

    twins = Twins(lambda: build("gpt_oss").model.layers[0].mlp.experts, precision="bf16", **TIERS["disk"])
    exact = first_layers_gradient(twins.plain).clone()
    twins.plain.zero_grad()
    plain_error = (first_layers_gradient(twins.plain.bfloat16()) - exact).norm()
    assert (first_layers_gradient(twins.model, twins.optimizer) - exact).norm() < 1.5 * plain_error


def test_an_expert_that_no_token_chose_is_not_read_and_has_no_gradient_written():
    layer = build("mixtral", hidden_size=128, intermediate_size=128, num_local_experts=16).model.layers[0].mlp.experts
    expert_bytes = sum(stack[0].nbytes for stack in layer.parameters())
    layer, optimizer = og.prepare(layer, torch.optim.SGD(layer.parameters()), host_cache=0, activations="keep")
    assert len(whole_source(layer.down_proj).geometry) == 16
    with og.MemoryTracer() as forward:
        loss = layer(torch.ones(5, 128), torch.tensor([[3, 11]] * 5), torch.ones(5, 2)).sum()
    with og.MemoryTracer() as backward:
        optimizer.backward(loss)
    assert 0 < forward.disk_read_bytes <= 2 * expert_bytes
    assert 0 < backward.disk_read_bytes <= 2 * expert_bytes
    assert 0 < backward.disk_written_bytes <= 2 * expert_bytes
    assert og.gradients(layer)["down_proj"].flatten(1).any(1).nonzero().flatten().tolist() == [3, 11]


@pytest.mark.filterwarnings("error:optimizer.accumulate")
@pytest.mark.parametrize("make", [build, adapted])
def test_micro_batches_share_one_pass_over_the_experts(make, monkeypatch):
    twins = Twins(lambda: make("mixtral"), **TIERS["disk"])
    passes = []
    runs_by_expert = experts._runs_by_expert
    monkeypatch.setattr(experts, "_runs_by_expert", lambda *args: passes.append(len(args[0])) or runs_by_expert(*args))
    twins.optimizer.accumulate(lambda number: loss_of(twins.model, number, 4 + number), range(3))
    assert passes == [4 + 5 + 6] * 4  # two layers, forward and backward
    for number in range(3):
        loss_of(twins.plain, number, 4 + number).backward()
    twins.check_gradients()


def _sharded():
    def own_tokens(model, seed):
        return loss_of(model, seed, 2 + seed // 10 % 2)  # so few that the ranks choose other experts

    wide = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    team = Team(lambda: build("mixtral", **wide), zero=3, activations="recompute", **TIERS["disk"])
    stack = whole_source(team.model.model.layers[0].mlp.experts.down_proj)
    assert stack.collective and len(stack.geometry) > 1
    team.train(own_tokens, steps=2)


def test_ranks_whose_tokens_choose_other_experts():
    on(2, _sharded)
