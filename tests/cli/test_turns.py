"""A step of the command streams a model that spills once, however many micro-batches it has."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
from torch.testing import assert_close

import outgrow as og
from outgrow.llm.forecast import costs
from outgrow.llm.run import loop
from tests.cli.runs import PLAIN, finetune, write_pairs, write_rows
from tests.support import tiny


@pytest.mark.filterwarnings("error:optimizer.accumulate")
@pytest.mark.parametrize(
    ("flags", "write", "cache_mib"),
    [("", write_rows, 4), ("", write_rows, 8), ("--lora 2", write_rows, 6), ("--lora 2", write_pairs, 8)],
    ids=["full in parts", "full", "lora", "dpo"],
)
def test_disk_traffic_does_not_grow_with_the_micro_batches(tmp_path, monkeypatch, flags, write, cache_mib):
    tiny.model(hidden_size=256, intermediate_size=1024, num_hidden_layers=4).save_pretrained(tmp_path / "model")
    write(tmp_path / "data.jsonl", [4, 3, 4, 2] * 4)
    monkeypatch.setattr(og, "plan", functools.partial(og.plan, host_cache=cache_mib << 20))
    monkeypatch.setattr("outgrow.planning.planner.SLAB_NUMEL", 1 << 16)

    def tier_use(*args, real=costs._tier_use, **sizes):
        """The command has no flag for the cache, so its forecast must be told too."""
        return replace(real(*args, **sizes), cache_bytes=cache_mib << 20)

    monkeypatch.setattr(costs, "_tier_use", tier_use)
    moved = []

    def train(job, *args, real=loop.train):
        before = job.tracer.disk_read_bytes + job.tracer.disk_written_bytes
        result = real(job, *args)
        moved.append(job.tracer.disk_read_bytes + job.tracer.disk_written_bytes - before)
        assert not job.optimizer._accumulator.failed_calls  # or a resumed run's first step would round otherwise
        return result

    with mock.patch.object(loop, "train", train), mock.patch.object(loop, "Comparison", lambda *_: None):
        one, eight = (finetune(tmp_path, f"{PLAIN} {flags} --micro-batch-size {n}", f"out{n}") for n in (8, 1))
    weight_bytes = (tmp_path / "model" / "model.safetensors").stat().st_size
    assert moved[1] > weight_bytes / 2 and moved[3] <= 1.25 * moved[1]
    assert_close(*([(s["loss"], s["grad_norm"]) for s in run] for run in (one, eight)), rtol=1e-3, atol=0)
    parts = [eight[1][f"{part}_seconds"] for part in ("data", "forward", "backward", "optimizer", "disk")]
    assert min(parts[:4]) > 0 and sum(parts) <= eight[1]["seconds"]
