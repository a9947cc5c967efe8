"""The planner's figures against what PyTorch and the store really do, and its choices against physics."""

import dataclasses
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import outgrow as og
from outgrow import system
from outgrow.engine import engine_of
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.forecast import choice
from outgrow.llm.forecast.choice import job_plan, job_with
from outgrow.llm.forecast.costs import Flow, HeldBytes, Passes, traffic
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.wear import Wear
from outgrow.llm.forecast.workload import Lengths, trace_workload
from outgrow.llm.options import JobOptions
from outgrow.memory import GIB, MIB
from outgrow.planning.inputs import imagine
from outgrow.planning.options import Options
from outgrow.planning.plans import Machine, Turns
from tests.support import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 16}
SPEEDS = Speeds(matmul=150e9, memory=20e9, disk_read=1.5e9, disk_write=1e9)


def choose(options, plan, work, speeds, steps=1, **earlier):
    """In a run of one step, the disk's wear decides nothing."""
    return choice.choose(options, plan, work, speeds, Wear(options=options, steps=steps), **earlier)


def workload(model, plan, width, *, chunked=True):
    loss = CausalLoss(model)
    loss.chunked &= chunked
    work = trace_workload(SimpleNamespace(model=model, loss=loss), plan, Lengths(longest=width, mean=width))
    assert work.traced
    return work


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_operations_are_those_that_pytorch_counts(family, frozen):
    model, ids = tiny.model(family, experts_implementation="eager"), torch.randint(tiny.VOCAB, (2, 8))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and ".mlp." in name))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    work = workload(model, og.plan(model, torch.optim.AdamW(model.parameters())), 8, chunked=False).whole()
    products = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
    expected = sum(counts.get(product, 0) for product in products)
    assert len(ids) * (work.forward_flops + work.backward_flops) == pytest.approx(expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", WIDE),
        ("mistral", WIDE),
        ("gemma2", WIDE | {"attn_implementation": "eager"}),
        ("qwen3_moe", WIDE | {"moe_intermediate_size": 64}),
        ("gpt2", {"n_embd": 64, "attn_pdrop": 0.1}),
    ],
)
def test_saved_activations_are_those_that_the_store_gets(family, sizes, precision, tmp_path):
    model, rows = tiny.model(family, num_hidden_layers=4, **sizes), torch.randint(tiny.VOCAB, (4, 128)).tolist()
    optimizer, loss = torch.optim.AdamW(model.parameters()), CausalLoss(model)
    plan = og.plan(model, optimizer, precision=precision, activations="spill", disk=tmp_path)
    work = workload(model, plan, 128)
    og.prepare(model, optimizer, plan=plan)
    value = loss(rows, rows)
    stored = engine_of(model).store.usage("host", "activations")
    assert value.requires_grad and 0.95 <= len(rows) * work.saved_bytes / stored <= 1.15


def test_a_model_that_cannot_run_hollow_gets_a_generous_guess():
    model = tiny.model(**WIDE)
    plan = og.plan(model, torch.optim.AdamW(model.parameters()))
    traced = workload(model, plan, 64)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output / float(1 / output.abs().sum().item()))
    guessed = trace_workload(SimpleNamespace(model=model, loss=CausalLoss(model)), plan, traced.lengths)
    assert not guessed.traced and guessed.saved_bytes > traced.saved_bytes and guessed.live_bytes > traced.live_bytes


@pytest.mark.parametrize(
    ("precision", "cached_share", "passes", "rel"),
    [("fp32", 0, 1, 0.05), ("fp32", 0, 3, 0.05), ("fp32", 0.4, 1, 0.15), ("bf16", 0, 2, 0.05)],
)
def test_traffic_is_the_stores(cached_share, passes, rel, precision, tmp_path):
    """The cache has room for a share of what the model holds: for none, or for the weights and a little more."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(24)))
    model[:8].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[8:].parameters())
    placements = og.plan(model, optimizer, precision=precision).placements
    cache = int(cached_share * sum(placement.nbytes for placement in placements))
    model, optimizer = og.prepare(model, optimizer, precision=precision, host_cache=cache, disk=tmp_path)
    disk, inputs = engine_of(model).store.disk, torch.ones(128, 128, requires_grad=True)
    for _ in range(3):
        before = Flow(disk.read_bytes, disk.written_bytes)
        for _ in range(passes):
            optimizer.backward(model(inputs).mean())
        optimizer.step()
        optimizer.zero_grad()
    layer = placements[-1]
    held = HeldBytes(
        trained=16 * layer.weight_bytes,
        frozen=8 * layer.weight_bytes,
        gradients=16 * layer.gradient_bytes,
        state=16 * layer.state_bytes,
        activations=16 * layer.weight_bytes,
    )
    total = traffic(held, cache, passes).total(passes)
    assert disk.read_bytes - before.read == pytest.approx(total.read, rel=rel)
    assert disk.written_bytes - before.written == pytest.approx(total.written, rel=rel)


@pytest.mark.parametrize(
    ("family", "trained", "route", "wave", "kept", "cached_blocks"),
    [
        ("llama", "", 0, 4, 0, 3),
        ("llama", "", 0, 2, 3, 3),
        ("llama", "", 0, 0, 3, 3),
        ("llama", "", -1, 4, 0, 0.3),
        ("llama", "norm", 0, 4, 2, 4),
        ("qwen3_moe", "norm", 1, 4, 0, 0.7),
    ],
)
def test_the_traffic_of_turns_is_the_stores(family, trained, route, wave, kept, cached_blocks, tmp_path):
    """Four micro-batches in waves of `wave`, or in the plain order. Of 8 blocks, all but `kept` are recomputed."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
    sizes |= {"num_experts": 8, "moe_intermediate_size": 64} if "moe" in family else {}
    model = tiny.model(family, num_hidden_layers=8, **sizes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    loss = CausalLoss(model)
    block = og.plan(model.model.layers[0], optimizer).totals
    cache = int(cached_blocks * (block.trained + block.frozen + block.gradients))
    plan = og.plan(model, optimizer, host_cache=cache, disk=tmp_path)
    work = workload(model, plan, 64)
    turns = Turns(cache_bytes=work.routes[route].cache_bytes, input_bytes=wave * work.input_bytes, rows_bytes=GIB)
    passes = Passes(rows=1, count=4, step_rows=4, activations="recompute", kept_blocks=kept, turns=turns)
    job = job_with(JobOptions(model="", data=None, out=Path()), plan, work, passes)
    host = dataclasses.replace(job.size.host, cache_bytes=plan.host_cache_bytes)
    size = dataclasses.replace(job.size, host=host, spill_bytes=1)
    planned = dataclasses.replace(job, size=size).step_time(SPEEDS).disk

    model, optimizer = og.prepare(model, optimizer, plan=job.plan)
    for _ in range(3):
        with og.MemoryTracer() as tracer, loss.without_logits():
            optimizer.accumulate(lambda rows: loss(rows, rows), torch.randint(tiny.VOCAB, (4, 1, 64)).tolist())
            optimizer.step()
            optimizer.zero_grad()
    assert tracer.disk_read_bytes == pytest.approx(planned.read, rel=0.15)
    assert tracer.disk_written_bytes == pytest.approx(planned.written, rel=0.15)


@given(st.lists(st.integers(0, 1000), min_size=7, max_size=7), st.integers(1, 4))
def test_more_cache_never_reads_more_and_enough_moves_nothing(sizes, passes):
    *kinds, cache, more = sizes
    held = HeldBytes(**dict(zip(("trained", "frozen", "gradients", "state", "activations"), kinds, strict=True)))
    assert (
        0
        <= traffic(held, cache + more, passes).total(passes).read
        <= traffic(held, cache, passes).total(passes).read + 1e-6
    )
    assert traffic(held, held.model + held.activations, passes).total(passes) == Flow()


@pytest.fixture(scope="module")
def job():
    """Plans a Llama of 0.8 billion parameters, for 8 sequences of 256 tokens a step."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
    with og.empty():
        model = tiny.model(num_hidden_layers=12, head_dim=128, **sizes)
    workloads = {}

    def inputs(memory, *, device_memory=None, dp=1, tp=1, zero="auto", trained="", **flags):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
        machine = Machine(
            device=torch.device("cuda" if device_memory else "cpu"),
            gpu=bool(device_memory),
            process_bytes=400 * MIB,
            available_bytes=device_memory or memory,
            disk=Path("spill"),
            disk_free_bytes=1 << 50,
            dp_size=dp,
            tp_size=tp,
        )
        parallel = {"zero": zero, "tensor_parallel": "auto" if tp > 1 else None}
        settings = Options(memory=memory, device_memory=device_memory, **parallel)
        plan = imagine(model, optimizer, settings, machine, {})
        key = (tp, machine.gpu, trained)
        work = workloads[key] = workloads.get(key) or workload(model, plan, 256)
        return JobOptions(model="", data=None, out=Path(), tp=tp, **flags), plan, work

    return inputs


def test_a_job_that_fits_measures_nothing_and_keeps_its_activations(job):
    chosen = choose(*job(32 * GIB), lambda: pytest.fail("measured"))
    assert (chosen.passes.rows, chosen.passes.activations, chosen.size.spill_bytes) == (8, "keep", 0)
    assert chosen.step_time(SPEEDS).disk == Flow() and chosen.step_time(SPEEDS).bottleneck == "compute"


def test_the_wave_grows_with_the_budget_and_saves_writes(job):
    plans = [choose(*job(memory * MIB), lambda: SPEEDS) for memory in (650, 900, 1536)]
    waves = [plan.passes.wave_rows(plan.work) for plan in plans]
    assert waves == sorted(waves) and waves[0] < waves[-1]
    # The wave grows until it is the whole step, and then the micro-batch does.
    sizes = [(wave, plan.passes.rows) for wave, plan in zip(waves, plans, strict=True)]
    assert sizes == sorted(set(sizes))
    assert plans[-1].passes.waves(plans[-1].work) == 1
    assert all(plan.size.fits and plan.activations == "spill" for plan in plans)
    assert all(plan.size.host.peak_bytes <= plan.plan.memory_bytes for plan in plans)
    written = [plan.step_time(SPEEDS).disk.written for plan in plans]
    assert written == sorted(written, reverse=True) and written[0] > 2 * written[-1]


def test_activations_are_recomputed_only_where_moving_them_costs_more(job):
    inputs, crawling = job(4 * GIB, batch_size=64), dataclasses.replace(SPEEDS, disk_read=2e7, disk_write=2e7)
    assert choose(*inputs, lambda: SPEEDS).activations == "spill"
    chosen = choose(*job(16 * GIB, batch_size=64, micro_batch_size=32), lambda: crawling)
    assert (chosen.activations, chosen.passes.rows) == ("recompute", 32)
    assert choose(*inputs, lambda: crawling).step_time(crawling).bottleneck == "disk"


def test_a_resumed_micro_batch_stays_if_it_fits_at_all(job):
    assert choose(*job(32 * GIB), lambda: SPEEDS, rows=3).passes.rows == 3
    tight = job_plan(*job(GIB), 8, "auto").size.host.least_bytes
    assert choose(*job(tight), lambda: SPEEDS, rows=8).passes.rows == 8
    assert choose(*job(tight - MIB), lambda: SPEEDS, rows=8).passes.rows < 8


def test_resumed_turns_stay_if_they_fit_at_all(job):
    first = choose(*job(2 * GIB, micro_batch_size=1), lambda: SPEEDS).passes
    assert first.turns.input_bytes
    for memory, stays in ((32 * GIB, True), (3 * GIB, True), (700 * MIB, False)):
        resumed = choose(*job(memory, micro_batch_size=1), lambda: SPEEDS, rows=1, turns=first.turns)
        assert resumed.size.fits and (resumed.passes.turns == first.turns) == stays


@pytest.mark.parametrize("trained", ["", "norm"])
def test_a_step_streams_the_model_once_however_many_micro_batches_it_has(job, trained):
    moved = []
    for count in (1, 8):
        inputs = job(1536 * MIB, trained=trained, batch_size=count, micro_batch_size=1, disk_writes="0")
        disk = choose(*inputs, lambda: SPEEDS).step_time(SPEEDS).disk
        moved.append(disk.read + disk.written)
    assert 0 < moved[1] < 1.25 * moved[0]


def test_a_wave_gives_up_a_blocks_weights_to_write_its_gradients_once():
    with og.empty():
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
        model = tiny.model(num_hidden_layers=4, head_dim=128, max_position_embeddings=1024, **sizes)
    machine = Machine(
        device=torch.device("cpu"),
        gpu=False,
        process_bytes=450 * MIB,
        available_bytes=8 * GIB,
        disk=Path("spill"),
        disk_free_bytes=1 << 50,
    )
    plan = imagine(model, torch.optim.AdamW(model.parameters()), Options(memory=1536 * MIB), machine, {})
    options = JobOptions(model="", data=None, out=Path(), batch_size=8, disk_writes="0")
    chosen = choose(options, plan, workload(model, plan, 1024), lambda: SPEEDS)
    assert chosen.size.host.cache_bytes < chosen.passes.turns.cache_bytes and chosen.passes.waves(chosen.work) == 1
    assert chosen.step_time(SPEEDS).disk.written < 18 * model.num_parameters()


def test_the_plan_is_the_fastest_that_keeps_to_the_wear_or_else_writes_least(job):
    def chosen(limit):
        inputs = job(2 * GIB, trained="norm", batch_size=32, disk_writes=str(limit))
        plan = choose(*inputs, lambda: SPEEDS, steps=100)
        time = plan.step_time(SPEEDS)
        wear = Wear(options=inputs[0], steps=100)
        written = wear.run_bytes(plan.size, time)
        assert bool(wear.remarks(written)) == (written > limit)
        return written, time.seconds, plan.recomputed_blocks

    least, fastest = chosen(0), chosen(1 << 50)
    between = chosen(limit := (least[0] + fastest[0]) // 2)
    assert 4 * least[0] < fastest[0] and least[0] < between[0] <= 0.87 * limit
    assert least[1] > between[1] > fastest[1]
    assert 12 >= least[2] > between[2] > fastest[2]


def test_more_memory_recomputes_fewer_blocks_without_writing(job):
    plans = [
        choose(*job(memory * MIB, trained="norm", micro_batch_size=8, disk_writes="0"), lambda: SPEEDS)
        for memory in (4600, 5200, 8192)
    ]
    assert plans[0].recomputed_blocks > plans[1].recomputed_blocks > plans[2].recomputed_blocks == 0
    assert plans[1].plan.kept_blocks[-1] == "model.layers.11" and not any(plan.size.spill_bytes for plan in plans)


def test_more_memory_never_stops_a_job_from_fitting(job):
    plans = [choose(*job(memory * MIB, batch_size=16), lambda: SPEEDS) for memory in range(560, 1400, 60)]
    fits = [plan.size.fits for plan in plans]
    assert fits == sorted(fits) and set(fits) == {False, True}
    assert all(plan.size.host.peak_bytes <= plan.plan.memory_bytes for plan in plans if plan.size.fits)


def test_what_does_not_fit_is_the_way_that_needs_least(job):
    chosen = choose(*job(500 * MIB), lambda: pytest.fail("measured"))
    assert not chosen.size.fits and (chosen.passes.rows, chosen.passes.activations) == (1, "auto")


def test_parameters_give_way_where_activations_need_their_room():
    """Else a budget that just keeps them in memory would fail, where a smaller one works."""
    with og.empty():
        model = tiny.model("mistral", hidden_size=1024, intermediate_size=1024, max_position_embeddings=8192)
    optimizer, options = torch.optim.AdamW(model.parameters()), JobOptions(model="", data=None, out=Path())
    roomy = og.plan(model, optimizer, memory=8 * GIB)
    work = workload(model, roomy, 8192)
    needed = job_plan(options, roomy, work, 1, "auto").size.host.least_bytes
    for memory, in_memory in ((needed - MIB, False), (needed, True)):
        plan = imagine(model, optimizer, Options(memory=memory), roomy.machine, {})
        chosen = job_plan(options, plan, work, 1, "auto")
        assert plan.in_memory and chosen.size.fits and chosen.plan.in_memory == in_memory


def test_a_gpu_keeps_its_budget_and_hands_the_rest_down(job):
    speeds = dataclasses.replace(SPEEDS, matmul=50e12, device_memory=500e9, link=12e9)
    roomy, tight, tighter = (
        choose(*job(memory * GIB, device_memory=gpu * GIB), lambda: speeds)
        for memory, gpu in ((32, 40), (32, 4), (4, 4))
    )
    assert 3 * GIB < tight.size.device.peak_bytes <= 4 * GIB < roomy.size.device.peak_bytes
    assert tight.size.host.peak_bytes - roomy.size.host.peak_bytes > 8 * GIB
    assert [bool(plan.size.spill_bytes) for plan in (roomy, tight, tighter)] == [False, False, True]
    assert [plan.step_time(speeds).bottleneck for plan in (roomy, tighter)] == ["compute", "disk"]
    assert roomy.step_time(speeds).seconds < tight.step_time(speeds).seconds < tighter.step_time(speeds).seconds


@pytest.mark.parametrize(("zero", "bytes_each", "sent"), [(0, 16, 6), (1, 10, 6), (2, 7, 9), (3, 4, 18)])
def test_zero_stages_hold_and_send_what_they_should(job, zero, bytes_each, sent):
    """On 4 ranks a round of fp32 values sends 3 bytes a parameter. Each rank runs 2 passes here."""
    parameters = job_plan(*job(64 * GIB), 1, "auto").size.held.trained / 4
    plan = job_plan(*job(64 * GIB, dp=4, zero=zero), 1, "auto")
    assert plan.size.held.model / parameters == pytest.approx(bytes_each, rel=0.01)
    busy = plan.step_time(dataclasses.replace(SPEEDS, network=1.0)).busy["network"]
    assert busy / parameters == pytest.approx(sent, rel=0.01)
    assert SPEEDS.network == math.inf and "network" not in plan.step_time(SPEEDS).busy


def test_tensor_parallel_ranks_share_weights_and_work(job):
    one, two = (job_plan(*job(64 * GIB, tp=tp), 8, "auto") for tp in (1, 2))
    assert two.size.held.model / one.size.held.model == pytest.approx(0.5, rel=0.01)
    assert 0.5 < two.step_time(SPEEDS).seconds / one.step_time(SPEEDS).seconds < 0.6


def test_a_containers_limit_is_a_budget_for_a_model_that_nears_it(monkeypatch):
    limit = system.resident_bytes() + GIB
    monkeypatch.setattr(system, "container_limit_bytes", lambda: limit)
    small, large = (torch.nn.Embedding(rows, 1024, device="meta") for rows in (1 << 10, 1 << 16))
    plans = [og.plan(model, torch.optim.AdamW(model.parameters())) for model in (small, large)]
    assert [plan.memory_bytes for plan in plans] == [None, limit] and plans[1].disk_bytes == GIB
    assert og.plan(small, memory=2 * limit).memory_bytes == limit


def test_frozen_matrices_are_counted_in_the_dtype_of_their_file(tmp_path):
    tiny.save(tmp_path, dtype=torch.bfloat16)
    with og.empty():
        model = tiny.model()
    model.model.layers[0].requires_grad_(False)
    plan = og.plan(model, torch.optim.SGD(model.model.layers[1].parameters()), weights=tmp_path)
    for parameter, placement in zip(model.parameters(), plan.placements, strict=True):
        itemsize = 2 if parameter.ndim > 1 and not parameter.requires_grad else 4
        assert (placement.dtype, placement.weight_bytes) == (torch.float32, itemsize * parameter.numel())
