"""Ranks that diverge, stall, raise or die: the others must raise, and say who."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import outgrow as og
from outgrow import comm
from outgrow.comm import RankError, launch
from outgrow.errors import InputError
from tests.comm.worlds import HAS_SHARED_MEMORY, TRANSPORTS, fresh_world, run_over
from tests.ranks import run

needs_shared_memory = pytest.mark.skipif(not HAS_SHARED_MEMORY, reason="needs the native core and /dev/shm")


def failure_of(call, *args, **options):
    with pytest.raises(RankError) as caught:
        call(*args, **options)
    return caught.value


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_first_call_of(peer):
    wait_until(lambda: comm.world.world().transports.shared._endpoint.posted(peer, og.rank()))


def _diverge():
    group, odd, value = comm.communicator(), og.rank() == 1, torch.ones(4)
    errors = [
        failure_of(group.barrier) if odd else failure_of(group.all_reduce, value),
        failure_of(group.all_reduce, value[: 4 - odd]),
        failure_of(group.all_reduce, value.int() if odd else value),
        failure_of(group.all_reduce, value, "max" if odd else "sum"),
        failure_of(group.broadcast, value, int(odd)),
        failure_of(group.all_gather, value[:3].clone().unbind(), tag="head.bias" if odd else "body.weight"),
        failure_of(group.barrier, tag="x" * 1000 + str(odd)),
    ]
    group.all_reduce(value)
    assert value.tolist() == [3] * 4, "nothing was written, and the ranks are still in step"
    return [str(error) for error in errors]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_different_collectives_raise_on_every_rank(transport):
    messages, *others = run_over(transport, 3, _diverge)
    assert others == [messages] * 2
    assert "rank 0, rank 2: all_reduce (sum) of 4 values of torch.float32\n  rank 1: barrier" in messages[0]
    assert "rank 0, rank 2: body.weight: all_gather" in messages[5] and "rank 1: head.bias: all_gather" in messages[5]


def _wrong_size():
    group = comm.communicator()
    sends, receives = [torch.ones(2), torch.ones(2 + (og.rank() == 0))], [torch.zeros(2), torch.zeros(2)]
    assert "disagree on how many bytes" in str(failure_of(group.all_to_all, sends, receives))
    assert "disagree on how many bytes" in str(failure_of(group.barrier))


@pytest.mark.parametrize("transport", TRANSPORTS[:2])
def test_a_pair_that_disagrees_on_a_size_gives_up_for_good(transport):
    run_over(transport, 2, _wrong_size)


def _different_groups(groups):
    return str(failure_of(comm.communicator(groups[og.rank()]).barrier, tag=f"step {og.rank()}"))


@needs_shared_memory
@pytest.mark.parametrize("groups", [[(0, 1), (1, 2), (0, 2)], [(0, 1), (0, 1, 2), (0, 1, 2)]], ids=["circle", "nested"])
def test_ranks_that_wait_in_different_groups_do_not_hang(groups):
    for message in run_over("shared memory", 3, _different_groups, groups):
        assert "rank 0: step 0: barrier among ranks (0, 1)" in message and "rank 1: step 1" in message


def _stall():
    with fresh_world() as world:
        if og.rank() == 0:
            wait_for_first_call_of(1)
            world.transports.timeout = 0.3
        if og.rank() == 2:
            dist.recv(torch.empty(1), 0)
        error = failure_of(comm.communicator().all_reduce, torch.ones(1), tag="loss")
        if og.rank() == 0:
            dist.send(torch.empty(1), 2)
        return error.rank, str(error)


@needs_shared_memory
def test_a_timeout_names_the_late_rank_which_then_learns_of_it():
    for culprit, message in run(3, _stall):
        assert culprit == 2 and "timed out after 0.3 s of waiting for rank 2 in loss: all_reduce" in message


def _leave(error, lives_on):
    if og.rank() == 0:
        comm.abort(error) if lives_on else comm.world.world().transports.close(error)
        return None
    # Rank 2 never waits for rank 0 itself.
    error = failure_of(comm.communicator((og.rank() - 1, og.rank())).barrier)
    return error.rank, str(error)


@needs_shared_memory
@pytest.mark.parametrize(
    ("error", "lives_on", "message"),
    [
        (None, False, "rank 0 left the job"),
        (KeyError("labels"), False, "rank 0 raised KeyError: 'labels'"),
        (KeyError("labels"), True, "rank 0 raised KeyError: 'labels'"),
    ],
)
def test_the_first_cause_is_passed_along(error, lives_on, message):
    seen = run_over("shared memory", 3, _leave, error, lives_on)
    assert all(rank == 0 and message in text for rank, text in seen[1:])


def _barrier_in_handler(*_):
    comm.communicator().barrier()


def _interrupt(handler, kind):
    pid = torch.tensor(os.getpid())
    dist.broadcast(pid, 0)
    if og.rank() == 0:
        previous = signal.signal(signal.SIGUSR1, handler)
        with pytest.raises(kind):
            comm.communicator().barrier()
        signal.signal(signal.SIGUSR1, previous)
    else:
        wait_for_first_call_of(0)
        os.kill(int(pid), signal.SIGUSR1)
    dist.barrier()
    if og.rank() == 1:
        comm.communicator().barrier()  # rank 0 did arrive at this one
    return str(failure_of(comm.communicator().barrier))


@needs_shared_memory
@pytest.mark.parametrize(
    ("handler", "kind"), [(signal.default_int_handler, KeyboardInterrupt), (_barrier_in_handler, InputError)]
)
def test_a_wait_can_be_interrupted_but_not_reentered(handler, kind):
    for text in run_over("shared memory", 2, _interrupt, handler, kind):
        assert f"rank 0 raised {kind.__name__}" in text


def _one_dies(folder):
    """The survivors note what they saw, and go only when the launcher, which sees the death too, tells them to."""
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    with fresh_world("two hosts"):
        comm.communicator().barrier()
        (folder / str(og.rank())).touch()
        if og.rank() == 1:
            wait_until(lambda: len(list(folder.iterdir())) == 3)
            os.kill(os.getpid(), signal.SIGKILL)
        error = failure_of(comm.communicator((1, og.rank())).all_reduce, torch.ones(9))
        (folder / str(og.rank())).write_text(f"{error.rank} {error}")
        wait_until(lambda: told)
        os._exit(0)


def test_a_killed_rank_raises_on_the_survivors_near_and_far(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_GRACE_SECONDS", 60)
    with pytest.raises(RankError, match="rank 1 was killed by SIGKILL") as caught:
        og.spawn(_one_dies, 3, tmp_path)
    assert caught.value.rank == 1
    assert all((tmp_path / rank).read_text().startswith("1 rank 1 died") for rank in "02")
