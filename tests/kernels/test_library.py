import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import outgrow as og
from outgrow.errors import InputError
from outgrow.kernels import library
from outgrow.optim.pieces import sum_squares
from tests.kernels.paths import ROOT, emulator, needs_core, use_emulator, use_path

pytestmark = needs_core


def train_everything():
    """The bits of all weights and state after a few clipped steps, in every format."""
    torch.manual_seed(0)
    results = []
    for name, options in [("AdamW", {"amsgrad": True}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})]:
        for bits in (32, 8):
            params = [torch.randn(2311).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
            optimizer = getattr(og.optim, name)(params, lr=0.1, max_grad_norm=1.0, state_bits=bits, **options)
            for _ in range(3):
                for param in params:
                    param.grad = torch.randn_like(param)
                optimizer.step()
            results += [*params, *(tensor for state in optimizer.state.values() for tensor in state.values())]
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in results])


def test_the_fastest_path_is_the_default(monkeypatch):
    monkeypatch.delenv("OUTGROW_ISA", raising=False)
    capability = torch.backends.cpu.get_cpu_capability()
    if capability.startswith("AVX"):
        assert library.isa() == capability.lower()
    assert library.isa() == library.available_isas()[0] != "torch"


def test_a_path_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("OUTGROW_ISA", "altivec")
    with pytest.raises(InputError, match=r"OUTGROW_ISA='altivec'.*scalar, torch"):
        sum_squares([torch.ones(3)])


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_every_instruction_set_gives_the_same_bits(isa, monkeypatch):
    use_path(monkeypatch, "scalar")
    want = train_everything()
    use_path(monkeypatch, isa)
    assert train_everything().equal(want)


@pytest.mark.parametrize(("cpu", "best", "beyond"), [("Nehalem", "scalar", "avx2"), ("max,-avx512f", "avx2", "avx512")])
def test_an_older_cpu_meets_no_newer_instruction(cpu, best, beyond, monkeypatch):
    want = train_everything()
    assert not emulator(beyond, "x86_64", cpu).supported
    if not emulator(best, "x86_64", cpu).supported:
        pytest.skip(f"this QEMU has no {best}")
    use_emulator(monkeypatch, emulator(best, "x86_64", cpu))
    assert train_everything().equal(want)


def test_threads_do_not_change_the_result():
    def run(threads):
        torch.set_num_threads(threads)
        params = [torch.linspace(-1, 1, numel, dtype=torch.float64).float() for numel in (300_001, 5, 70_000)]
        for param in params:
            param.grad = param * 3
        optimizer = og.optim.AdamW(params, max_grad_norm=1.0, state_bits=8)
        optimizer.step()
        return optimizer.grad_norm, torch.cat(params).tolist()

    before = torch.get_num_threads()
    try:
        assert run(1) == run(3)
    finally:
        torch.set_num_threads(before)


def test_the_core_borrows_pytorchs_threads():
    assert library.torch_function("torch_parallel_for")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_without_a_compiler_the_build_succeeds_and_installs_nothing(tmp_path):
    env = {**os.environ, "CXX": str(tmp_path / "no-compiler")}
    for arguments in (["-S", ROOT, "-B", "build"], ["--build", "build"], ["--install", "build", "--prefix", "out"]):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, env=env, check=True)
    assert not list(tmp_path.rglob("*.so"))


def test_without_the_core_it_runs_on_operators_and_says_so_once(tmp_path):
    shutil.copytree(Path(og.__file__).parent, tmp_path / "outgrow", ignore=shutil.ignore_patterns("*.so"))
    script = """
import sys, torch, outgrow as og, outgrow.kernels
outgrow.kernels.__path__ = [sys.argv[1]]
p, total = torch.ones(3), torch.zeros(3)
for _ in range(2):
    og.optim.adagrad_([p], [torch.ones(3)], [total], lr=0.5)
print(p[0].item())
"""
    env = {name: value for name, value in os.environ.items() if name != "OUTGROW_ISA"}
    command = [sys.executable, "-W", "always", "-c", script, tmp_path / "outgrow" / "kernels"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert float(done.stdout) == pytest.approx(1 - 0.5 - 0.5 / 2**0.5)
    assert done.stderr.count("without its native core") == 1
