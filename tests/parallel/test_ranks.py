"""Several ranks give the numbers of one process that runs all of their micro-batches."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import comm
from outgrow.engine import engine_of
from outgrow.formats.tensors import LazyTensor
from outgrow.parallel import ZeroPartition, reducer, replicas
from outgrow.params import Geometry
from outgrow.planning import planner
from tests.comm.worlds import TRANSPORTS, fresh_world
from tests.ranks import run
from tests.step.test_parity import OPTIMIZERS
from tests.support import zoo
from tests.support.slabs import forget_models
from tests.support.twins import TIERS, Twins, adamw, built, data, sgd

STAGES = (0, 1, 2, 3)


def _in_small_pieces(fn, args):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(planner, "SLAB_NUMEL", 512))
        for module in (replicas, reducer):
            stack.enter_context(mock.patch.object(module, "BUCKET_BYTES", 3000))
        stack.callback(forget_models)
        return fn(*args)


def on(world, fn, *args):
    return run(world, _in_small_pieces, fn, args)


def parallel_state(team):
    return engine_of(team.model).parallel


class Team(Twins):
    """The plain twin runs every data-parallel rank's micro-batches."""

    def __init__(self, build, make_optimizer=sgd, **options):
        super().__init__(build, make_optimizer, **options)
        mesh = options.get("mesh") or og.Mesh({"dp": og.world_size()})
        self.rank, self.size = (mesh.rank("dp"), mesh.size("dp")) if "dp" in mesh.axes else (0, 1)

    def accumulate(self, loss_of, step, weights=None):
        """`weights[rank]` lists that rank's calls. By default each rank makes one, without a weight."""
        weights = weights or [[None]] * self.size
        total = sum(weight or 0 for calls in weights for weight in calls)
        for rank, calls in enumerate(weights):
            for call, weight in enumerate(calls):
                seed = 100 * step + 10 * rank + call
                if rank == self.rank:
                    self.optimizer.backward(loss_of(self.model, seed) * (torch.nan if weight == 0 else 1), weight)
                if weight != 0:
                    (loss_of(self.plain, seed) * (weight / total if weight else 1 / self.size)).backward()

    def train(self, loss_of, steps=3, weights=None):
        for step in range(steps):
            self.accumulate(loss_of, step, weights)
            if step == 1:
                self.check_gradients()
            grads = [p.grad.to_dense() for p in self.plain_optimizer.param_groups[0]["params"] if p.grad is not None]
            want = torch.nn.utils.get_total_norm(grads).item()
            self.step()
            assert self.optimizer.grad_norm == pytest.approx(want, rel=self.tolerance["rtol"])
        self.check_weights()


@given(
    st.lists(st.lists(st.integers(0, 90), max_size=3), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 9000)
)
def test_the_ranks_parts_tile_every_slab(shapes, ranks, slab_numel):
    loads = [[0] * ranks for _ in range(ranks)]
    for shape in shapes:
        tensor = torch.arange(float(torch.Size(shape).numel())).view(shape)
        geometry = Geometry.of(tensor, slab_numel)
        splits = [ZeroPartition.balanced(geometry, loads[rank], rank) for rank in range(ranks)]
        for index, (first, end) in enumerate(itertools.pairwise(geometry.bounds)):
            flat = tensor.flatten()[first:end]
            assert torch.cat([split.mine(index, flat) for split in splits]).equal(flat)
            for split in (split for split in splits if split.numel(index)):
                assert split.shard.shaped(index, split.mine(index, flat)).equal(tensor[split.box(index).slices()])
                assert split.edges[index][split.index] % 256 == 0


def _parity(zero, tier):
    weights = [[3, 0, 1], [5, 2, 2], [0, 0, 7], [1, 1, 1]][: og.world_size()]
    for name, make in (("tied", adamw), ("lends", sgd), ("odd strides", sgd)):
        build, loss = zoo.ZOO[name]
        Team(build, make, zero=zero, max_grad_norm=0.5, **TIERS[tier]).train(
            loss, weights=weights if make is adamw else None
        )


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_every_stage_and_tier(world, zero, tier):
    on(world, _parity, zero, tier)


def _models(zero):
    for name in (
        "checkpoint",
        "reentrant checkpoint",
        "custom function",
        "cached views",
        "recurrent",
        "reparametrised",
    ):
        build, loss = zoo.ZOO[name]
        if name == "reparametrised":  # its power iteration makes each call change the buffers
            build = lambda: zoo.reparametrised().eval()  # noqa: E731
        if name != "cached views" or zero < 3:
            Team(build, zero=zero, host_cache="24KiB").train(loss, steps=2)
    Team(lambda: zoo.Tied(sparse=True), lambda p: torch.optim.SGD(p, 0.1), zero=zero).train(zoo.token_loss, steps=2)


@pytest.mark.parametrize("zero", STAGES)
def test_unusual_models(zero):
    on(2, _models, zero)


def _over(transport, zero):
    with fresh_world(transport):
        team = Team(zoo.Tied, adamw, zero=zero, host_cache="24KiB")
        assert parallel_state(team).replicas.overlaps
        team.train(zoo.token_loss, steps=4, weights=[[1, 2]] * 3)
        with torch.no_grad():
            team.both(lambda model: model.mix.weight.mul_(0.5))
        team.train(zoo.token_loss, steps=2)
        parallel_state(team).replicas.drop_prefetched()


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "shared memory"])
def test_overlapped_over_the_network(transport, zero):
    on(3, _over, transport, zero)


def _optimizers(zero):
    for name in ("adam", "adagrad", "damped sgd", "rmsprop", "foreach", "adafactor", "muon", "subclass"):
        team = Team(zoo.mlp, OPTIMIZERS[name], zero=zero, host_cache=0)
        # Muon orthogonalises in bf16, where the last bit of a gradient can change the eighth of an update.
        team.tolerance["atol"] = 5e-4 if name == "muon" else 1e-5
        team.train(zoo.vector_loss, steps=1 if name == "muon" else 3)
        saved = team.optimizer.state_dict()
        assert_close(saved["state"], team.plain_optimizer.state_dict()["state"], rtol=1e-3, atol=1e-5)
        team.optimizer.load_state_dict(copy.deepcopy(team.plain_optimizer.state_dict()))
        if name != "muon":
            team.train(zoo.vector_loss, steps=1)

    team = Team(zoo.mlp, lambda p: torch.optim.LBFGS(p, max_iter=3, line_search_fn="strong_wolfe"), zero=zero)
    for model, optimizer, ranks in (
        (team.model, team.optimizer, [team.rank]),
        (team.plain, team.plain_optimizer, range(3)),
    ):

        def closure(model=model, optimizer=optimizer, ranks=ranks):
            optimizer.zero_grad()
            (loss := sum(zoo.vector_loss(model, rank) for rank in ranks) / len(ranks)).backward()
            return loss

        optimizer.step(closure)
    team.check_weights()


@pytest.mark.parametrize("zero", STAGES)
def test_any_optimizer(zero):
    on(3, _optimizers, zero)


def _same_bits_at_every_stage(precision, state_bits):
    results = []
    for zero, tier in zip(STAGES, itertools.cycle(["memory", "disk"]), strict=False):
        options = {"precision": precision, "scaler": og.LossScaler(initial_scale=64), "zero": zero, **TIERS[tier]}
        team = Team(zoo.Lends, lambda p: og.optim.AdamW(p, lr=0.01, eps=1e-3, state_bits=state_bits), **options)
        team.tolerance = {"rtol": 0.03, "atol": 0.01}
        team.train(zoo.vector_loss)
        results.append(og.state_dict(team.model))
        team.model.load_state_dict(team.plain.state_dict())
        assert_close(og.state_dict(team.model), dict(team.plain.state_dict()), rtol=0, atol=0)
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "state_bits"), [("bf16", 32), ("fp16", 32), ("fp32", 8), ("bf16", 8)])
def test_sharding_does_not_change_rounding(precision, state_bits):
    on(3, _same_bits_at_every_stage, precision, state_bits)


class Reorders(zoo.Branches):
    def forward(self, x):
        return self.rare(self.b(self.a(x))) if x[0, 1] > 0 else super().forward(x)


def _different_paths(zero):
    team = Team(Reorders, adamw, zero=zero, host_cache=0)
    if zero == 3:
        with pytest.raises(og.RankError, match=r"(?s)rank.*(a|rare)\.(weight|bias)"):
            team.model(torch.full((1, 16), 1.0 - 2 * (og.rank() == 1)).index_fill(1, torch.tensor([0]), 1))
        return
    team.train(zoo.vector_loss, steps=4)
    team.train(zoo.vector_loss, weights=[[1, 2, 3], [], [4]])
    assert og.state_dict(team.model)["never.weight"].equal(built(Reorders).never.weight)


@pytest.mark.parametrize("zero", STAGES)
def test_ranks_that_skip_reorder_or_make_fewer_calls(zero):
    on(3, _different_paths, zero)


def _filler(zero):
    team = Team(zoo.Branches, zero=zero)
    for step in range(2):
        team.optimizer.backward(team.model(torch.full((1, 16), float(step))).sum(), weight=1 - step)
    team.plain(torch.zeros(1, 16)).sum().backward()
    team.check_gradients()
    team.step()
    team.check_weights()


@pytest.mark.parametrize("zero", [0, 3])
def test_a_layer_that_only_a_call_of_weight_0_used_has_no_gradient(zero):
    on(2, _filler, zero)


def _accumulation(zero, tier):
    team = Team(zoo.mlp, zero=zero, **TIERS[tier])
    for step, (calls, clear) in enumerate(
        [(1, "none"), (4, "model"), (2, "zeros"), (1, "never"), (1, "model zeros"), (1, "")]
    ):
        for call in range(calls):
            for rank in range(2):
                (zoo.vector_loss(team.plain, 10 * step + 2 * call + rank) / 2).backward()
            zoo.vector_loss(team.model, 10 * step + 2 * call + team.rank).backward()
            if call == 1:
                team.check_gradients()
        for model, optimizer in ((team.model, team.optimizer), (team.plain, team.plain_optimizer)):
            optimizer.step()
            if clear != "never":
                (model if "model" in clear else optimizer).zero_grad(set_to_none="zeros" not in clear)
    team.check_weights()
    team.accumulate(zoo.vector_loss, 0)
    with pytest.raises(og.OutgrowError, match="max_grad_norm="):
        nn.utils.clip_grad_norm_(team.model.parameters(), 1.0)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("zero", STAGES)
def test_plain_backward_calls_add_up(zero, tier):
    on(2, _accumulation, zero, tier)


def _discards(zero):
    team = Team(zoo.mlp, zero=zero)
    team.train(zoo.vector_loss, steps=1)
    for clear, to_none in itertools.product((team.optimizer.zero_grad, team.model.zero_grad), (True, False)):
        with team.model[2].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            team.optimizer.backward(zoo.vector_loss(team.model, 7), weight=5)
        clear(to_none)
        team.train(zoo.vector_loss, steps=1, weights=[[1], [2]])
    team.optimizer.backward(zoo.vector_loss(team.model, team.rank))
    if team.rank == 1:
        team.optimizer.zero_grad()
    (zoo.vector_loss(team.plain, 0) / 2).backward()
    with pytest.raises(og.RankError, match="Only some ranks cleared") if zero >= 2 else contextlib.nullcontext():
        team.step()
        team.check_weights()


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_pass_that_raises_and_a_batch_that_one_rank_discards(zero):
    on(2, _discards, zero)


def _gives_up_a_step(zero):
    with fresh_world("gloo"):  # where transfers run behind compute, so that some are under way
        team, group = Team(zoo.mlp, zero=zero), comm.Group()
        team.train(zoo.vector_loss, steps=2)
        with (
            team.model[0].weight.register_hook(lambda _: 1 / team.rank and None),
            contextlib.suppress(ZeroDivisionError, og.RankError),
        ):
            team.optimizer.backward(zoo.vector_loss(team.model, 7))
            team.optimizer.step()
        while True:  # until the other rank has left the collectives that it had begun
            with contextlib.suppress(og.RankError):
                group.gather(None, "giving up")
                break
        parallel_state(team).reducer.abandon()
        team.optimizer.zero_grad()
        team.train(zoo.vector_loss, steps=2)
        parallel_state(team).close()
        hooks = [hook for p in team.model.parameters() for hook in p._post_accumulate_grad_hooks.values()]
        assert not any(isinstance(getattr(hook, "__self__", None), reducer.Reducer) for hook in hooks)


@pytest.mark.parametrize("zero", STAGES)
def test_training_goes_on_after_all_give_up_a_step_that_failed_on_one(zero):
    on(2, _gives_up_a_step, zero)


def _start_and_randomness(zero):
    torch.manual_seed(og.rank())
    model = zoo.convolutional()
    model, optimizer = og.prepare(model, sgd(model.parameters()), zero=zero)
    plain = built(zoo.convolutional)
    assert_close(og.state_dict(model), dict(plain.state_dict()), rtol=0, atol=0)
    torch.manual_seed(5)
    outputs = [model(data(0, 4, 3, 8, 8)).sum().item() for _ in range(2)]
    after = torch.rand(()).item()
    model[1][1].reset_running_stats()
    optimizer.backward(zoo.image_loss(model, og.rank()))
    optimizer.step()
    zoo.image_loss(plain, 0)
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    return outputs, after


@pytest.mark.parametrize("zero", [0, 3])
def test_rank_0s_weights_and_statistics_and_each_ranks_own_dropout(zero):
    (first, draw), (second, same_draw) = on(2, _start_and_randomness, zero)
    assert len({*first, *second}) == 4 and draw == same_draw


def _overflow(zero):
    team = Team(zoo.mlp, adamw, zero=zero, precision="fp16", scaler=og.LossScaler(initial_scale=8, hysteresis=1))
    team.tolerance = {"rtol": 0.02, "atol": 0.02}
    team.train(zoo.vector_loss, steps=1)
    before = og.state_dict(team.model)
    if og.rank() == 1:
        team.model[3].bias.register_hook(lambda grad: grad * torch.inf)
    team.optimizer.backward(zoo.vector_loss(team.model, 0))
    team.optimizer.step()
    assert_close(og.state_dict(team.model), before, rtol=0, atol=0)
    return team.optimizer.skipped, team.optimizer.loss_scale, {s["step"].item() for s in team.optimizer.state.values()}


@pytest.mark.parametrize("zero", STAGES)
def test_an_overflow_on_one_rank_makes_all_skip(zero):
    assert on(2, _overflow, zero) == [(True, 4, {1})] * 2


def _two_models(zero):
    first, second = Team(zoo.mlp, zero=zero, memory="16GiB", host_cache=0), Team(zoo.Lends, zero=3 - zero)
    teacher, _ = og.prepare(built(zoo.Custom), None, zero=zero)
    assert second.model.a.weight.source.store is teacher.a.weight.source.store is first.model[0].weight.source.store
    for step in range(2):
        first.optimizer.backward(teacher(second.model(first.model(data(step + first.rank, 5, 16)))).square().mean())
        for rank in range(2):
            (built(zoo.Custom)(second.plain(first.plain(data(step + rank, 5, 16)))).square().mean() / 2).backward()
        first.step()
        second.step()
    first.check_weights()
    second.check_weights()


@pytest.mark.parametrize("zero", STAGES)
def test_several_models_in_one_loss_and_one_budget(zero):
    on(2, _two_models, zero)


def _two_optimizers(zero):
    def halves(model):
        return [sgd(model[0].parameters()), sgd(model[1:].parameters())]

    plain, model = built(zoo.mlp), built(zoo.mlp)
    plain_optimizers = halves(plain)
    model, optimizers = og.prepare(model, halves(model), zero=zero)
    # One pass serves both; then they take turns, as a GAN's do.
    for step, stepping in enumerate(([0, 1], [0, 1], [1], [0])):
        optimizers[stepping[0]].backward(zoo.vector_loss(model, 2 * step + og.rank()), weight=1 + og.rank() + step)
        for rank in range(2):
            (zoo.vector_loss(plain, 2 * step + rank) * (1 + rank + step) / (3 + 2 * step)).backward()
        for both in (optimizers, plain_optimizers):
            for index in stepping:
                both[index].step()
            for optimizer in both:
                optimizer.zero_grad()
    assert_close(og.state_dict(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("zero", STAGES)
def test_each_of_two_optimizers_averages_its_own_parameters(zero):
    on(2, _two_optimizers, zero)


def _edits(zero):
    team = Team(zoo.mlp, zero=zero)
    twin = copy.deepcopy(team.model)
    team.model[0].weight.data = team.model[0].weight.data * 2
    team.plain[0].weight.data = team.plain[0].weight.data * 2
    team.train(zoo.vector_loss)
    assert_close(twin(data(0, 16)), built(zoo.mlp)(data(0, 16)))
    with pytest.raises(og.RankError, match=r"different values to 0\.weight"):
        nn.init.constant_(team.model[0].weight, og.rank())


@pytest.mark.parametrize("zero", STAGES)
def test_edits_count_if_all_ranks_make_them(zero):
    on(2, _edits, zero)


def _refusals(folder):
    odd = og.rank() == 1
    cases = [
        (r"the tensor weight", nn.Linear(4, 4 + odd), {}),
        (r"the option zero", nn.Linear(4, 4), {"zero": 2 * odd}),
        (r"at least", nn.Linear(4, 4), {"memory": "1MiB" if odd else "16GiB"}),
        (r"not a size", nn.Linear(4, 4), {"host_cache": "some" if odd else 0}),
        (r"max_norm", nn.Embedding(4, 4, max_norm=1), {}),
    ]
    for message, model, options in cases:
        with pytest.raises(og.OutgrowError, match=message):
            og.prepare(model, sgd(model.parameters()), **options)
    team = Team(zoo.mlp, zero=3)
    (folder / "taken.safetensors").mkdir(exist_ok=True)
    with pytest.raises(og.OutgrowError, match="is a folder"):
        og.export(team.model, folder / "taken.safetensors")
    team.optimizer.backward(zoo.vector_loss(team.model, 0), 2 if odd else None)
    with pytest.raises(og.OutgrowError, match="on all ranks, or to none"):
        team.optimizer.step()


def test_what_one_rank_refuses_all_raise(tmp_path):
    on(2, _refusals, tmp_path)


def _streams_its_own_share(folder):
    read, original = [], LazyTensor.read
    with og.empty():
        model = zoo.Tied()
    with mock.patch.object(
        LazyTensor, "read", lambda self, box, out: (read.append(box.numel), original(self, box, out))
    ):
        model, _ = og.prepare(
            model, sgd(model.parameters()), zero=3, precision="bf16", weights=folder / "in.safetensors"
        )
    assert model.head.weight is model.embed.weight
    og.export(model, folder / "out.safetensors")
    return sum(read)


def test_each_rank_reads_its_own_share_and_one_writes_the_whole(tmp_path):
    plain = built(zoo.Tied)
    safetensors.torch.save_model(plain, tmp_path / "in.safetensors")
    counts = on(3, _streams_its_own_share, tmp_path)
    assert max(counts) < 0.45 * sum(p.numel() for p in plain.parameters())
    assert_close(safetensors.torch.load_file(tmp_path / "out.safetensors"), dict(plain.state_dict()), rtol=0, atol=0)


def _model_data(zero, precision):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(12)))
    model, optimizer = og.prepare(model, adamw(model.parameters()), zero=zero, precision=precision)
    store = model[0].weight.source.store
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        optimizer.backward(model(data(0, 2, 128)).sum())
    return store.usage("host") / (12 * 129 * 128), sum(p.nbytes for p in optimizer.plan.placements) / (12 * 129 * 128)


@pytest.mark.parametrize(("precision", "weight", "state"), [("fp32", 4, 8), ("bf16", 2, 10)])
@pytest.mark.parametrize("zero", STAGES)
def test_bytes_per_parameter_follow_zeros_formulas(zero, precision, weight, state):
    formula = sum(nbytes / (3 if zero >= stage else 1) for nbytes, stage in ((state, 1), (4, 2), (weight, 3)))
    for counted, planned in run(3, _model_data, zero, precision):
        assert counted == pytest.approx(formula, rel=0.05) and planned == pytest.approx(formula, rel=0.05)


def _auto():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    numel = 8 * 65 * 64
    stages = [og.plan(model, adamw(model.parameters()), host_cache=each * numel).zero for each in (17, 13, 11, 9, 1)]
    return [
        *stages,
        og.plan(model, torch.optim.RMSprop(model.parameters())).zero,
        og.plan(model, None, host_cache=0).zero,
    ]


def test_auto_takes_the_fastest_stage_that_fits():
    assert run(2, _auto)[0] == [1, 1, 2, 3, 3, 0, 0]


def _drifts():
    team, extra = Team(zoo.mlp), nn.Parameter(torch.tensor(1.0 + og.rank()))
    team.optimizer.add_param_group({"params": [extra]})
    assert extra.item() == 1
    team.accumulate(zoo.vector_loss, 0)
    team.optimizer.param_groups[0]["lr"] *= 1 + og.rank()
    with pytest.raises(og.RankError, match=r"Rank 1 has .*lr=0\.1,"):
        team.optimizer.step()


def test_new_groups_start_alike_and_rates_that_drift_apart_raise():
    on(2, _drifts)


class _Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn(parameter.shape))


def _noise():
    team = Team(zoo.mlp, _Noisy)
    for optimizer, seed in ((team.plain_optimizer, 0), (team.optimizer, og.rank())):
        torch.manual_seed(seed)
        optimizer.step()
    team.check_weights()
    return torch.rand(()).item()


def test_an_optimizer_that_draws_noise_draws_rank_0s():
    assert len(set(on(2, _noise))) == 2
