"""Installs outgrow outside the checkout and fine-tunes with it: python -m scripts.check_install [SOURCE]

SOURCE is anything that pip installs, such as a git URL. The default is a wheel, built from the source distribution.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import torch
import transformers

from tests.support import tiny

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OUTGROW_ISA")}


def run(*command, cwd, env=ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    check(done.returncode == 0, f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def check(holds, failure):
    if not holds:
        sys.exit(f"check_install: {failure}")


def install(source, scratch):
    """Returns the new environment's folder of programs."""
    if source is None:
        run(sys.executable, "-m", "build", "--outdir", scratch, ROOT, cwd=scratch)
        (source,) = scratch.glob("*.whl")
    elif os.path.exists(source):
        source = os.path.abspath(source)
    venv.create(scratch / "env", symlinks=os.name == "posix")
    folders = sysconfig.get_paths("venv", {"base": scratch / "env"})
    python = Path(folders["scripts"], "python.exe" if os.name == "nt" else "python")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source, cwd=scratch)
    # Borrows PyTorch and the rest. A folder named in a .pth file does not bring its own .pth files, which are what
    # would lead back to the checkout.
    packages = Path(folders["purelib"])
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    check((packages / "outgrow" / "py.typed").exists(), "py.typed was not installed")
    found = run(python, "-c", "import outgrow; print(outgrow.__file__)", cwd=scratch).strip()
    check(Path(found).is_relative_to(packages), f"outgrow is imported from {found}")
    return python.parent


def main(source=None):
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        programs = install(source, scratch)
        tiny.save(scratch / "model")
        (scratch / "data.txt").write_text("All work and no play. " * 40)
        flags = "--out run --memory 1GiB --precision fp32 --batch-size 4 --seq-len 32 --steps 8 --lr 1e-2"
        command = [programs / "outgrow", "finetune", "model", "data.txt", *flags.split()]
        no_compiler = ENVIRONMENT | {"PATH": str(programs)}
        output = run(*command, cwd=scratch, env=no_compiler)
        print(output, end="")
        kernels = [isa for isa in ("avx512", "avx2", "neon", "scalar") if f" {isa} kernels" in output]
        check(kernels, "the fine-tune did not run on the native kernels")
        best = torch.backends.cpu.get_cpu_capability().lower()
        check(not best.startswith("avx") or kernels == [best], f"the core chose {kernels[0]} on a CPU with {best}")
        losses = [json.loads(line)["loss"] for line in (scratch / "run" / "metrics.jsonl").read_text().splitlines()]
        ids = torch.tensor([tiny.tokenizer().encode("All work and no play. ")])
        exported = transformers.AutoModelForCausalLM.from_pretrained(scratch / "run")(ids, labels=ids).loss.item()
        check(max(losses[-1], exported) < losses[0] - 1, f"too little was learnt: {losses}, exported {exported}")
    print(f"The installed package fine-tunes on its {kernels[0]} kernels.")


if __name__ == "__main__":
    main(*sys.argv[1:])
