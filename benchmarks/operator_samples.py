"""Runs one of PyTorch's own operator descriptions on distributed tensors, and judges it against plain tensors."""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

import outgrow as og
from outgrow import comm

DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.bool)
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass
class Verdict:
    name: str
    cases: int = 0
    gradient_cases: int = 0
    rounding_cases: int = 0
    excluded: str = ""
    wrong: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    forward_fallbacks: set[str] = field(default_factory=set)
    fallbacks: set[str] = field(default_factory=set)

    @property
    def right(self) -> bool:
        return not (self.excluded or self.wrong or self.errors)


@functools.cache
def operators() -> dict:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def names() -> list[str]:
    return list(operators())


def tensors(value) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def plain(value):
    whole = tree_map_only(og.DTensor, lambda x: x.detach().to_global(), value)
    return tree_map_only(torch.Tensor, lambda x: x.detach() if x.layout == torch.strided else x.to_dense(), whole)


def difference(got: dict, want: dict) -> str | None:
    if got.keys() != want.keys():
        return f"gave {list(got)}, not {list(want)}"
    for what, value in plain(got).items():
        ours, theirs = tree_flatten(value)[0], tree_flatten(plain(want[what]))[0]
        if len(ours) != len(theirs):
            return f"{what}: {len(ours)} values, not {len(theirs)}"
        for a, b in zip(ours, theirs, strict=True):
            if found := mismatch(a, b):
                return f"{what}: {found}"
    return None


def mismatch(a, b) -> str | None:
    if not isinstance(b, torch.Tensor | float | complex):
        return None if a == b else f"{a!r}, not {b!r}"
    try:
        a, b, tolerance = torch.as_tensor(a), torch.as_tensor(b), {}
        if b.dtype in (torch.float32, torch.complex64):
            # Split sums add in another order, so the error follows the largest value, not each one.
            largest = b.abs().nan_to_num(0, 0, 0).max().item() if b.numel() else 0
            tolerance = {"rtol": 1e-4, "atol": 1e-5 * max(1, largest)}
        torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
    except (AssertionError, TypeError, RuntimeError) as error:
        return " ".join(str(error).split())
    return None


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return function(*args, **kwargs)


def copies(sample, convert, grad: bool):
    """The sample's arguments with each dense tensor converted afresh."""

    def copy(x):
        fresh = convert(x.detach().clone()) if x.layout == torch.strided else x.detach().clone()
        return fresh.requires_grad_(grad and x.requires_grad)

    return tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))


def observe(op, function, sample, convert, grad: bool, verdict: Verdict) -> dict:
    """Everything a user could see of one call."""
    args, kwargs = inputs = copies(sample, convert, grad)
    with og.trace() as forward:
        out = seeded(function, *args, **kwargs)
    if function is op.op:
        verdict.forward_fallbacks.update(forward.fallbacks)
    results = tensors(out)
    if op.name in UNINITIALISED or (op.name.startswith("resize") and out.numel() > sample.input.numel()):
        return {"geometry": [(x.shape, x.dtype) for x in results]}
    seen = {"result": out, "inputs afterwards": inputs}
    seen = tree_map_only(torch.Tensor, torch.clone, plain(seen))
    if grad:
        # Singular vectors and the like have an arbitrary phase, which the sample knows how to take out.
        outputs = [x for x in tensors(sample.output_process_fn_grad(out)) if x.requires_grad]
        leaves = [x for x in tensors(inputs) if x.requires_grad]
        if outputs and leaves:
            weights = [seeded(torch.randn, x.shape, dtype=x.dtype) for x in outputs]
            weights = [convert(w) if isinstance(x, og.DTensor) else w for w, x in zip(weights, outputs, strict=True)]
            with og.trace() as backward:
                seen["gradients"] = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
            verdict.fallbacks.update(backward.fallbacks)
        return seen
    # Aliasing: a write to the inputs must show in just the results that are views of them, and the reverse.
    dense = [x for x in tensors(inputs) if x.layout == torch.strided]
    results = [x for x in results if x.layout == torch.strided]
    for x in dense:
        x.copy_(counting(x))
    seen["result after a write to the inputs"] = tree_map_only(torch.Tensor, torch.clone, plain(results))
    for x in results:
        if not any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)):
            x.fill_(1)
    seen["inputs after a write to the result"] = plain(dense)
    return seen


def into_buffers(function, *args, **kwargs):
    """The call with `out=`, into tensors that lie as its own results do."""
    buffers = tree_map_only(torch.Tensor, torch.zeros_like, seeded(function, *args, **kwargs))
    seeded(function, *args, **kwargs, out=buffers)
    return buffers


def counting(like: torch.Tensor) -> torch.Tensor:
    return (torch.arange(like.numel()) % 97 + 2).reshape(like.shape).to(like.dtype)


def samples_of(op, dtype: torch.dtype, limit: int | None) -> list:
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    samples = seeded(lambda: list(op.sample_inputs("cpu", dtype, requires_grad=grad)))
    if limit is None or len(samples) <= limit:
        return samples
    return [samples[i * len(samples) // limit] for i in range(limit)]


def sharded(x: torch.Tensor, dim: int) -> og.DTensor:
    return og.distribute(x, og.Layout(og.Mesh({"x": og.world_size()}), {dim: "x"} if x.ndim else {}))


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.dtype == torch.float32 else x


def judge(name: str, limit: int | None = None) -> Verdict:
    """Runs on every rank. Each sample is called with and without gradients, in place and with `out=`."""
    warnings.simplefilter("ignore")
    op, verdict = operators()[name], Verdict(name)
    dtype = next((dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")), None)
    if dtype is None:
        return Verdict(name, excluded="does not run on a CPU")
    if op.variant_test_name == "partial_views":
        return Verdict(name, excluded="reads storage outside its input, which distribute() does not copy")
    for index, sample in enumerate(samples_of(op, dtype, limit)):
        calls = [("call", op.op, False)]
        if any(x.requires_grad for x in tensors((sample.input, sample.args, sample.kwargs))):
            calls.append(("with gradients", op.op, True))
        if op.inplace_variant is not None and not sample.broadcasts_input:
            calls.append(("in place", op.inplace_variant, False))
        if op.supports_out and index < 3:
            calls.append(("out=", functools.partial(into_buffers, op.op), False))
        for (kind, function, grad), dim in itertools.product(calls, (0, -1)):
            if dim == 0:
                try:
                    want = observe(op, function, sample, lambda x: x, grad, verdict)
                except Exception:
                    want = None  # Plain PyTorch refuses this call too.
            if want is not None:
                run_case(f"sample {index}, {kind}, dim {dim}", op, function, sample, dim, grad, want, verdict)
    verdict.fallbacks |= verdict.forward_fallbacks
    if not verdict.cases:
        verdict.excluded = "plain PyTorch runs none of its samples here"
    return verdict


def run_case(label: str, op, function, sample, dim: int, grad: bool, want: dict, verdict: Verdict) -> None:
    verdict.cases += 1
    verdict.gradient_cases += "gradients" in want
    try:
        found = difference(observe(op, function, sample, lambda x: sharded(x, dim), grad, verdict), want)
        if any(comm.communicator().gather_objects(bool(found))):
            # An ill-conditioned sample magnifies fp32 rounding, which vanishes in fp64. A mistake does not.
            with contextlib.suppress(RuntimeError):
                want = observe(op, function, sample, doubled, grad, verdict)
                got = observe(op, function, sample, lambda x: sharded(doubled(x), dim), grad, verdict)
                if not difference(got, want):
                    verdict.rounding_cases, found = verdict.rounding_cases + 1, None
        if found:
            verdict.wrong.append(f"{label}: {found}")
    except Exception as error:
        verdict.errors.append(f"{label}: {type(error).__name__}: {' '.join(str(error).split())}")
    comm.communicator().barrier(tag=label)
