"""The library's own errors, as a user of the command reads them."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch

import outgrow as og
from outgrow.cli import commands, main
from outgrow.comm import Group
from outgrow.errors import InputError
from outgrow.llm.run.finetune import _explain
from outgrow.memory import GIB, MIB
from outgrow.memory.budget import Budget
from tests.ranks import run


@pytest.fixture
def told(monkeypatch, capsys):
    def told(fail, status):
        monkeypatch.setattr(commands, "launch", lambda _: fail())
        assert main(["finetune", "model", "data", "--out", "out"]) == status
        (line,) = capsys.readouterr().err.splitlines()
        return line.removeprefix("outgrow: ")

    return told


def throw(error):
    raise error


def outgrow_the_budget():
    raise Budget(GIB, SimpleNamespace(nbytes=0)).refusal("A layer", 2 * GIB - 48 * MIB)


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (outgrow_the_budget, "and --memory 1GiB. Raise it to at least 2GiB, or hold less at once: shorter"),
        (lambda: og.prepare(torch.nn.Linear(1, 1), None, memory="1MiB"), "--memory 1MiB is too little"),
        (lambda: og.plan(torch.nn.Linear(1, 1), None, device_memory="lots"), "--device-memory 'lots' is not a size"),
        (lambda: og.save(__file__, torch.nn.Linear(1, 1), None), f"{__file__} is a file"),
        (lambda: og.load("absent", torch.nn.Linear(1, 1), None), "Name a checkpoint or a run"),
    ],
)
def test_flags_take_the_place_of_options_and_calls(told, fail, expected):
    line = told(fail, 2)
    assert expected in line and not re.search(r"\w=|\(\)", line)


def test_a_users_text_stays_as_it_is(told):
    message = "runs/memory=1GiB. memory=2/a.csv, line 2: the model's cell is 'raise memory=. or disk=, x'."
    assert told(lambda: throw(InputError(message)), 2) == message


def test_running_out_of_memory_is_no_bug_and_another_error_is(told):
    assert "ran out of memory" in told(lambda: torch.empty(1 << 55), 1)
    assert "GPU ran out" in told(lambda: throw(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")), 1)
    with pytest.raises(RuntimeError, match="shapes"):
        told(lambda: torch.ones(2, 3) @ torch.ones(2, 3), 1)


def _agreed_refusal():
    group = Group(explain=functools.partial(_explain, launcher_bytes=GIB, local_ranks=2))
    with pytest.raises(InputError) as caught, group.together():
        outgrow_the_budget()
    return str(caught.value)


def test_a_ranks_budget_is_quoted_as_the_flag_for_its_machine():
    for message in run(2, _agreed_refusal):
        assert "its share of --memory (1GiB)" in message and message.endswith("pass --memory 5GiB.")
