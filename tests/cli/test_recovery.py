"""Errors in the middle of a run, against the run that had none."""

import contextlib
import gc
import io
import itertools
import shutil
from unittest import mock

import pytest
import torch

import outgrow as og
from outgrow.cli import main
from outgrow.errors import BudgetError, DiskError
from outgrow.llm.report.log import MetricsLog
from outgrow.llm.tasks.supervised import Supervised
from outgrow.memory import Store
from outgrow.step.fused import FusedStep
from outgrow.step.optimizer import PreparedOptimizer
from tests import ranks
from tests.cli.runs import arguments, assert_same_run, kept, metrics, spill_in_turns, write_rows
from tests.support import tiny

FLAGS = "--precision fp32 --device cpu --lr 1e-2 --batch-size 4 --micro-batch-size 1 --steps 3 --eval 0.2"
CEILING = BudgetError("A layer takes too much.", 1)


def oldest_node(loss):
    """The operator that the backward pass reaches last."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return min(seen, key=lambda node: node._sequence_nr())


@contextlib.contextmanager
def failing(where, error, times=1):
    """Raises in step 3 on the last rank: in its second micro-batch, where there are gradients already, or later."""
    state = {"left": times if og.rank() == og.world_size() - 1 else 0, "steps": 0, "passes": itertools.count()}

    def fail(place, due=True):
        if place == where and due and state["left"]:
            state["left"] -= 1
            raise type(error)(*error.args)

    def loss(task, model, rows, reference, real=Supervised.loss):
        fail("before the pass", state["steps"] == 2)
        value, reported = real(task, model, rows, reference)
        if not torch.is_grad_enabled():
            fail("evaluation", state["steps"] == 3)
        elif state["steps"] == 2 and next(state["passes"]) >= 1:
            fail("forward")
            # A hook on a parameter would keep the micro-batches from taking turns.
            oldest_node(value).register_hook(lambda *_: fail("backward"))
        return value, reported

    def step(optimizer, real=PreparedOptimizer.step):
        fail("before the update", state["steps"] == 2)
        real(optimizer)
        state["steps"] += 1
        fail("after the update", state["steps"] >= 2)

    def add(log, step, real=MetricsLog.add):
        fail("log", step.step == 2)
        real(log, step)

    with (
        mock.patch.object(Supervised, "loss", loss),
        mock.patch.object(PreparedOptimizer, "step", step),
        mock.patch.object(MetricsLog, "add", add),
    ):
        yield


def command(place, flags, fault=None, out="out"):
    """The status, all that was printed, and how often the cache was given up."""
    printed = io.StringIO()
    with (
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        failing(*fault) if fault else contextlib.nullcontext(),
        mock.patch.object(Store, "without_cache", autospec=True, side_effect=Store.without_cache) as uncached,
    ):
        try:
            status = main(arguments(place, f"{FLAGS} {flags}", out))
        except ZeroDivisionError:
            status = "bug"
        count = uncached.call_count
        uncached.reset_mock()
    gc.collect()
    return status, printed.getvalue(), count


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    place = tmp_path_factory.mktemp("recovery")
    tiny.model("gpt2", n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3).save_pretrained(place / "model")
    write_rows(place / "data.jsonl", range(4, 19))
    assert command(place, "", out="unbroken")[0] == 0
    return place


@pytest.fixture
def place(inputs):
    shutil.rmtree(inputs / "out", ignore_errors=True)
    return inputs


@pytest.mark.parametrize(
    ("fault", "status", "step"),
    [
        (("forward", ZeroDivisionError()), "bug", 2),
        (("backward", CEILING, 2), 2, 2),
        (("after the update", CEILING, 2), 2, 3),
        (("evaluation", MemoryError()), 1, 3),
        (("log", DiskError("No space left.")), 1, 2),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_an_error_saves_the_last_finished_step_which_resumes_exactly(place, fault, status, step):
    got, printed, _ = command(place, "", fault)
    assert got == status and f"Pass --resume to go on after step {step}." in printed
    assert kept(place / "out") == [f"step-{step:06d}"]
    assert command(place, "--resume")[0] == 0
    assert_same_run(place / "out", place / "unbroken")


@pytest.mark.parametrize("where", ["backward", "before the update", "after the update", "evaluation"])
def test_work_that_meets_the_ceiling_once_goes_on_with_less_cached(place, where):
    status, printed, uncached = command(place, "", (where, CEILING))
    assert (status, uncached) == (0, 1) and "less cached" in printed
    assert_same_run(place / "out", place / "unbroken")


def test_a_model_that_spills_keeps_the_updates_that_it_had_deferred(place, monkeypatch):
    spill_in_turns(monkeypatch)
    assert command(place, "", out="spilled")[0] == 0 and metrics(place / "spilled")[-1]["peak_disk_bytes"]
    assert command(place, "", ("before the pass", CEILING, 2))[0] == 2 and kept(place / "out") == ["step-000002"]
    assert command(place, "--resume")[0] == 0
    assert_same_run(place / "out", place / "spilled")
    for where in ("forward", "before the update"):  # its micro-batches take turns, in the second try too
        assert command(place, "", (where, CEILING), out=where)[::2] == (0, 1)
        assert_same_run(place / where, place / "spilled")


def test_half_an_update_is_neither_tried_again_nor_saved(place):
    def update(rule, *args, real=FusedStep.update):
        real(rule, *args)
        if next(calls) == 3:
            raise BudgetError("A slab takes too much.")

    calls = itertools.count(1)
    with mock.patch.object(FusedStep, "update", update):
        status, printed, uncached = command(place, "--save-every 0")
    assert (status, uncached) == (2, 0) and "Step 2 cannot be saved. The error came in the middle" in printed
    assert not (place / "out" / "checkpoints").exists()


def test_a_failed_run_removes_no_older_checkpoint(place):
    command(place, "--save-every 2 --keep-checkpoints 1 --steps 5 --eval-every 3", ("evaluation", MemoryError()))
    assert kept(place / "out") == ["step-000002", "step-000003"]


@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_try_again_and_save_when_one_of_them_fails(place, zero):
    def on_ranks(flags, fault=None, out="out"):
        return ranks.run(2, command, place, f"--zero {zero} {flags}", fault, out)

    on_ranks("", out=f"unbroken{zero}")
    for status, printed, uncached in on_ranks("", ("backward", CEILING, 2)):
        assert (status, uncached) == (2, 1) and "rank 1: A layer takes too much." in printed
    assert kept(place / "out") == ["step-000002"]
    assert [status for status, _, _ in on_ranks("--resume")] == [0, 0]
    assert_same_run(place / "out", place / f"unbroken{zero}")
    shutil.rmtree(place / "out")
    assert [(status, uncached) for status, _, uncached in on_ranks("", ("backward", CEILING))] == [(0, 1)] * 2
    assert_same_run(place / "out", place / f"unbroken{zero}")
