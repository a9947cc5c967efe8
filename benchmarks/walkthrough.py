"""Runs the commands of docs/walkthrough.md as they are written, and checks the page's claims.

    python -m benchmarks.walkthrough [--folder DIR]

Each block of commands gets a shell of its own. Its peak memory is the kernel's figure for its largest process.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts.install_llama_cpp import program

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "walkthrough.md"
BUDGET_BYTES = 1 << 30


@dataclass(frozen=True)
class Outcome:
    printed: str
    cpu_seconds: float
    peak_bytes: int


def blocks(language):
    """The page's code blocks in `language`, by the heading of their section."""
    sections = (section.partition("\n") for section in PAGE.read_text().split("\n## ")[1:])
    found = {title: re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M) for title, _, text in sections}
    return {title: "".join(parts) for title, parts in found.items() if parts}


def environment(server):
    """With this Python's programs and llama.cpp's on the PATH, and a port that nothing else has."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(Path(server).parent)])
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))
    return os.environ | {"PATH": path, "PORT": str(port), "no_proxy": direct}


def run(commands, folder, variables):
    print(f"\n$ {commands}", end="", flush=True)
    with tempfile.TemporaryFile("w+") as output:
        words = ["sh", "-ec", f"{commands}wait"]
        shell = subprocess.Popen(words, cwd=folder, env=variables, stdout=output, start_new_session=True)
        try:
            _, status, usage = os.wait4(shell.pid, 0)
            shell.returncode = os.waitstatus_to_exitcode(status)
        finally:
            with contextlib.suppress(ProcessLookupError):  # A block that fails may leave its server running.
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        print(printed := output.read(), flush=True)
    if shell.returncode:
        sys.exit(f"These commands ended with status {shell.returncode}.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Outcome(printed, usage.ru_utime + usage.ru_stime, peak_bytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="A new folder, which keeps the data and the runs.")
    flags = parser.parse_args()
    if (server := program("llama-server")) is None:
        return "This needs llama.cpp: run `python -m scripts.install_llama_cpp`."
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "examples").symlink_to(ROOT / "examples")
        variables = environment(server)
        outcomes = {title: run(commands, folder, variables) for title, commands in blocks("sh").items()}
        preferred = json.loads((folder / "run/preferred/metrics.jsonl").read_text().splitlines()[-1])

    # A child's peak starts from its parent's size, so PyTorch is imported only after the last has ended.
    from benchmarks.common import Target, report, table

    _, _, scores, _, _, served = (outcome.printed for outcome in outcomes.values())
    tuned, base = (float(share) / 100 for share in re.findall(r"([\d.]+)%", scores)[:2])
    answer = json.loads(served)["choices"][0]["message"]["content"]
    (promised,) = blocks("text").values()
    rows = [(title, f"{o.cpu_seconds:.0f} s", f"{o.peak_bytes / 2**20:,.0f} MiB") for title, o in outcomes.items()]
    print(table(("Step", "CPU time", "Peak memory"), rows))
    peak_bytes = max(outcome.peak_bytes for outcome in outcomes.values())
    return report(
        [
            Target("Peak memory", "1 GiB", peak_bytes / BUDGET_BYTES, 1, at_most=True),
            Target("The adapter's wrong answers", "the base model's", (1 - tuned) / (1 - base), 0.5, at_most=True),
            Target("Held-out reward accuracy", "chance", preferred["eval_reward_accuracy"] / 0.5, 1.5),
            Target(f"The server's answer, {answer!r}", "the page's", float(answer == promised.strip()), 1),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
