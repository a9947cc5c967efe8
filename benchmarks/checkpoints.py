"""`og.save` and `og.load` against the disk's own bandwidth, measured in the same rounds on as many bytes.

The disk is measured with direct transfers of 8 MiB on four threads, into space that is claimed first, and a write ends
with fsync. Neither side touches the page cache. Each load goes into an optimizer without state, as on a resume.
A last load follows a pause, in which a virtual machine may hand the freed memory back to its host.
"""

import argparse
import concurrent.futures
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import outgrow as og
from benchmarks.common import Samples, Target, report, table
from outgrow import system
from outgrow.formats import remove_checkpoint

BLOCK_BYTES, THREADS, WIDTH, IDLE_SECONDS = 8 << 20, 4, 2048, 5


def transfer(path: Path, nbytes: int, buffers: list[memoryview], *, write: bool) -> None:
    def share(index: int) -> None:
        for offset in range(index * BLOCK_BYTES, nbytes, THREADS * BLOCK_BYTES):
            os.pwrite(file, buffers[index], offset) if write else os.preadv(file, [buffers[index]], offset)

    file = os.open(path, os.O_DIRECT | (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY))
    if write:
        os.posix_fallocate(file, 0, nbytes + BLOCK_BYTES)
    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(share, range(THREADS)))
    if write:
        os.fsync(file)
    os.close(file)


def timed(action, *args, **kwargs):
    start = time.perf_counter()
    result = action(*args, **kwargs)
    return time.perf_counter() - start, result


def prepared(layers: int, options: dict):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    return og.prepare(model, torch.optim.AdamW(model.parameters()), **options)


def measure(folder: Path, layers: int, repeats: int, options: dict) -> tuple[int, dict[str, Samples]]:
    """The checkpoint's bytes, and the seconds of each action."""
    model, optimizer = prepared(layers, options)
    optimizer.backward(model(torch.randn(2, WIDTH)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    buffers = [system.map_pages(BLOCK_BYTES) for _ in range(THREADS)]
    for buffer in buffers:
        buffer[:] = os.urandom(BLOCK_BYTES)
    path, raw = folder / "checkpoint", folder / "raw"
    og.save(path, model, optimizer)
    nbytes = sum(file.stat().st_size for file in path.iterdir())
    seconds = {name: [] for name in ("write", "save", "read", "load", "idle", "pause")}
    for _ in range(repeats):
        remove_checkpoint(path)
        seconds["write"].append(timed(transfer, raw, nbytes, buffers, write=True)[0])
        seconds["save"].append(timed(og.save, path, model, optimizer)[0])
        seconds["read"].append(timed(transfer, raw, nbytes, buffers, write=False)[0])
        optimizer.state.clear()
        gc.collect()
        seconds["load"].append(timed(og.load, path, model, optimizer)[0])
        raw.unlink()
    optimizer.state.clear()
    gc.collect()
    time.sleep(IDLE_SECONDS)
    seconds["idle"].append(timed(og.load, path, model, optimizer)[0])
    remove_checkpoint(path)
    pause, saving = timed(og.save, path, model, optimizer, wait=False)
    saving.result()
    seconds["pause"].append(pause)
    remove_checkpoint(path)
    return nbytes, {name: Samples(tuple(values)) for name, values in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="each adds 48 MiB to the checkpoint")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--cases", nargs="*", help="the first words of those to run")
    arguments = parser.parse_args()
    mib = 48 * arguments.layers
    cases = {
        "fp32, in memory": {},
        "bf16, a budget that holds all": {"precision": "bf16", "memory": f"{1024 + 3 * mib}MiB"},
        "spilled, fp32 under 640 MiB": {"memory": "640MiB"},
    }
    rows, targets = [], []
    for case, options in cases.items():
        if arguments.cases and case.partition(",")[0] not in arguments.cases:
            continue
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            options = options | ({"disk": name} if "memory" in options else {})
            ((nbytes, seconds),) = og.spawn(measure, 1, Path(name), arguments.layers, arguments.repeats, options)
        rates = [
            Samples((nbytes / 1e9,) * arguments.repeats) / seconds[key] for key in ("write", "save", "read", "load")
        ]
        singles = nbytes / 1e9 / seconds["idle"].median, seconds["pause"].median / seconds["save"].median
        rows.append((case, f"{nbytes / 1e9:.2f}", *rates, *(f"{value:.2f}" for value in singles)))
        print(*map(format, rows[-1]), sep=" | ", file=sys.stderr)
        # What is spilled crosses the disk a second time, from or to the spill file, so it has no such target.
        if not case.startswith("spilled"):
            targets.append(Target(f"save: {case}", "the disk's writes", seconds["write"] / seconds["save"], 0.7))
            targets.append(Target(f"load: {case}", "the disk's reads", seconds["read"] / seconds["load"], 0.7))
    columns = ("Disk write, GB/s", "Save", "Disk read", "Load", "Load after a pause", "Pause of wait=False, in saves")
    print(table(("Case", "GB", *columns), rows))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
