"""Any model, any optimizer, any tier: the numbers of plain PyTorch."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.planning import planner
from tests.support import tiny, zoo
from tests.support.twins import TIERS, Twins, adamw, built, data, ids


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", zoo.ZOO)
def test_any_model_trains_as_in_plain_pytorch(name, tier):
    build, loss = zoo.ZOO[name]
    Twins(build, **TIERS[tier], max_grad_norm=0.5).train(loss, steps=4)


@pytest.mark.parametrize("activations", ["keep", "spill", "recompute"])
@pytest.mark.parametrize("name", ["convolutional", "transformer"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_every_way_with_activations(name, activations, tier):
    build, loss = zoo.ZOO[name]
    Twins(build, activations=activations, **TIERS[tier]).train(loss)


def test_recompute_runs_blocks_twice():
    twins, calls = Twins(zoo.transformer, activations="recompute"), []
    twins.model.layers[0].linear1.register_forward_hook(lambda *_: calls.append(1))
    twins.backward(lambda model: zoo.sequence_loss(model, 0))
    assert len(calls) == 2


def _t5():
    config = transformers.T5Config(vocab_size=90, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def _bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=90, **sizes))


def _lora():
    import peft

    return peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4, init_lora_weights=False))


FAMILIES = {name: lambda name=name: tiny.model(name) for name in ("llama", "gpt2", "gemma2", "mixtral")}
FAMILIES |= {"t5": _t5, "bert": _bert, "lora": _lora}


def _own_loss(model, step):
    return model(input_ids=ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9)).loss


@pytest.mark.parametrize(
    ("family", "activations"),
    [*((family, "auto") for family in FAMILIES), ("llama", "recompute"), ("lora", "recompute")],
)
def test_hugging_face_families(family, activations):
    Twins(FAMILIES[family], host_cache="24KiB", activations=activations).train(_own_loss, steps=2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_generates(mode):
    plain = tiny.model().eval()
    model, nothing = og.prepare(tiny.model().eval(), None, host_cache=0)
    with mode():
        texts = [m.generate(ids(0, 90, 2, 4), max_new_tokens=4, do_sample=False) for m in (model, plain)]
    assert nothing is None and texts[0].equal(texts[1])
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("name", ["transformer", "recurrent", "lends", "convolutional"])
def test_inference_between_steps(name):
    build, loss = zoo.ZOO[name]
    twins = Twins(build, adamw, host_cache=0)
    for step in range(2):
        twins.backward(lambda model, step=step: loss(model.train(), step))
        twins.step()
        with torch.inference_mode():
            assert_close(*twins.both(lambda model: loss(model.eval(), 9)), **twins.tolerance)


class _Decaying(torch.optim.AdamW):
    """A subclass may change anything, so it must run its own code."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data * 0.9


OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, lr=0.01, weight_decay=0.5, amsgrad=True, eps=1e-4),
    "adamw": adamw,
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.05, lr_decay=0.1, initial_accumulator_value=0.3),
    "plain sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "damped sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.5, dampening=0.5),
    "ours": lambda p: og.optim.AdamW(p, lr=0.01, weight_decay=0.5, eps=1e-4, max_grad_norm=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=0.001, momentum=0.5, centered=True, eps=1e-4),
    "foreach": lambda p: torch.optim.NAdam(p, lr=0.01, eps=1e-4, foreach=True),
    "adafactor": lambda p: torch.optim.Adafactor(p),
    "muon": lambda p: torch.optim.Muon([w for w in p if w.dim() == 2], lr=0.01),
    "subclass": lambda p: _Decaying(p, lr=0.01, eps=1e-4),
}


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer(name, tier):
    twins = Twins(zoo.Branches, OPTIMIZERS[name], **TIERS[tier])
    for step in range(5):
        twins.backward(lambda model, step=step: zoo.vector_loss(model, step))
        if name == "muon":  # it orthogonalises in bf16, where a gradient's last bit can flip a rounding
            twins.check_gradients()
            for key, grad in og.gradients(twins.model).items():
                twins.plain.get_parameter(key).grad = grad
        twins.step()
    twins.check_weights()
    got, want = (optimizer.state_dict()["state"] for optimizer in (twins.optimizer, twins.plain_optimizer))
    assert_close(got, want, rtol=1e-3, atol=1e-5)


class _Wrapper(torch.optim.Optimizer):
    """As Lookahead and its kin: an optimizer inside, tables by parameter and by id, and marks on the parameters."""

    def __init__(self, parameters):
        self.base = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
        super().__init__(self.base.param_groups, {})
        everything = self.param_groups[0]["params"]
        self.decays, self.shifts = dict.fromkeys(everything, 0.9), {id(p): 0.01 for p in everything}
        self.matrices = {p for p in everything if p.dim() == 2}
        everything[0].factor = 0.5

    @torch.no_grad()
    def step(self):
        self.base.step()
        for p in self.param_groups[0]["params"]:
            p.mul_(self.decays[p] * getattr(p, "factor", 1)).add_(self.shifts[id(p)] * (p in self.matrices))
            p.factor = 0.9


def test_an_optimizer_that_wraps_another_finds_its_parameters_in_16_bits():
    twins = Twins(zoo.mlp, _Wrapper, precision="bf16")
    twins.tolerance = {"rtol": 0.02, "atol": 0.003}
    twins.train(zoo.vector_loss, steps=4)
    assert set(twins.inner.base.state) == set(twins.model.parameters())


@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_optimizer_state_spills_too(name):
    twins = Twins(zoo.mlp, OPTIMIZERS[name], host_cache=0)
    twins.train(zoo.vector_loss, steps=1)
    store = twins.model[0].weight.source.store
    store.settle()
    moments = {"adamw": 2, "rmsprop": 3}[name]
    assert store.usage("disk", "state") == moments * sum(p.nbytes for p in twins.plain.parameters())
    assert store.usage("host") == 0


@pytest.mark.parametrize("build", [zoo.mlp, zoo.ZOO["channels last"][0]])
def test_8_bit_state_does_not_depend_on_the_tier(build):
    twins = Twins(build, lambda p: og.optim.AdamW(p, lr=0.01, eps=1e-4, state_bits=8), host_cache=0)
    for step in range(3):
        for got, want in zip(twins.model.parameters(), twins.plain.parameters(), strict=True):
            got.grad, want.grad = data(step, *want.shape), data(step, *want.shape)
        twins.step()
    twins.tolerance = {"rtol": 0, "atol": 0}
    twins.check_weights()
    saved = twins.optimizer.state_dict()
    assert_close(saved["state"], twins.plain_optimizer.state_dict()["state"], rtol=0, atol=0)
    twins.optimizer.load_state_dict(saved)
    assert_close(twins.optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimizer_that_reruns_its_closure(precision):
    twins = Twins(zoo.mlp, lambda p: torch.optim.LBFGS(p, lr=0.5, max_iter=2), host_cache=0, precision=precision)
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := zoo.vector_loss(model, 0)).backward()
            return loss

        optimizer.step(closure)
    twins.tolerance["atol"] = {"fp32": 1e-5, "bf16": 5e-3}[precision]
    twins.check_weights()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, lr=0.1), lambda p: torch.optim.Adagrad(p, eps=1e-3)])
def test_sparse_gradients(make, tier):
    Twins(lambda: zoo.Tied(sparse=True), make, **TIERS[tier]).train(zoo.token_loss)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("clear", ["none", "zeros", "model zeros", "never"])
def test_backward_calls_add_up(tier, clear):
    twins = Twins(zoo.Tied, **TIERS[tier])
    for step, calls in enumerate((1, 4, 2)):
        for call in range(calls):
            twins.backward(lambda model, seed=10 * step + call: zoo.token_loss(model, seed) / 8)
        for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
            optimizer.step()
            if clear != "never":
                (model if clear == "model zeros" else optimizer).zero_grad(set_to_none=clear == "none")
    twins.check_gradients()
    twins.check_weights()


@pytest.mark.parametrize("tier", TIERS)
def test_weighted_calls_give_the_mean_over_all_tokens(tier):
    twins, weights = Twins(zoo.Branches, **TIERS[tier]), (3, 0, 11, torch.tensor(2))
    for _ in range(2):
        for call, weight in enumerate(weights):
            twins.optimizer.backward(zoo.vector_loss(twins.model, call) * (1 if weight else torch.nan), weight=weight)
            (zoo.vector_loss(twins.plain, call) * weight / 16).backward()
        twins.check_gradients()
        want = torch.nn.utils.get_total_norm([p.grad for p in twins.plain.parameters() if p.grad is not None])
        twins.step()
        assert twins.optimizer.grad_norm == pytest.approx(want.item(), rel=1e-5)
    twins.check_weights()
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0))
    with pytest.raises(ValueError, match="all of a step's calls, or to none"):
        twins.optimizer.backward(zoo.vector_loss(twins.model, 0), weight=2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_two_prepared_models_and_a_plain_one_in_one_loss(precision):
    scaler = og.LossScaler(initial_scale=64)
    first, second = Twins(zoo.mlp, host_cache=0, precision=precision, scaler=scaler), Twins(zoo.Lends, host_cache=0)
    tail, plain_tail = built(zoo.mlp), built(zoo.mlp)
    for call, weight in enumerate((1, 3)):
        first.optimizer.backward(tail(second.model(first.model(data(call, 5, 16)))).square().mean(), weight)
        loss = plain_tail(second.plain(first.plain(data(call, 5, 16)))).square().mean()
        (loss * weight / 4).backward()
    assert_close(tail[0].weight.grad, plain_tail[0].weight.grad, rtol=1e-2, atol=1e-3)
    for twins in (first, second):
        twins.tolerance = {"rtol": 1e-2, "atol": 1e-3} if precision == "fp16" else twins.tolerance
        twins.check_gradients()
        twins.step()
        twins.check_weights()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attached", ["before", "after"])
def test_schedulers_and_step_hooks(attached):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

    plain, model, hooked = built(zoo.mlp), built(zoo.mlp), []
    plain_optimizer, optimizer = adamw(plain.parameters()), adamw(model.parameters())
    optimizer.register_step_post_hook(lambda *_: hooked.append(1))
    scheduler = schedule(optimizer) if attached == "before" else None
    model, optimizer = og.prepare(model, optimizer, host_cache=0)
    runs = (model, optimizer, scheduler or schedule(optimizer)), (plain, plain_optimizer, schedule(plain_optimizer))
    for step in range(4):
        for net, opt, sched in runs:
            zoo.vector_loss(net, step).backward()
            opt.step()
            sched.step()
            opt.zero_grad()
    assert len(hooked) == 4 and isinstance(optimizer, torch.optim.Optimizer)
    assert_close(og.state_dict(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "damped sgd", "rmsprop", "ours"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_optimizer_state_survives_prepare_and_a_file(name, tier, tmp_path):
    twins = Twins(zoo.mlp, OPTIMIZERS[name], **TIERS[tier])
    twins.train(zoo.vector_loss, steps=2)
    torch.save([twins.model.state_dict(), twins.optimizer.state_dict()], tmp_path / "saved.pt")
    for load_first in (True, False):
        weights, state = torch.load(tmp_path / "saved.pt", weights_only=True)
        model = zoo.mlp()
        optimizer = OPTIMIZERS[name](model.parameters())
        if not load_first:
            model, optimizer = og.prepare(model, optimizer, **TIERS[tier])
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        if load_first:
            model, optimizer = og.prepare(model, optimizer, **TIERS[tier])
            twins.train(zoo.vector_loss, steps=1)
        optimizer.backward(zoo.vector_loss(model, 0))
        optimizer.step()
        assert_close(og.state_dict(model), dict(twins.plain.state_dict()), **twins.tolerance)


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_group_added_later_and_a_tensor_outside_the_model(tier):
    twins = Twins(zoo.mlp, lambda p: adamw(list(p)[:2]), **TIERS[tier])
    scales = {}
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        scales[model] = nn.Parameter(torch.tensor(2.0))
        optimizer.add_param_group({"params": [*model[3].parameters(), scales[model]], "lr": 0.1})
    twins.train(lambda model, step: zoo.vector_loss(model, step) * scales[model])
    assert_close(*scales.values())


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_float64_stays_float64(tier):
    twins = Twins(lambda: zoo.mlp().double(), adamw, **TIERS[tier])
    twins.tolerance = {"rtol": 1e-10, "atol": 1e-12}
    twins.train(lambda model, step: model(data(step, 5, 16).double()).square().mean())


def _disk_bytes_per_parameter(state_bits):
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False))
    model, optimizer = og.prepare(model, og.optim.AdamW(model.parameters(), state_bits=state_bits), host_cache=0)
    disk, moved = model[0].weight.source.store.disk, []
    for _ in range(4):
        optimizer.backward(model(torch.ones(1024, requires_grad=True)).sum())
        optimizer.step()
        optimizer.zero_grad()
        moved.append(disk.read_bytes + disk.written_bytes)
    return (moved[-1] - moved[-2]) / 1024**2


def test_8_bit_state_cuts_a_spilled_steps_traffic_by_a_third(monkeypatch):
    monkeypatch.setattr(planner, "SLAB_NUMEL", 1 << 18)
    assert [_disk_bytes_per_parameter(bits) for bits in (32, 8)] == pytest.approx([36, 24], rel=0.03)


@pytest.mark.parametrize(("to_none", "tier"), [(True, "memory"), (False, "memory"), (False, "disk")])
def test_a_batch_that_the_model_discards_loses_its_weight_too(to_none, tier):
    twins = Twins(zoo.mlp, torch.optim.RMSprop, max_grad_norm=0.01, **TIERS[tier])
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0), weight=5)
    twins.model.zero_grad(to_none)
    twins.optimizer.backward(zoo.vector_loss(twins.model, 1), weight=3)
    zoo.vector_loss(twins.plain, 1).backward()
    twins.optimizer.step()
    twins.check_gradients()  # and the step has left them unclipped


@pytest.mark.parametrize("to_none", [True, False])
def test_so_does_one_that_an_optimizer_of_some_parameters_discards(to_none):
    twins = Twins(zoo.mlp, lambda parameters: torch.optim.SGD(list(parameters)[-2:], lr=0.1))
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0), weight=5)
    twins.inner.zero_grad(to_none)
    twins.optimizer.backward(zoo.vector_loss(twins.model, 1), weight=3)
    zoo.vector_loss(twins.plain, 1).backward()
    twins.optimizer.step()
    twins.plain_optimizer.step()
    assert_close(og.state_dict(twins.model), dict(twins.plain.state_dict()))
