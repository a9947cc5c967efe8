"""Creates a virtual environment with the pinned PyTorch and this checkout: python scripts/set_up.py FOLDER"""

import shutil
import subprocess
import sys
from pathlib import Path

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
SHOWN_LINES = 40
ROOT = Path(__file__).resolve().parent.parent


def has_gpu():
    return any(
        shutil.which(tool) and subprocess.run([tool], capture_output=True).returncode == 0
        for tool in ("nvidia-smi", "rocm-smi")
    )


def run_logged(command, log, quiet):
    """Runs `command` with its output in the file `log`, whose end is shown after a failure, unless `quiet`."""
    with log.open("wb") as file:
        succeeded = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT).returncode == 0
    if not succeeded and not quiet:
        print(*log.read_text(errors="replace").splitlines()[-SHOWN_LINES:], sep="\n", file=sys.stderr)
    return succeeded


def install(pip, wants_cpu_build):
    """`pip(arguments, quiet)` installs and says whether it succeeded. Unless `quiet`, it shows why it failed."""
    if wants_cpu_build:
        print("No GPU found: installing PyTorch's CPU build.", flush=True)
        # A wheel that pip already knows of, else PyTorch's index, given up on quickly where it is out of reach.
        sources = (["--no-index"], ["--index-url", CPU_INDEX, "--retries", "0", "--timeout", "15"])
        if not any(pip(["--no-deps", *source, f"{TORCH}+cpu"], quiet=True) for source in sources):
            print("The CPU build is out of reach: taking the default one, which is larger.", flush=True)
    print("Installing the libraries and compiling outgrow. This takes a few minutes, once.", flush=True)
    return pip([TORCH, "--editable", f"{ROOT}[finetune,dev]"], quiet=False)


def main(folder):
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is what tells an older Python so
        return f"outgrow needs Python 3.11 or newer, and this is {sys.version.split()[0]}. Run make PYTHON=python3.11."
    python = Path(folder, "bin", "python")
    if not python.with_name("pip").exists() and subprocess.run([sys.executable, "-m", "venv", folder]).returncode:
        return f"Could not create {folder}. On Debian and Ubuntu, install python3-venv."

    log = Path(folder, "pip.log")

    def pip(arguments, quiet):
        return run_logged([python, "-m", "pip", "install", "--no-input", *arguments], log, quiet)

    # Elsewhere than on Linux, the default build is the CPU build.
    wants_cpu_build = sys.platform == "linux" and not has_gpu()
    return None if install(pip, wants_cpu_build) else f"The install failed: see above. All of pip's output is in {log}."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
