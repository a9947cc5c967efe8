"""Our products and attention against PyTorch's, oneDNN's and NumPy's: python -m benchmarks.matmul [REPEATS]

oneDNN allocates its results, and neither it nor NumPy adds to the weight's gradient, as ours and PyTorch's do.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from benchmarks.common import Samples, Target, report, table
from outgrow.kernels import attention, library, matmul

# Tokens, and a weight's outputs and inputs: SmolLM2's layers, slabs of larger ones, and a chunk of the loss.
LAYERS = [
    (2048, 576, 576),
    (2048, 192, 576),
    (2048, 1536, 576),
    (2048, 576, 1536),
    (256, 1536, 576),
    (1024, 960, 2560),
    (512, 1024, 2048),
    (512, 256, 8192),
    (2048, 1000, 576),
]
FORMS = ("x @ W.T", "g @ W", "g.T @ x")
# Batch, heads of the queries and of the keys, tokens, width; all causal.
ATTENTIONS = [(8, 9, 3, 256, 64), (4, 15, 5, 512, 64), (1, 9, 3, 2048, 64), (1, 32, 32, 1024, 64), (1, 8, 2, 1024, 128)]
_LEAST_SECONDS, _CASES_A_TURN = 0.03, 3
# A library's idle threads spin for a while, which would slow the next one's down.
_SETTLE_SECONDS = 0.15

Calls = Mapping[object, Callable[[], object]]


def products(tokens: int, outputs: int, inputs: int) -> dict[str, list[Callable[[], object]]]:
    """For each library, a linear layer's three products."""
    x, weight, grad = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(tokens, outputs)
    y, grad_x, grad_weight = map(torch.zeros_like, (grad, x, weight))
    forms = [(y, x, weight.T, 0.0), (grad_x, grad, weight, 0.0), (grad_weight, grad.T, x, 1.0)]
    libraries = {
        "outgrow": [partial(matmul.addmm_, out, a, b, beta=beta) for out, a, b, beta in forms],
        "PyTorch": [partial(out.addmm_, a, b, beta=beta) for out, a, b, beta in forms],
        "NumPy": [partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()) for out, a, b, _ in forms],
    }
    if torch.backends.mkldnn.is_available():
        libraries["oneDNN"] = [
            partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], ""),
            partial(torch.ops.aten.mkldnn_linear_backward_input, x.shape, grad.to_mkldnn(), weight),
            partial(torch.ops.aten.mkldnn_linear_backward_weights, grad.to_mkldnn(), x.to_mkldnn(), weight, False),
        ]
    return libraries


def bf16_products(tokens: int, outputs: int, inputs: int) -> dict[str, list[Callable[[], object]]]:
    """The same in bf16, where the weight's gradient adds up in fp32."""
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    x, weight, grad = (torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
    forms, total = [(torch.empty_like(grad), x, weight.T), (torch.empty_like(x), grad, weight)], torch.zeros(shapes[1])
    ours = [partial(matmul.addmm_, *form, beta=0) for form in forms]
    theirs = [partial(torch.mm, a, b, out=out) for out, a, b in forms]
    rounded = torch.empty_like(weight)
    return {
        "outgrow": [*ours, partial(matmul.addmm_, total, grad.T, x)],
        "PyTorch": [*theirs, lambda: total.add_(torch.mm(grad.T, x, out=rounded))],
    }


def attentions(batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> dict[str, list[Callable[[], object]]]:
    """For each library, the forward and the backward pass."""
    grad, q, k, v = (torch.randn(batch, tokens, n, width).transpose(1, 2) for n in (heads, heads, kv_heads, kv_heads))
    how, aten = {"causal": True, "scale": width**-0.5}, torch.ops.aten
    saved = (grad, q, k, v, *attention.forward(q, k, v, **how))
    return {
        "outgrow": [partial(attention.forward, q, k, v, **how), partial(attention.backward, *saved, **how)],
        "PyTorch": [
            partial(aten._scaled_dot_product_flash_attention_for_cpu, q, k, v, 0.0, True),
            partial(aten._scaled_dot_product_flash_attention_for_cpu_backward, *saved, 0.0, True),
        ],
    }


def seconds_a_call(call: Callable[[], object]) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _LEAST_SECONDS:
        call()
        count += 1
    return elapsed / count


def rates(
    libraries: Mapping[str, Calls], flops: Mapping[object, float], repeats: int
) -> dict[str, dict[object, Samples]]:
    """GFLOP/s of each library on each case. The first round is not counted.

    The libraries take turns every few cases, because a shared machine's speed changes within seconds.
    """
    found, order = {name: {case: [] for case in flops} for name in libraries}, list(flops)
    for _, first in itertools.product(range(1 + repeats), range(0, len(order), _CASES_A_TURN)):
        for name, calls in libraries.items():
            time.sleep(_SETTLE_SECONDS)
            for case in order[first : first + _CASES_A_TURN]:
                found[name][case].append(flops[case] / seconds_a_call(calls[case]) / 1e9)
    return {name: {case: Samples(tuple(runs[1:])) for case, runs in cases.items()} for name, cases in found.items()}


def best_peer_gflops(repeats: int = 3) -> float:
    """The best rate of PyTorch, oneDNN and NumPy on any product of a 2048 x 2048 weight with 2,048 tokens."""
    peers = {name: dict(enumerate(calls)) for name, calls in products(2048, 2048, 2048).items() if name != "outgrow"}
    found = rates(peers, dict.fromkeys(range(len(FORMS)), 2 * 2048**3), repeats)
    return max(rate.median for cases in found.values() for rate in cases.values())


def compare(kind: str, cases: Mapping[str, tuple[float, dict]], repeats: int, goal: float) -> list[Target]:
    """Prints each case's rates. A target compares the time for all cases, each weighted as one GFLOP."""
    names = next(iter(cases.values()))[1]
    libraries = {name: {case: calls[name] for case, (_, calls) in cases.items()} for name in names}
    found = rates(libraries, {case: flops for case, (flops, _) in cases.items()}, repeats)
    rows = [(case, *(f"{found[name][case]:.0f}" for name in names)) for case in cases]
    print(table((f"{kind}, GFLOP/s", *names), rows), end="\n\n")
    seconds = {name: Samples(tuple(sum(1 / np.array(s.values) for s in found[name].values()))) for name in names}
    return [Target(kind, name, seconds[name] / seconds["outgrow"], goal) for name in names if name != "outgrow"]


def linear_cases(make: Callable[[int, int, int], dict]) -> dict[str, tuple[float, dict]]:
    cases = {}
    for tokens, outputs, inputs in LAYERS:
        calls = make(tokens, outputs, inputs)
        for number, form in enumerate(FORMS):
            case = f"{tokens} tokens, W {outputs} x {inputs}: {form}"
            cases[case] = 2 * tokens * outputs * inputs, {name: forms[number] for name, forms in calls.items()}
    return cases


def main(repeats: int = 5) -> int:
    torch.manual_seed(0)
    print(f"Training here uses the {matmul.backend()} product; the column 'outgrow' is the native one.\n")
    os.environ["OUTGROW_MATMUL"] = "native"
    forward, backward = {}, {}
    for batch, heads, kv_heads, tokens, width in ATTENTIONS:
        # Each of the two forward and five backward products needs only the causal half.
        product = batch * heads * tokens**2 * width
        case = f"{batch} x {tokens} tokens, {heads}/{kv_heads} heads of {width}"
        calls = attentions(batch, heads, kv_heads, tokens, width)
        forward[case] = 2 * product, {name: passes[0] for name, passes in calls.items()}
        backward[case] = 5 * product, {name: passes[1] for name, passes in calls.items()}
    targets = compare("Products", linear_cases(products), repeats, 1.0)
    if library.multiplies_pairs():
        targets += compare("bf16 products", linear_cases(bf16_products), repeats, 1.0)
    targets += compare("Attention forward", forward, repeats, 1.2)
    targets += compare("Attention backward", backward, repeats, 1.2)
    return report(targets)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
