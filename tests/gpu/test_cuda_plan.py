"""`outgrow doctor` and `outgrow plan` on a real GPU."""

import json

import pytest
import torch

from outgrow.cli import main
from outgrow.memory import GIB

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_is_measured_and_planned_for(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    health = json.loads(capsys.readouterr().out)
    gpu = health["gpus"][0]
    assert gpu["matmul_flops"] > health["matmul_flops"]["fp32"]
    assert gpu["memory_bytes_per_second"] > gpu["link_bytes_per_second"] > 1e8
    assert main(["plan", "1B", "--device-memory", "2GiB", "--seq-len", "256", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["device"] == "cuda" and GIB < plan["peak_device_memory_bytes"] <= 2 * GIB
