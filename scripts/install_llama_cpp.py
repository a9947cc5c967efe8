"""Installs llama.cpp from conda-forge into build/llama.cpp, where the tests of GGUF files look for it.

Those tests skip without it, so a machine that cannot install it is told why and goes on.
"""

import shutil
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "llama.cpp"
PACKAGE = "llama.cpp[version='>=9222',build='cpu*']"


def program(name: str) -> str | None:
    """One of llama.cpp's programs, from that folder or else from PATH."""
    return shutil.which(name, path=FOLDER / "bin") or shutil.which(name)


def main() -> None:
    if program("llama-server"):
        return
    installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if installer is None:
        print("The tests against llama.cpp will be skipped: it takes micromamba, mamba or conda to install it.")
        return
    command = [installer, "create", "--yes", "--quiet", "--prefix", str(FOLDER), "--override-channels"]
    if subprocess.run([*command, "--channel", "conda-forge", PACKAGE]).returncode:
        print("The tests against llama.cpp will be skipped: conda-forge did not provide it.")


if __name__ == "__main__":
    main()
