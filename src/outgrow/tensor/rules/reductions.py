"""Reductions and softmax. Over a split dim, only each rank's reduced values travel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.tensor.call import Args, Kwargs, NoRule, OpCall, Plan
from outgrow.tensor.execute import RowPlan
from outgrow.tensor.row import Kernel, Row, Site, letters, widened
from outgrow.tensor.rules.table import composed, rule, without


class Reduction:
    """The dims that a call reduces."""

    def __init__(self, call: OpCall) -> None:
        spec, dim = call["self"], call.get("dim")
        self.outputs = call.outputs
        listed = [dim] if isinstance(dim, int) else dim
        if not listed and not (listed == [] and call.op._opname in ("any", "all")):
            listed = range(spec.ndim)
        self.dims = [d % spec.ndim for d in listed] if spec.ndim else []
        self.input = letters(spec.ndim)
        self.output = without(self.input, self.dims, call.get("keepdim", False))
        self.factors = "".join(self.input[d] for d in self.dims)
        self.count = math.prod(spec.shape[d] for d in self.dims)

    def row(self, across: Kernel) -> Row:
        if not self.count:
            raise NoRule
        return Row([self.input], [self.output] * len(self.outputs), across=across, settled=self.factors)

    def nonempty(self, site: Site, x: Tensor) -> Tensor:
        """`x`, or on a rank with nothing to reduce a stand-in whose result `Site.stack` leaves out."""
        return (
            x if site.count(self.factors) else x.new_ones([1 if d in self.dims else n for d, n in enumerate(x.shape)])
        )


def summing(inputs: Sequence[str], output: str, dtype: torch.dtype, terms: Kernel, linear: bool = False) -> Row:
    """A row whose result adds up `terms`. That sum stays pending, unless each term would be rounded to 16 bits."""
    factors = [factor for factor in max(inputs, key=len) if factor not in output]

    def pending(site: Site, a: dict[str, Any]) -> Any:
        return terms(site, a).to(dtype)

    def across(site: Site, a: dict[str, Any]) -> Any:
        return site.reduce(terms(site, a), factors).to(dtype)

    settled = factors if dtype.is_floating_point and dtype.itemsize < 4 else ""
    return Row(inputs, [output], None, across, settled, term=pending, linear=[0] if linear else ())


@rule("sum mean nansum")
def _sum(call: OpCall) -> Row:
    reduction, name, dtype = Reduction(call), call.op._opname, call.result.dtype
    accumulator = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype

    def terms(site: Site, a: dict[str, Any]) -> Any:
        add = torch.nansum if name == "nansum" else torch.sum
        x = a["self"] if a.get("dtype") is None else a["self"].to(dtype)
        total = add(x, reduction.dims, a.get("keepdim", False), dtype=accumulator)
        return total / reduction.count if name == "mean" else total

    return summing([reduction.input], reduction.output, dtype, terms, linear=name != "nansum")


@rule("count_nonzero linalg__powsum")
def _count(call: OpCall) -> Row:
    reduction = Reduction(call)
    return Row([reduction.input], [reduction.output])


def _product(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    for dim in dims:
        x = x.prod(dim, keepdim)
    return x


# Reducing the ranks' results again gives the result of the whole.
_REPEATABLE: dict[str, Sequence[Callable[..., Tensor]]] = {
    "amax": [torch.amax],
    "max": [torch.amax],
    "amin": [torch.amin],
    "min": [torch.amin],
    "aminmax": [torch.amin, torch.amax],
    "any": [torch.any],
    "_is_any_true": [torch.any],
    "all": [torch.all],
    "_is_all_true": [torch.all],
    "prod": [_product],
    "logsumexp": [torch.logsumexp],
}


@rule(*_REPEATABLE, "linalg_vector_norm")
def _repeatable(call: OpCall) -> Row:
    reduction, name = Reduction(call), call.op._opname
    firsts = seconds = _REPEATABLE.get(name) or [lambda x, *where: torch.linalg.vector_norm(x, call["ord"], *where)]
    if call.get("ord") == 0:
        seconds = [torch.sum]

    def across(site: Site, a: dict[str, Any]) -> Any:
        x = reduction.nonempty(site, a["self"]).to(a.get("dtype") or a["self"].dtype)
        x = widened(x) if name in ("prod", "logsumexp", "linalg_vector_norm") else x
        parts = site.stack(torch.stack([first(x, reduction.dims, True) for first in firsts]), reduction.factors)
        results = (second(part, [0], True) for second, part in zip(seconds, parts.unbind(1), strict=True))
        return [result.reshape(site.shape).to(reduction.outputs[0].dtype) for result in results]

    return reduction.row(across)


@rule("norm")
def _norm(call: OpCall) -> Plan:
    order = 2 if call["p"] is None else call["p"]
    dims, keepdim, dtype = call.get("dim") or None, call.get("keepdim", False), call.get("dtype")
    return composed(lambda x, *_, **__: torch.linalg.vector_norm(x, order, dims, keepdim, dtype=dtype))


@rule("dist")
def _distance(call: OpCall) -> Plan:
    return composed(lambda a, b, p=2: torch.linalg.vector_norm(a - b, p))


@rule("max.dim min.dim argmax argmin")
def _extreme(call: OpCall) -> Row | Plan:
    op, reduction = call.op, Reduction(call)
    if call["dim"] is None and call["self"].ndim > 1:
        shape = call.result.shape
        return composed(lambda x, *_: op(x.reshape(-1), 0).reshape(shape))
    pick = torch.max if "max" in op._opname else torch.min

    def across(site: Site, a: dict[str, Any]) -> Any:
        value, index = pick(reduction.nonempty(site, a["self"]), reduction.dims[0], keepdim=True)
        if site.count(reduction.factors):
            index = site.positions(reduction.factors, index.device)[index]
        values, indices = site.stack(value, reduction.factors), site.stack(index, reduction.factors)
        best = pick(values, 0).values
        # As in one process, a NaN wins and ties go to the first position.
        first = indices.masked_fill((values != best) & (values == values), reduction.count).amin(0).reshape(site.shape)
        return first if op._opname.startswith("arg") else (best.reshape(site.shape), first)

    return reduction.row(across)


@rule("var std var_mean std_mean")
def _variance(call: OpCall) -> Row:
    reduction, correction = Reduction(call), call["correction"]
    freedom = max(0, reduction.count - (1 if correction is None else correction))

    def across(site: Site, a: dict[str, Any]) -> Any:
        mean, variance = site.moments(a["self"], reduction.dims, reduction.factors)
        variance = variance * reduction.count / freedom
        results = variance.sqrt() if call.op._opname.startswith("std") else variance, mean
        return [
            result.reshape(site.shape).to(like.dtype) for result, like in zip(results, reduction.outputs, strict=False)
        ]

    return reduction.row(across)


def _softmax_row(call: OpCall, across: Callable[[Site, dict[str, Any], int, str], Tensor]) -> Row:
    dtype, dims = call.result.dtype, letters(call.specs[0].ndim)
    factor = dims[call["dim"]] if dims else ""
    return Row(
        [dims] * len(call.specs), [dims], None, lambda site, a: across(site, a, a["dim"], factor).to(dtype), factor
    )


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(call: OpCall) -> Row:
    def across(site: Site, a: dict[str, Any], dim: int, factor: str) -> Tensor:
        x = widened(a["self"].to(a.get("dtype") or a["self"].dtype))
        top = x.amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True).fill_(-math.inf)
        top = site.reduce(top, factor, "max")
        shifted = x - top
        powers = shifted.exp()
        total = site.reduce(powers.sum(dim, keepdim=True), factor)
        if call.op._opname == "_log_softmax":
            return shifted.sub_(total.log())
        powers.div_(total)
        return powers.masked_fill_(top == -math.inf, 0) if call.op._opname == "_safe_softmax" else powers

    return _softmax_row(call, across)


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(call: OpCall) -> Row:
    def across(site: Site, a: dict[str, Any], dim: int, factor: str) -> Tensor:
        grad, out = widened(a["grad_output"]), widened(a["output"])
        if call.op._opname.startswith("_log"):
            return grad - out.exp().mul_(site.reduce(grad.sum(dim, keepdim=True), factor))
        return out * (grad - site.reduce((grad * out).sum(dim, keepdim=True), factor))

    return _softmax_row(call, across)


@rule("bincount")
def _bincount(call: OpCall) -> Plan:
    values, weights = call["self"], call["weights"]
    if values.ndim != 1 or not values.numel or call["minlength"] < 0 or (weights and weights.shape != values.shape):
        raise NoRule
    # One element settles the result's dtype, and refuses a wrong one on every rank.
    dtype = call.op(*(torch.zeros(1, dtype=spec.dtype) for spec in call.specs)).dtype

    def plan(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        low, high = (int(bound) for bound in args[0].aminmax())
        if low < 0:
            raise RuntimeError(f"bincount(): got the value {low}, but only counts non-negative integers.")
        bins = max(high + 1, call["minlength"])
        row = Row(["n"] * len(tensors), ["_"], lambda site, a: site.op(**a | {"minlength": bins}))
        return RowPlan(call, row, [torch.empty(bins, dtype=dtype, device="meta")])(args, kwargs, tensors)

    return plan
