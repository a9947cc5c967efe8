"""Losses. Cross-entropy is log-softmax followed by the likelihood loss here, so its classes may be split."""

import math
from typing import Any

import torch
from torch import Tensor

from outgrow.tensor.call import OpCall
from outgrow.tensor.row import Row, Site, letters, widened
from outgrow.tensor.rules.pointwise import broadcast, pointwise
from outgrow.tensor.rules.reductions import summing
from outgrow.tensor.rules.table import rule

_NONE, _MEAN, _SUM = range(3)
_IGNORED = -1
_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


def _divisor(call: OpCall) -> int:
    shape = torch.broadcast_shapes(call["self"].shape, call["target"].shape)
    return math.prod(shape) if call["reduction"] == _MEAN else 1


@rule(*_ELEMENTWISE, "binary_cross_entropy_with_logits")
def _elementwise(call: OpCall) -> Row:
    if call["reduction"] == _NONE:
        return pointwise(call)
    dtype, divisor = call.result.dtype, _divisor(call)

    def terms(site: Site, a: dict[str, Any]) -> Any:
        return widened(site.op(**a | {"reduction": _NONE})).sum() / divisor

    return summing(broadcast(call)[1], "", dtype, terms)


@rule(*(f"{name}_backward" for name in _ELEMENTWISE))
def _elementwise_backward(call: OpCall) -> Row:
    dims, inputs = broadcast(call)
    divisor = _divisor(call)

    def run(site: Site, a: dict[str, Any]) -> Any:
        if a["reduction"] != _MEAN:
            return site.op(**a)
        # The operator divides by the size of the piece.
        return site.op(**a).mul_(math.prod(site.shape) / max(1, divisor))

    return Row(inputs, [dims], run)


def _likelihood_dims(call: OpCall) -> tuple[str, str]:
    """The factors of the scores, with `c` for the classes, and those of the targets."""
    batch = letters(max(0, call["self"].ndim - 1))
    return batch[:1] + "c" + batch[1:], batch or "_" * call["target"].ndim


def _local_targets(site: Site, a: dict[str, Any]) -> Tensor:
    """The targets as positions among this rank's classes; `_IGNORED` where they are elsewhere or do not count."""
    target: Tensor = a["target"].long()
    local = target - site.start("c")
    return local.masked_fill((target == a["ignore_index"]) | (local < 0) | (local >= site.count("c")), _IGNORED)


@rule("nll_loss_forward nll_loss2d_forward")
def _likelihood(call: OpCall) -> Row:
    scores, batch = _likelihood_dims(call)
    dim, reduced = scores.index("c"), call["reduction"] != _NONE or len(scores) == 1
    settled = scores if reduced else "c"

    def across(site: Site, a: dict[str, Any]) -> Any:
        x, classes = a["self"], site.split.sizes["c"]
        shape = x.shape[:dim] + x.shape[dim + 1 :]
        target, local = a["target"].long().reshape(shape), _local_targets(site, a).reshape(shape)
        losses = weights = widened(x.new_zeros(shape))
        if x.numel():
            counted, index = local != _IGNORED, local.clamp(min=0)
            weights = (weights + (1 if a["weight"] is None else a["weight"][index])) * counted
            losses = torch.where(counted, -x.gather(dim, index.unsqueeze(dim)).squeeze(dim) * weights, 0)
        strays = (((target < 0) | (target >= classes)) & (target != a["ignore_index"])).sum()
        if reduced:
            losses, total, strays = site.reduce(torch.stack([losses.sum(), weights.sum(), strays]), settled)
        else:
            losses, total = site.reduce(losses, settled), losses.new_zeros(())
        if strays:
            raise IndexError(f"nll_loss(): a target is out of bounds for {classes} classes.")
        return (losses / total if a["reduction"] == _MEAN else losses).to(x.dtype), total.to(x.dtype)

    inputs = call.labelled(self=scores, target=batch, weight="c")
    # The second result is a total over the batch, and means nothing where the loss is not reduced.
    return Row(inputs, ["", ""] if reduced else [batch, None], None, across, settled, ranged="c")


@rule("nll_loss_backward nll_loss2d_backward")
def _likelihood_backward(call: OpCall) -> Row:
    def run(site: Site, a: dict[str, Any]) -> Any:
        return site.op(**a | {"target": _local_targets(site, a), "ignore_index": _IGNORED})

    scores, batch = _likelihood_dims(call)
    grad = batch if call["reduction"] == _NONE and len(scores) > 1 else "_" * call["grad_output"].ndim
    return Row(call.labelled(grad_output=grad, self=scores, target=batch, weight="c"), [scores], run, ranged="c")
