"""Operators that place tensors inside a larger one. Along a split dim, only positions that change rank travel."""

import functools
import itertools
from typing import Any

import torch

from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.cuts import axes_of, regular
from outgrow.tensor.move import Regroup, held
from outgrow.tensor.row import Row, Site, letters
from outgrow.tensor.rules.slicing import Selection
from outgrow.tensor.rules.table import composed, rule, without


def _with(dims: str, dim: int, factor: str) -> str:
    return dims[:dim] + factor + dims[dim + 1 :]


@rule("cat")
def _cat(call: OpCall) -> Row | Plan:
    out = call.result
    if any(spec.ndim != out.ndim for spec in call.specs):  # PyTorch lets empty vectors join anything
        return composed(lambda xs, dim=0: torch.cat([x for x in xs if x.ndim == out.ndim], dim).to(out.dtype))
    dim = call["dim"] % out.ndim
    sizes = [spec.shape[dim] for spec in call.specs]

    @functools.cache
    def regroup(site: Site) -> Regroup:
        cut = site.split.cuts["c"]
        axes, starts = axes_of(cut), itertools.accumulate([0, *sizes])
        parts = [(start, held(regular(n, axes), site.mesh, axes)) for start, n in zip(starts, sizes, strict=False)]
        want = held(cut, site.mesh, axes)
        have = [[(start + first, n) for start, runs in parts for first, n in runs[i]] for i in range(len(want))]
        return Regroup(site.mesh, axes, dim, have, want)

    def across(site: Site, a: dict[str, Any]) -> Any:
        return regroup(site)(site.op(**a))

    dims = _with(letters(out.ndim), dim, "c")
    return Row([dims] * len(sizes), [dims], None, across, "c", "c", {"c": sum(sizes)}, linear=range(len(sizes)))


@rule("stack")
def _stack(call: OpCall) -> Row:
    ndim = call.result.ndim
    dims, dim = letters(ndim - 1), call["dim"] % ndim
    return Row([dims] * len(call.specs), [dims[:dim] + "_" + dims[dim:]], linear=range(len(call.specs)))


def _sized_locally(site: Site, a: dict[str, Any]) -> Any:
    return site.op(**a | {"input_sizes": site.shape})


@rule("select_backward")
def _select_backward(call: OpCall) -> Row:
    dims, dim = letters(call["grad_output"].ndim), call["dim"] % call.result.ndim
    return Row([dims], [dims[:dim] + "_" + dims[dim:]], _sized_locally, linear=[0])


@rule("select_scatter")
def _select_scatter(call: OpCall) -> Row:
    dims, dim = letters(call["src"].ndim), call["dim"] % call.result.ndim
    around = dims[:dim] + "_" + dims[dim:]
    return Row([around, dims], [around], linear=[0, 1])


@rule("unfold_backward")
def _unfold_backward(call: OpCall) -> Row:
    ndim = call.result.ndim
    dims = _with(letters(ndim), call["dim"] % ndim, "_") if ndim else ""
    return Row([dims + "_"], [dims], _sized_locally, linear=[0])


@rule("diagonal_backward")
def _diagonal_backward(call: OpCall) -> Row:
    ndim = call.result.ndim
    square = [call["dim1"] % ndim, call["dim2"] % ndim]
    dims = without(letters(ndim), square, keepdim=True)
    return Row([without(dims, square) + "_"], [dims], _sized_locally, linear=[0])


@rule("slice_backward")
def _slice_backward(call: OpCall) -> Row:
    shape = call.result.shape
    dim = call["dim"] % len(shape)
    chosen = range(shape[dim])[call["start"] : call["end"] : call["step"]]

    @functools.cache
    def selection(site: Site) -> Selection:
        return Selection(site.mesh, dim, shape[dim], axes_of(site.split.cuts["c"]), chosen)

    def across(site: Site, a: dict[str, Any]) -> Any:
        grad = a["grad_output"].new_zeros(site.shape)
        selection(site).put(grad, a["grad_output"])
        return grad

    dims = _with(letters(len(shape)), dim, "c")
    return Row([dims], [dims], _sized_locally, across, "c", "c", {"c": shape[dim]}, linear=[0])
