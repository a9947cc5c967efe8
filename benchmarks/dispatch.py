"""What one small, cached operator costs on a distributed tensor, against PyTorch's DTensor. Two ranks.

python -m benchmarks.dispatch
"""

import functools
import sys

import torch
import torch.nn.functional as F

import outgrow as og
from benchmarks.common import Samples, Target, interleave, report, table

CALLS = 200
OPERATORS = {
    "add": lambda x, w, leaf: x + x,
    "multiply by a number": lambda x, w, leaf: x * 0.5,
    "in place": lambda x, w, leaf: x.relu_(),
    "matmul": lambda x, w, leaf: x @ w,
    "transpose": lambda x, w, leaf: x.t(),
    "view": lambda x, w, leaf: x.view(8, 2, 4),
    "sum": lambda x, w, leaf: x.sum(1),
    "softmax": lambda x, w, leaf: x.softmax(1),
    "cat": lambda x, w, leaf: torch.cat([x, x], 1),
    "layer norm": lambda x, w, leaf: F.layer_norm(x, [8]),
    "matmul, recorded for autograd": lambda x, w, leaf: x @ leaf,
}


def repeat(operator, operands) -> None:
    for _ in range(CALLS):
        operator(*operands)


def measure() -> dict[str, dict[str, Samples]]:
    mesh = og.Mesh({"x": 2})
    rows, replicated = og.Layout(mesh, {0: "x"}), og.Layout(mesh)
    ours = [og.distribute(torch.ones(8, 8), layout) for layout in (rows, replicated, replicated)]
    theirs = [x.to_torch() for x in ours]
    for operands in (ours, theirs):
        operands[2].requires_grad_()
    if og.rank():  # None of these communicates, so the other rank leaves the cores to the one that is timed.
        return {}
    cases = {"outgrow": ours, "DTensor": theirs}
    return {
        name: interleave({who: functools.partial(repeat, operator, xs) for who, xs in cases.items()}, repeats=21)
        for name, operator in OPERATORS.items()
    }


def main() -> int:
    results = og.spawn(measure, 2)[0]
    micros = [(name, *(samples * (1e6 / CALLS) for samples in times.values())) for name, times in results.items()]
    print(table(("Operator on 8 x 8", "outgrow, µs", "DTensor, µs"), micros))
    ratios = {name: times["outgrow"] / times["DTensor"] for name, times in results.items()}
    return report([Target(name, "PyTorch's DTensor", ratio, 2.5, at_most=True) for name, ratio in ratios.items()])


if __name__ == "__main__":
    sys.exit(main())
