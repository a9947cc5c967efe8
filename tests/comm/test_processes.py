"""Every way into a job: alone, `spawn`, arguments, an adopted group, torchrun, two hosts."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import outgrow as og
from outgrow import comm, system
from outgrow.comm import RankError
from outgrow.errors import InputError
from tests.comm.hosts import NEAR, on_two_hosts
from tests.comm.worlds import HAS_SHARED_MEMORY
from tests.ranks import run

JOB = """
import json, os, sys, torch, torch.distributed as dist, outgrow as og
from outgrow import comm

def report():
    value = torch.tensor([og.rank() + 1.0])
    comm.communicator().all_reduce(value)
    facts = [og.rank(), og.world_size(), value.item(), comm.communicator().transports]
    sys.stdout.write(json.dumps(facts) + "\\n")
"""


def script(folder, body):
    path = folder / "job.py"
    path.write_text(JOB + textwrap.dedent(body))
    return str(path)


def start(*command, **env):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | env)


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return [json.loads(line) for line in out.splitlines() if line.startswith("[") and "Gloo" not in line]


def _facts(tensor):
    total = tensor * (og.rank() + 1)
    dist.all_reduce(total)
    listeners = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    return og.rank(), og.world_size(), total.tolist(), torch.get_num_threads(), listeners


def test_spawned_ranks_are_initialised_share_the_cores_and_listen_on_loopback_only():
    threads = int(os.environ.get("OMP_NUM_THREADS", max(system.usable_cores() // 2, 1)))
    assert run(2, _facts, torch.ones(2)) == [(rank, 2, [3, 3], threads, {"127.0.0.1"}) for rank in (0, 1)]


def _raise_on_one(folder):
    (folder / str(os.getpid())).touch()
    comm.communicator().barrier()
    if og.rank() == 1:
        raise KeyError("no such column")
    time.sleep(600)


def test_the_first_failure_ends_all_ranks_and_is_raised_with_its_traceback(tmp_path):
    with pytest.raises(RankError, match=r"(?s)rank 1 failed.*in _raise_on_one.*KeyError: 'no such column'") as caught:
        og.spawn(_raise_on_one, 2, tmp_path)
    assert caught.value.rank == 1 and isinstance(caught.value.__cause__, KeyError)
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


def test_a_rank_that_dies_while_starting_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nif os.environ['RANK'] == '1': os._exit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RankError, match="rank 1 exited with status 3"):
        og.spawn(len, 2, bytes(1 << 20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: og.spawn(lambda: 1, 2), "top level of a module"),
        (lambda: og.spawn(print, 2, threading.Lock()), "arguments that pickle can hold"),
        (lambda: og.spawn(2, print), r"Call og.spawn\(fn, world_size"),
        (lambda: og.spawn(print, 0), "world_size=0"),
        (lambda: og.spawn(print, 10**6), "from 1 to 1024"),
        (lambda: og.init(timeout=0), "timeout=0"),
        (lambda: og.init(rank="0"), "rank='0'"),
        (lambda: og.init(rank=2, world_size=2, port=1), "rank=2 and world_size=2"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_script_spawns_and_its_ranks_end_when_it_is_killed(tmp_path):
    body = """
        import dataclasses, threading, time

        @dataclasses.dataclass
        class Result:
            pid: int

        def work(template):
            threading.Thread(target=time.sleep, args=(600,)).start()
            return type(template)(os.getpid())

        if __name__ == "__main__":
            ranks = comm.Ranks(1)
            print(ranks.run(work, Result(0))[0].pid, flush=True)
            time.sleep(600)
    """
    with start(sys.executable, script(tmp_path, body)) as launcher:
        try:
            rank = psutil.Process(int(launcher.stdout.readline()))
        finally:
            launcher.kill()
        launcher.communicate(timeout=60)  # returns when the rank, which shares the pipes, is gone too
    assert not psutil.wait_procs([rank], timeout=5)[1] or rank.status() == psutil.STATUS_ZOMBIE


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    result = subprocess.run([sys.executable, script(tmp_path, "og.spawn(report, 1)")], capture_output=True, text=True)
    assert result.returncode == 1 and 'Put the call under `if __name__ == "__main__":`' in result.stderr


def test_alone_then_by_arguments_then_by_adoption(tmp_path):
    body = """
        import psutil, pytest, time
        rank, port, file = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
        report()
        assert not dist.is_initialized() and not psutil.Process().net_connections()
        assert og.device().type == ("cuda" if torch.cuda.is_available() else "cpu")
        dist.barrier(og.Mesh({"x": 1}).group("x"))
        dist.destroy_process_group()

        og.init(rank=rank, world_size=2, host="127.0.0.1", port=port)
        report()
        with pytest.raises(og.OutgrowError, match=f"already rank {rank} of 2"):
            og.init(rank=0, world_size=3)
        dist.destroy_process_group()
        assert (og.rank(), og.world_size(), dist.is_initialized()) == (rank, 2, False)

        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
        if rank == 0:
            assert og.world_size() == 2  # adopting waits for nobody
        dist.barrier()
        report()
        if rank == 0:
            with pytest.raises(comm.RankError, match="timed out after 0.3 s of waiting for rank 1"):
                og.init(timeout=0.3)
                comm.communicator().barrier()
            open(f"{file}.done", "w").close()
        while not os.path.exists(f"{file}.done"):
            time.sleep(0.05)
    """
    # Bound but not listening: rank 0 can take the port, and the system gives it to nobody else meanwhile.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        command, port = [sys.executable, script(tmp_path, body)], str(reserved.getsockname()[1])
        ranks = [start(*command, rank, port, str(tmp_path / "store"), OUTGROW_SHM="off") for rank in "01"]
        for rank, process in enumerate(ranks):
            assert output_of(process) == [[0, 1, 1, []], *[[rank, 2, 3, ["gloo"]]] * 2]


def test_joining_names_the_ranks_that_never_came():
    with pytest.raises(RankError, match=r"rank 1, rank 2 did not come within 0\.3 s"):
        comm.world.join(dist.HashStore, 0, 3, 0.3)


@pytest.mark.skipif(not HAS_SHARED_MEMORY, reason="needs shared memory")
def test_two_network_namespaces_and_a_mount_that_is_too_small(tmp_path):
    """Ranks 0 and 1 are one host. Ranks 2 and 3 are another, whose mount has no room for a segment."""
    shell = f"""
        mkdir /run/small; mount -t tmpfs -o size=64k tmpfs /run/small
        export MASTER_ADDR={NEAR} MASTER_PORT=29500 WORLD_SIZE=4
        for rank in 0 1; do RANK=$rank "$@" & done
        for rank in 2 3; do RANK=$rank OUTGROW_SHM=/run/small ip netns exec far "$@" & done
        wait
    """
    facts = sorted(output_of(start(*on_two_hosts(shell, sys.executable, script(tmp_path, "report()")))))
    assert facts == [[rank, 4, 10, ["shared memory", "gloo"] if rank < 2 else ["gloo"]] for rank in range(4)]


def test_torchrun(tmp_path):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = start(sys.executable, "-m", "torch.distributed.run", *options, script(tmp_path, "report()"))
    transport = "shared memory" if HAS_SHARED_MEMORY else "gloo"
    assert sorted(output_of(launcher)) == [[rank, 2, 3, [transport]] for rank in (0, 1)]
