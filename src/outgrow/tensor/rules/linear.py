"""Matrix products, embeddings and attention."""

from typing import Any

import torch

from outgrow.tensor.call import NoRule, OpCall, Plan
from outgrow.tensor.execute import plan_row
from outgrow.tensor.row import Row, Site, letters
from outgrow.tensor.rules.table import rule, tail, without

PRODUCTS = {
    "mm": "mk,kn->mn",
    "_int_mm": "mk,kn->mn",
    "bmm": "bmk,bkn->bmn",
    "mv": "mk,k->m",
    "dot": "k,k->",
    "vdot": "k,k->",
    # These take first an addend, which broadcasts against the result.
    "addmm": "mk,kn->mn",
    "addmv": "mk,k->m",
    "addr": "m,n->mn",
    "baddbmm": "bmk,bkn->bmn",
    "addbmm": "bmk,bkn->mn",
}


@rule(*PRODUCTS, "addmm_ addmv_ addr_ baddbmm_ addbmm_")
def _product(call: OpCall) -> Row:
    left, output = PRODUCTS[call.op._opname.removesuffix("_")].split("->")
    inputs = left.split(",")
    if len(call.specs) == len(inputs):
        return Row(inputs, [output])
    return Row([tail(output, call["self"].ndim), *inputs], [output], once=[0])


@rule("_trilinear")
def _trilinear(call: OpCall) -> Row:
    """`F.bilinear` and its gradients: three operands, each lacking some dims, multiplied and summed."""
    dims = letters(call["i1"].ndim + len(call["expand1"]))
    *inputs, output = (
        without(dims, [dim % len(dims) for dim in call[name]]) for name in ("expand1", "expand2", "expand3", "sumdim")
    )
    return Row(inputs, [output])


@rule("embedding")
def _embedding(call: OpCall) -> Row:
    def term(site: Site, a: dict[str, Any]) -> Any:
        weight, indices = a["weight"], a["indices"]
        if ((indices < 0) | (indices >= site.split.sizes["v"])).any():
            raise IndexError(f"embedding(): an index is out of range for {site.split.sizes['v']} rows.")
        rows = indices - site.start("v")
        elsewhere = (rows < 0) | (rows >= len(weight))
        return site.op(weight, rows.masked_fill(elsewhere, 0)).masked_fill_(elsewhere[..., None], 0)

    batch = letters(call["indices"].ndim)
    return Row(["vh", batch], [batch + "h"], ranged="v", term=term)


@rule("embedding_dense_backward")
def _embedding_backward(call: OpCall) -> Row:
    ndim = call["indices"].ndim
    batch = "_" * ndim if call["scale_grad_by_freq"] else letters(ndim)
    return Row([batch + "h", batch], ["_h"])


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_PADDING_MASK = 1


@rule(*(f"_scaled_dot_product_{kernel}{part}" for kernel in _KERNELS for part in ("", "_backward")))
def _attention(call: OpCall) -> Row:
    """Over the batch, over heads in whole key-value groups, and over queries where no causal mask ties them down."""
    if call["dropout_p"] or call["query"].ndim != 4:
        raise NoRule
    on_cpu = "for_cpu" in call.op._opname
    query, key = "bhq_" if on_cpu and not call["is_causal"] else "bh__", "bh__"
    labels = dict.fromkeys(("query", "out", "grad_out", "grad_out_"), query) | {"key": key, "value": key}
    if mask := call.get("attn_mask") or call.get("attn_bias"):
        labels["attn_mask"] = labels["attn_bias"] = tail(query, mask.ndim)
    if statistics := call.get("logsumexp"):
        labels["logsumexp"] = query[: statistics.ndim]
    outputs: list[str | None]
    if call.op._opname.endswith("_backward"):
        outputs = [query, key, key, labels.get("attn_bias")][: len(call.outputs)]
    else:
        statistics = call.outputs[1]
        outputs = [query, query[: statistics.ndim] if torch.is_tensor(statistics) else None]
        outputs += [None] * (len(call.outputs) - 2)
    groups = call["key"].shape[1]
    return Row(call.labelled(**labels), outputs, sizes={"h": groups} if groups > 1 else {})


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_layer(call: OpCall) -> Plan:
    """What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run for inference. Over the batch."""
    x, mask = call.specs[0], call["mask"]
    if x.ndim != 3 or not x.numel:
        raise NoRule
    labels = dict.fromkeys(("src", "query", "key", "value"), "b__")
    if mask and (mask.ndim > 2 or call["mask_type"] == _PADDING_MASK):
        labels["mask"] = "b".ljust(mask.ndim, "_")
    likes: list[torch.Tensor | None] = [torch.empty(x.shape, dtype=x.dtype, device="meta")]
    if "query" in call.names:
        heads = [] if call["average_attn_weights"] else [call["num_head"]]
        weights = torch.empty([x.shape[0], *heads, x.shape[1], x.shape[1]], dtype=x.dtype, device="meta")
        likes.append(weights if call["need_weights"] else None)
    outputs = [None if like is None else "b".ljust(like.ndim, "_") for like in likes]
    return plan_row(call, Row(call.labelled(**labels), outputs), likes)
