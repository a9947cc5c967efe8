"""`redistribute` on 2 CPU ranks against PyTorch's DTensor on gloo. Run: python -m benchmarks.redistribute"""

import argparse
import math
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import outgrow as og
from benchmarks.common import Samples, Target, report, table

RANKS = 2
SIZES = [4096 * 4**i for i in range(8)]  # bytes of the whole fp32 tensor: 4 KiB to 64 MiB
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "sum": Partial(), "whole": Replicate()}
LAYOUTS = {"rows": {"shard": {0: "x"}}, "columns": {"shard": {1: "x"}}, "sum": {"partial": ("x",)}, "whole": {}}
CASES = {
    "gather": ("rows", "whole"),
    "all-to-all": ("rows", "columns"),
    "all-reduce": ("sum", "whole"),
    "reduce-scatter": ("sum", "rows"),
}


def seconds_per_call(call, calls):
    dist.barrier()
    call()  # lines the ranks up more closely than the barrier does
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def measure_case(torch_mesh, source, target, nbytes, repeats):
    side, mesh = math.isqrt(nbytes // 4), og.Mesh({"x": RANKS})
    local = torch.randn(side if source == "sum" else side // RANKS, side)
    ours, layout = (
        og.from_local(local, og.Layout(mesh, **LAYOUTS[source]), (side, side)),
        og.Layout(mesh, **LAYOUTS[target]),
    )
    theirs, placements = DTensor.from_local(local, torch_mesh, [PLACEMENTS[source]]), [PLACEMENTS[target]]
    calls = {"ours": lambda: ours.redistribute(layout), "theirs": lambda: theirs.redistribute(placements=placements)}
    torch.testing.assert_close(calls["ours"]().to_local(), calls["theirs"]().to_local())
    seconds = {name: [] for name in calls}
    for round_number in range(repeats):
        for name in sorted(calls, reverse=round_number % 2 == 1):
            seconds[name].append(seconds_per_call(calls[name], min(max((4 << 20) // nbytes, 1), 20)))
    return seconds


def measure(repeats):
    torch.manual_seed(og.rank())
    torch_mesh = init_device_mesh("cpu", (RANKS,))
    return {(case, size): measure_case(torch_mesh, *CASES[case], size, repeats) for case in CASES for size in SIZES}


def size_name(nbytes):
    return f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    by_rank = og.spawn(measure, RANKS, repeats)
    rows, ratios = [], {}
    for case, size in by_rank[0]:
        # A collective is over when its slower rank is.
        ours, theirs = (
            Samples(tuple(map(max, *(r[case, size][name] for r in by_rank)))) for name in ("ours", "theirs")
        )
        ratio = ratios[f"{case}, {size_name(size)}"] = theirs / ours
        rows.append((case, size_name(size), f"{ours.median * 1e3:.3g}", f"{theirs.median * 1e3:.3g}", ratio))
    print(table(("Case", "Size", "outgrow, ms", "PyTorch, ms", "Ratio: median (quartiles)"), rows))
    means = Samples(tuple(map(statistics.geometric_mean, zip(*(r.values for r in ratios.values()), strict=True))))
    worst, peer = min(ratios, key=lambda name: ratios[name].median), "PyTorch DTensor on gloo"
    return report([Target("geometric mean", peer, means, 5), Target(f"worst case: {worst}", peer, ratios[worst], 1.5)])


if __name__ == "__main__":
    sys.exit(main())
