"""A container's limit, in a real memory cgroup."""

import json
import subprocess
import sys

import pytest

from benchmarks.cgroup import Unavailable, memory_cgroup
from outgrow import system
from outgrow.memory import MIB

# Reports its size once all is imported, and waits to be confined to a little more.
JOB = """
import json, sys, torch, outgrow as og
from outgrow import system
from torch import nn

def deep(width, layers):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))

def write_weights():
    import safetensors.torch
    safetensors.torch.save_file(deep(1024, 40).state_dict(), "in.safetensors")
    system.trim_heap()

def train(**options):
    with og.empty():
        model = deep(1024, 40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = og.prepare(model, optimizer, weights="in.safetensors", disk=".", **options)
    for _ in range(2):
        optimizer.backward(model(torch.ones(2, 1024)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    og.export(model, "out.safetensors")
    return optimizer.plan.memory_bytes

def keep_too_much():
    model, _ = og.prepare(deep(8, 100), None, memory="64GiB", activations="keep")
    try:
        model(torch.ones(600_000, 8, requires_grad=True))
    except og.OutgrowError as error:
        return str(error)

write_weights(), og.prepare, torch.optim.SGD([torch.zeros(1)])
system.ScratchFile._try_direct = lambda self: False  # all that spills then passes through the page cache
print(system.resident_bytes(), flush=True)
input()
print(json.dumps([train(), keep_too_much()]))
"""
NEIGHBOUR = f"held = b'x' * {60 * MIB}; print(flush=True); input()"


def test_a_job_keeps_to_what_its_container_leaves_and_is_refused_before_it_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    try:
        with (
            memory_cgroup(4096 * MIB) as group,
            subprocess.Popen(group.command([sys.executable, "-c", NEIGHBOUR]), **pipes) as neighbour,
            subprocess.Popen(group.command([sys.executable, "-c", JOB]), **pipes) as job,
        ):
            neighbour.stdout.readline()
            group.limit(limit := (int(job.stdout.readline()) // MIB + 260) * MIB)
            answer = job.communicate("\n")[0]
            neighbour.communicate("\n")
            assert (group.kills, job.returncode) == (0, 0)
    except Unavailable as reason:
        pytest.skip(str(reason))
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    budget, refusal = json.loads(answer)
    assert budget == limit and "its container leaves it" in refusal


@pytest.mark.skipif(not system.LINUX, reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("line", "base", "limit", "usage", "prefix"),
    [("0::/", "", "high", "current", ""), ("4:memory:/", "memory", "limit_in_bytes", "usage_in_bytes", "total_")],
)
def test_others_memory_lowers_the_ceiling_and_their_page_cache_does_not(tmp_path, line, base, limit, usage, prefix):
    tib = 1 << 40
    (folder := tmp_path / base).mkdir(exist_ok=True)
    (proc := tmp_path / "cgroup").write_text(line)
    (folder / f"memory.{limit}").write_text(str(10 * tib))
    (folder / f"memory.{usage}").write_text(str(9 * tib))
    (folder / "memory.stat").write_text(f"{prefix}active_file {2 * tib}\n{prefix}inactive_file {4 * tib}\n")
    assert 0 < system.container_ceiling_bytes(proc, tmp_path) - 7 * tib <= system.resident_bytes()
