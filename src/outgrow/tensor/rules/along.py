"""Operators that work along some dims, which most need whole, and treat the others independently."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from outgrow.tensor.call import NoRule, OpCall
from outgrow.tensor.cuts import axes_of
from outgrow.tensor.move import Regroup, held
from outgrow.tensor.row import Row, Site, letters, widened
from outgrow.tensor.rules.table import rule, without


def _along(call: OpCall, whole: Collection[int]) -> Row:
    """A dim may be split if it is not in `whole` and has one size in all operands, an `index` vector apart."""
    outputs, ndim = call.outputs, call["self"].ndim
    if not ndim:
        return Row(call.labelled(), ["_" * out.ndim for out in outputs])
    fixed = {dim % ndim for dim in whole}
    vector = call.operands("index") if call.op._opname.startswith("index_") else ()
    shapes = [spec.shape for i, spec in enumerate(call.specs) if i not in vector and spec.ndim]
    if any(len(shape) != ndim for shape in shapes):
        raise NoRule
    sized = [d for d in range(ndim) if d in fixed or any(shape[d] != shapes[0][d] for shape in shapes)]
    dims = without(letters(ndim), sized, keepdim=True)
    inputs = ["_" * spec.ndim if i in vector or not spec.ndim else dims for i, spec in enumerate(call.specs)]
    return Row(inputs, [dims if out.ndim == ndim else without(dims, fixed) for out in outputs])


@rule(
    "cumsum_ cumprod_ logcumsumexp cummax cummin sort topk kthvalue mode median.dim nanmedian.dim",
    "glu glu_backward scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ slice_scatter",
    "index_select index_add index_add_ index_copy index_copy_ index_fill index_fill_",
)
def _one_dim(call: OpCall) -> Row:
    return _along(call, [call["dim"]])


@rule("gather")
def _gather(call: OpCall) -> Row:
    row = _along(call, [call["dim"]])
    if not call["self"].ndim or not call["index"].ndim:
        return row
    dims, dim = row.inputs[0], call["dim"] % call["self"].ndim
    picks = dims[:dim] + "j" + dims[dim + 1 :]
    return Row([dims, picks], [picks])


@rule("cumsum cumprod")
def _scan(call: OpCall) -> Row:
    """Along a split dim, each rank starts from the total of those before it."""
    dtype, dims = call.result.dtype, letters(call["self"].ndim)
    if not dims:
        return Row([""], [""])
    dim, total = call["dim"] % len(dims), torch.sum if call.op._opname == "cumsum" else torch.prod
    factor = dims[dim]

    def across(site: Site, a: dict[str, Any]) -> Any:
        x = widened(a["self"].to(dtype))
        totals = site.stack(total(x, dim, keepdim=True), factor)
        # The totals come in the order of the mesh, which need not be that of the pieces.
        starts = [site.start(factor, rank) for rank in site.peers(factor) if site.count(factor, rank)]
        carry = total(totals[[i for i, start in enumerate(starts) if start < site.start(factor)]], 0)
        return site.op(torch.cat([carry, x], dim), dim).narrow(dim, 1, x.shape[dim]).to(dtype, copy=True)

    return Row([dims], [dims], None, across, factor, factor)


@rule("flip")
def _flip(call: OpCall) -> Row:
    """Along a split dim, the pieces change places."""
    shape, dims = call.result.shape, letters(call["self"].ndim)
    flipped = "".join(dims[dim] for dim in call["dims"] if dims)

    @functools.cache
    def regroups(site: Site) -> list[Regroup]:
        found = []
        for dim, factor in enumerate(dims):
            if factor in flipped and (cut := site.split.cuts.get(factor)):
                want = held(cut, site.mesh, axes_of(cut))
                have = [[(shape[dim] - start - n, n) for start, n in runs] for runs in want]
                found.append(Regroup(site.mesh, axes_of(cut), dim, have, want))
        return found

    def across(site: Site, a: dict[str, Any]) -> Any:
        return functools.reduce(lambda x, regroup: regroup(x), regroups(site), site.op(**a))

    return Row([dims], [dims], None, across, flipped, flipped, linear=[0])


@rule("roll")
def _roll(call: OpCall) -> Row:
    return _along(call, call["dims"] or range(call["self"].ndim))


@rule("tril tril_ triu triu_")
def _matrices(call: OpCall) -> Row:
    return _along(call, [-2, -1])


@rule("constant_pad_nd")
def _pad(call: OpCall) -> Row:
    return _along(call, [-1 - i // 2 for i, amount in enumerate(call["pad"]) if amount])


@rule("repeat")
def _repeat(call: OpCall) -> Row:
    dims = without(letters(call.result.ndim), [d for d, times in enumerate(call["repeats"]) if times != 1], True)
    new = len(dims) - call["self"].ndim
    return Row([dims[new:]], ["_" * new + dims[new:]])
