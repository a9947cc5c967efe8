"""The budget that a refusal quotes, against the kernel's record of each process's peak."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

from outgrow.memory import parse_size
from tests.cli.runs import PLAIN, arguments, metrics, plain_run, write_rows
from tests.support import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads VmHWM")
SIZES = {"vocab_size": 100_000, "hidden_size": 768, "intermediate_size": 1024, "head_dim": 64}


def run_measured(command):
    """On a terminal. Returns the status, the output, and the sum of the peaks of all the processes."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [sys.executable, "-m", "outgrow", *command], stdout=theirs, stderr=theirs, env=environment
    )
    os.set_blocking(ours, False)
    peaks, output = {}, b""
    with open(ours, "rb", 0) as terminal, open(theirs, "wb"):
        while process.poll() is None:
            for pid in (process.pid, *(child.pid for child in psutil.Process(process.pid).children())):
                with contextlib.suppress(OSError, IndexError):  # it has just ended
                    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10
                    # A helper program that a library runs is a copy of its parent until it has started.
                    if pid == process.pid or b"outgrow.comm.worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        peaks[pid] = peak
            output += terminal.read(1 << 16) or b""
            time.sleep(0.05)
        output += terminal.read(1 << 16) or b""
    return process.returncode, output.decode(), sum(peaks.values())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder, the bytes of the weights in fp32, and plain PyTorch's losses and norms."""
    folder = tmp_path_factory.mktemp("job")
    tiny.save(folder / "model", dtype=torch.bfloat16, initializer_range=0.02, **SIZES)
    model, history = plain_run(folder / "model", write_rows(folder / "data.jsonl", [32] * 4, SIZES["vocab_size"]), 2)
    yield folder, 4 * model.num_parameters(), history
    for weights in folder.glob("*/*.safetensors"):
        weights.unlink()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_least_budget_works_for_weights_that_no_rank_has_room_for(job, ranks):
    folder, weight_bytes, history = job
    flags, out = f"{PLAIN} --batch-size 2 --nproc {ranks} --disk {folder}/spill --memory", f"out{ranks}"
    status, output, start_peak = run_measured(arguments(folder, f"{flags} 64MiB", out))
    assert status == 2 and output.count("outgrow: ") == 1 and not (folder / out).exists()
    least = re.search(r"at least (\S+B)", output)[1]
    assert (parse_size(least) - start_peak) / ranks < weight_bytes

    status, output, peak = run_measured(arguments(folder, f"{flags} {least}", out))
    assert status == 0, output
    assert start_peak < peak <= parse_size(least)
    assert "━" in output and "tokens/s" in output and "step 1/2" not in output
    assert not list((folder / "spill").iterdir())
    steps = metrics(folder / out)
    assert steps[-1]["peak_memory_bytes"] == pytest.approx(peak, rel=0.1)
    assert_close([(step["loss"], step["grad_norm"]) for step in steps], history, rtol=1e-3, atol=0)
