"""The planner's figures against what PyTorch and the store really do, and its choices against physics."""

import dataclasses
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import outgrow as og
from outgrow import system
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.forecast.choice import choose, planned
from outgrow.llm.forecast.pace import IN_FLIGHT_SHARE
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.traffic import Flow, Held, traffic
from outgrow.llm.forecast.workload import Lengths, read_workload
from outgrow.llm.options import Options
from outgrow.memory import GIB, MIB
from outgrow.planning import options as training
from outgrow.planning.inputs import imagine, stores
from outgrow.planning.plans import Machine
from tests.support import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 16}
SPEEDS = Speeds(matmul=150e9, memory=20e9, disk_read=1.5e9, disk_write=1e9)


def workload(model, width, *, chunked=False):
    plan = og.plan(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    return read_workload(model, plan, Lengths(longest=width, mean=width), tp_size=1, chunked=chunked)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_operations_are_those_that_pytorch_counts(family, frozen):
    model, ids = tiny.model(family, experts_implementation="eager"), torch.randint(tiny.VOCAB, (2, 8))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and ".mlp." in name))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    work = workload(model, 8)
    ours = work.forward_flops + work.backward_flops + sum(work.head_products) * work.head_flops
    assert ids.numel() * ours == pytest.approx(counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0))


@pytest.mark.parametrize(
    ("family", "sizes", "precision", "most"),
    [("llama", WIDE, "fp32", 1.1), ("llama", WIDE, "bf16", 1.5), ("gpt2", {"n_embd": 64}, "fp32", 1.5)],
)
def test_saved_activations_are_bounded_closely(family, sizes, precision, most, tmp_path):
    model, ids = tiny.model(family, num_hidden_layers=6, **sizes), torch.randint(tiny.VOCAB, (4, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    plan = og.plan(model, optimizer, precision=precision)
    work = read_workload(model, plan, Lengths(longest=64, mean=64), tp_size=1, chunked=True)
    model, optimizer = og.prepare(model, optimizer, precision=precision, activations="spill", disk=tmp_path)
    hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    stored = stores[model].usage("host", "activations")
    assert hidden.requires_grad and 0.95 <= ids.numel() * work.layers * work.layer_bytes / stored <= most


@pytest.mark.parametrize(("cached", "passes", "rel"), [(0, 1, 0.05), (0, 3, 0.05), (14, 1, 0.15)])
def test_traffic_is_the_stores(cached, passes, rel, tmp_path, monkeypatch):
    """The cache has room for `cached` layers' weights: for none, or for all and a little more."""
    monkeypatch.setattr("outgrow.memory.store._working_bytes", lambda capacity: int(capacity * IN_FLIGHT_SHARE))
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(12)))
    model[:4].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[4:].parameters())
    layer = 4 * 128 * 128
    model, optimizer = og.prepare(model, optimizer, host_cache=cached * layer, disk=tmp_path)
    disk, inputs = stores[model].disk, torch.ones(64, 128, requires_grad=True)
    for _ in range(3):
        before = Flow(disk.read_bytes, disk.written_bytes)
        for _ in range(passes):
            optimizer.backward(model(inputs).mean())
        optimizer.step()
        optimizer.zero_grad()
    held = Held(trained=8 * layer, frozen=4 * layer, gradients=8 * layer, state=16 * layer, activations=4 * layer)
    total = traffic(held, cached * layer * (1 - IN_FLIGHT_SHARE), passes).total
    assert disk.read_bytes - before.read == pytest.approx(total.read, rel=rel)
    assert disk.written_bytes - before.written == pytest.approx(total.written, rel=rel)


@given(st.lists(st.integers(0, 1000), min_size=7, max_size=7), st.integers(1, 4))
def test_more_cache_never_reads_more_and_enough_moves_nothing(sizes, passes):
    *kinds, cache, more = sizes
    held = Held(**dict(zip((field.name for field in dataclasses.fields(Held)), kinds, strict=True)))
    assert 0 <= traffic(held, cache + more, passes).total.read <= traffic(held, cache, passes).total.read + 1e-6
    assert traffic(held, held.model + held.activations, passes).total == Flow()


@pytest.fixture(scope="module")
def job():
    """Plans a Llama of 0.8 billion parameters, for 8 sequences of 256 tokens a step."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
    with torch.device("meta"):
        model = tiny.model(num_hidden_layers=12, head_dim=128, **sizes)
    optimizer, chunked = torch.optim.AdamW(model.parameters()), CausalLoss(model).chunked

    def inputs(memory, *, device_memory=None, dp=1, tp=1, zero="auto", **flags):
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
        settings = training.Options(memory=memory, device_memory=device_memory, **parallel)
        plan = imagine(model, optimizer, settings, machine, {})
        work = read_workload(model, plan, Lengths(longest=256, mean=256), tp_size=tp, chunked=chunked)
        return Options(model="", data=None, out=Path(), tp=tp, **flags), plan, work

    return inputs


def test_a_job_that_fits_measures_nothing_and_keeps_its_activations(job):
    chosen = choose(*job(32 * GIB), lambda: pytest.fail("measured"))
    assert (chosen.passes.rows, chosen.passes.activations, chosen.size.spill_bytes) == (8, "keep", 0)
    assert chosen.pace(SPEEDS).disk == Flow() and chosen.pace(SPEEDS).bottleneck == "compute"


def test_the_micro_batch_grows_with_the_budget_and_saves_writes(job):
    plans = [choose(*job(memory * MIB), lambda: SPEEDS) for memory in (650, 900, 1536)]
    assert [plan.passes.rows for plan in plans] == sorted({plan.passes.rows for plan in plans})
    assert plans[-1].passes.count == 1 and all(plan.size.fits and plan.activations == "spill" for plan in plans)
    assert all(plan.size.host.peak_bytes <= plan.model.memory_bytes for plan in plans)
    written = [plan.pace(SPEEDS).disk.written for plan in plans]
    assert written == sorted(written, reverse=True) and written[0] > 2 * written[-1]


def test_activations_are_recomputed_only_where_moving_them_costs_more(job):
    inputs, crawling = job(4 * GIB, batch_size=64), dataclasses.replace(SPEEDS, disk_read=2e7, disk_write=2e7)
    assert choose(*inputs, lambda: SPEEDS).activations == "spill"
    chosen = choose(*job(16 * GIB, batch_size=64, micro_batch_size=32), lambda: crawling)
    assert (chosen.activations, chosen.passes.rows) == ("recompute", 32)
    assert choose(*inputs, lambda: crawling).pace(crawling).bottleneck == "disk"


def test_a_resumed_micro_batch_stays_if_it_fits_at_all(job):
    assert choose(*job(32 * GIB), lambda: SPEEDS, rows=3).passes.rows == 3
    tight = planned(*job(GIB), 8, "auto").size.host.least_bytes
    assert choose(*job(tight), lambda: SPEEDS, rows=8).passes.rows == 8
    assert choose(*job(tight - MIB), lambda: SPEEDS, rows=8).passes.rows < 8


def test_what_does_not_fit_is_the_way_that_needs_least(job):
    chosen = choose(*job(500 * MIB), lambda: pytest.fail("measured"))
    assert not chosen.size.fits and (chosen.passes.rows, chosen.passes.activations) == (1, "auto")


def test_a_gpu_keeps_its_budget_and_hands_the_rest_down(job):
    speeds = dataclasses.replace(SPEEDS, matmul=50e12, device_memory=500e9, link=12e9)
    roomy, tight, tighter = (
        choose(*job(memory * GIB, device_memory=gpu * GIB), lambda: speeds)
        for memory, gpu in ((32, 40), (32, 4), (4, 4))
    )
    assert 3 * GIB < tight.size.device.peak_bytes <= 4 * GIB < roomy.size.device.peak_bytes
    assert tight.size.host.peak_bytes - roomy.size.host.peak_bytes > 8 * GIB
    assert [bool(plan.size.spill_bytes) for plan in (roomy, tight, tighter)] == [False, False, True]
    assert [plan.pace(speeds).bottleneck for plan in (roomy, tighter)] == ["compute", "disk"]
    assert roomy.pace(speeds).seconds < tight.pace(speeds).seconds < tighter.pace(speeds).seconds


@pytest.mark.parametrize(("zero", "bytes_each", "sent"), [(0, 16, 6), (1, 10, 6), (2, 7, 9), (3, 4, 18)])
def test_zero_stages_hold_and_send_what_they_should(job, zero, bytes_each, sent):
    """On 4 ranks a round of fp32 values sends 3 bytes a parameter. Each rank runs 2 passes here."""
    parameters = planned(*job(64 * GIB), 1, "auto").size.held.trained / 4
    plan = planned(*job(64 * GIB, dp=4, zero=zero), 1, "auto")
    assert plan.size.held.model / parameters == pytest.approx(bytes_each, rel=0.01)
    busy = plan.pace(dataclasses.replace(SPEEDS, network=1.0)).busy["network"]
    assert busy / parameters == pytest.approx(sent, rel=0.01)
    assert SPEEDS.network == math.inf and "network" not in plan.pace(SPEEDS).busy


def test_tensor_parallel_ranks_share_weights_and_work(job):
    one, two = (planned(*job(64 * GIB, tp=tp), 8, "auto") for tp in (1, 2))
    assert two.size.held.model / one.size.held.model == pytest.approx(0.5, rel=0.01)
    assert 0.5 < two.pace(SPEEDS).seconds / one.pace(SPEEDS).seconds < 0.6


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
