"""Normalisation layers. Where the normalised dims are split, only statistics travel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.execute import plan_row
from outgrow.tensor.row import Row, Site, letters, widened
from outgrow.tensor.rules.table import rule


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _parameter_dtype(a: dict[str, Any]) -> torch.dtype:
    dtype: torch.dtype = next(a[name].dtype for name in ("weight", "bias", "input") if a.get(name) is not None)
    return dtype


def _saved(statistic: Tensor, a: dict[str, Any]) -> Tensor:
    """In the dtype that PyTorch's own backward kernels expect, should one of them be given it."""
    return statistic.to(_parameter_dtype(a)) if statistic.is_cpu else statistic


def _sums(site: Site, terms: Sequence[Tensor], dims: Sequence[int], factors: str) -> Sequence[Tensor]:
    return site.reduce(torch.stack([term.sum(list(dims), keepdim=True) for term in terms]), factors).unbind()


def _layer_dims(call: OpCall) -> tuple[str, str, str, list[int]]:
    """The factors of the input, of the weight and of the statistics, and the dims that are normalised."""
    dims, count = letters(call["input"].ndim), len(call["normalized_shape"])
    return dims, dims[-count:], dims[:-count] + "_" * count, list(range(-count, 0))


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(call: OpCall) -> Row:
    dims, inner, statistics, last = _layer_dims(call)
    centred, count = call.op._opname == "native_layer_norm", math.prod(call["normalized_shape"])

    def across(site: Site, a: dict[str, Any]) -> Any:
        x, means = widened(a["input"]), []
        if centred:
            mean, square = site.moments(x, last, inner)
            x, means = x - mean, [_saved(mean, a)]
        else:
            square = _sums(site, [x * x], last, inner)[0] / count
        rstd = (square + (torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"])).rsqrt()
        return _affine(x * rstd, a["weight"], a.get("bias")).to(a["input"].dtype), *means, _saved(rstd, a)

    inputs = call.labelled(input=dims, weight=inner, bias=inner)
    return Row(inputs, [dims, *[statistics] * (1 + centred)], None, across, inner)


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def _layer_norm_backward(call: OpCall) -> Row:
    dims, inner, statistics, last = _layer_dims(call)
    centred, count = "mean" in call.names, math.prod(call["normalized_shape"])

    def across(site: Site, a: dict[str, Any]) -> Any:
        x, grad, rstd = widened(a["input"]), widened(a["grad_out"]), a["rstd"]
        normal, scaled = (x - a["mean"] if centred else x) * rstd, _affine(grad, a["weight"])
        slope, *shift = _sums(site, [scaled * normal, scaled][: 1 + centred], last, inner)
        grad_input = (scaled - (normal * slope + sum(shift)) / count) * rstd
        grads = [g.sum_to_size(x.shape[last[0] :]).to(_parameter_dtype(a)) for g in (grad * normal, grad.clone())]
        return grad_input.to(a["input"].dtype), *grads[: 1 + centred]

    inputs = call.labelled(grad_out=dims, input=dims, mean=statistics, rstd=statistics, weight=inner, bias=inner)
    return Row(inputs, [dims, *[inner] * (1 + centred)], None, across, inner)


@rule("native_group_norm native_group_norm_backward")
def _group_norm(call: OpCall) -> Row:
    def run(site: Site, a: dict[str, Any]) -> Any:
        dense = {name: value.contiguous() for name, value in a.items() if isinstance(value, Tensor)}
        return site.op(**a | dense | {"N": a["input"].shape[0], "C": a["input"].shape[1], "group": site.count("g")})

    dims = "ng" + "_" * (call["input"].ndim - 2)
    inputs = call.labelled(grad_out=dims, input=dims, mean="ng", rstd="ng", weight="g", bias="g")
    outputs = [dims, "g", "g"] if "mean" in call.names else [dims, "ng", "ng"]
    return Row(inputs, outputs, run, sizes={"g": call["group"]})


def _batch_dims(call: OpCall) -> tuple[list[str], str, str, list[int], int]:
    """The factors of the operands and of the input, then the factors, dims and size of the batch."""
    shape = call["input"].shape
    batch = letters(len(shape) - 1)
    dims = batch[0] + "c" + batch[1:]
    inputs = [dims if spec.ndim > 1 else "c" if spec.shape == shape[1:2] else "_" for spec in call.specs]
    return inputs, dims, batch, [0, *range(2, len(shape))], math.prod(shape[:1] + shape[2:])


def _per_channel(value: Tensor | None, like: Tensor) -> Any:
    return None if value is None else value.reshape(len(value), *[1] * (like.ndim - 2))


@rule("native_batch_norm")
def _batch_norm(call: OpCall) -> Row | Plan:
    inputs, dims, batch, reduced, count = _batch_dims(call)
    if not call["training"]:
        nothing = torch.empty(0, dtype=call["input"].dtype, device="meta")
        row = Row(inputs, [dims, None, None], lambda site, a: site.op(**a))
        return plan_row(call, row, [call.outputs[0], nothing, nothing])

    def across(site: Site, a: dict[str, Any]) -> Any:
        x = widened(a["input"])
        mean, variance = site.moments(x, reduced, batch)
        invstd = (variance + a["eps"]).rsqrt()
        for running, value in ((a["running_mean"], mean), (a["running_var"], variance * count / (count - 1))):
            if running is not None:
                running.copy_(running * (1 - a["momentum"]) + value.flatten() * a["momentum"])
        out = _affine((x - mean) * invstd, _per_channel(a["weight"], x), _per_channel(a["bias"], x))
        return out.to(a["input"].dtype), _saved(mean.flatten(), a), _saved(invstd.flatten(), a)

    return Row(inputs, [dims, "c", "c"], None, across, batch)


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: OpCall) -> Row:
    inputs, dims, batch, reduced, count = _batch_dims(call)

    def across(site: Site, a: dict[str, Any]) -> Any:
        x, grad = widened(a["input"]), widened(a["grad_out"])
        invstd = _per_channel(a["save_invstd"], x)
        normal = (x - _per_channel(a["save_mean"], x)) * invstd
        slope, shift = _sums(site, [grad * normal, grad], reduced, batch)
        grad_input = _affine((grad - (normal * slope + shift) / count) * invstd, _per_channel(a["weight"], x))
        return grad_input.to(a["input"].dtype), *(g.flatten().to(_parameter_dtype(a)) for g in (slope, shift))

    return Row(inputs, [dims, "c", "c"], None, across, batch if call["train"] else "")
