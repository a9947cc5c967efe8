"""What one token costs a rank, in memory and in arithmetic, read from an empty model."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from outgrow.memory import MIB
from outgrow.planning.options import DTYPES
from outgrow.planning.plans import Plan

# The chunked loss's buffers, the operators' per-thread scratch, and the allocator's slack.
_SCRATCH_BYTES = 48 * MIB


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Of the sequences, in tokens."""

    longest: int
    mean: float


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All but `fixed_bytes` are for one token."""

    lengths: Lengths
    familiar: bool
    """Whether the layers are of the usual kind, attention and a gated MLP, so that these figures can be relied on."""
    layers: int
    hidden_bytes: int
    """What one layer hands to the next."""
    fixed_bytes: int
    """Alive at one moment however many tokens there are."""
    live_bytes: int
    """Alive at one moment of the forward or backward pass. These must be in memory."""
    layer_bytes: int
    """What one layer saves for the backward pass."""
    spilled_layer_bytes: int
    """The same once the store evicts: it then drops what one cheap operator can make again."""
    logits_bytes: int
    """Saved too, where the loss cannot be computed in chunks."""
    forward_flops: float
    backward_flops: float
    head_flops: float
    """Of one product with the output layer. The two above are without it."""
    head_products: tuple[int, int]
    """Forward and backward."""
    attention_flops: float
    """Forward, for all layers."""


def read_workload(model: Any, plan: Plan, lengths: Lengths, *, tp_size: int, chunked: bool) -> Workload:
    config = model.config.get_text_config()

    def size(*names: str, default: int = 0) -> int:
        for value in (getattr(config, name, None) for name in names):
            if isinstance(value := max(value) if isinstance(value, list) and value else value, int) and value > 0:
                return value
        return default

    layers = size("num_hidden_layers", "n_layer", default=1)
    hidden = size("hidden_size", "n_embd", "d_model", default=1024)
    heads = size("num_attention_heads", "n_head", default=1)
    queries = heads * size("head_dim", default=-(-hidden // heads)) // tp_size
    keys = queries * size("num_key_value_heads", default=heads) // heads
    inner = size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden) // tp_size
    gated = any("gate" in name.rpartition(".")[2] for name, _ in model.named_modules())
    if chosen := size("num_experts_per_tok"):
        routed = chosen * (size("moe_intermediate_size", "intermediate_size", default=inner) + hidden)
        inner = max(inner, routed + size("shared_expert_intermediate_size"))
    # The fused attention kernel never holds a head's scores, but it is not used for dropout on a CPU.
    dropout = plan.device.type == "cpu" and any(getattr(config, n, 0) for n in ("attention_dropout", "attn_pdrop"))
    scores = lengths.longest * heads // tp_size if dropout or config._attn_implementation == "eager" else 0
    mask = lengths.longest if 0 < size("sliding_window") <= lengths.longest else 0
    logits = 0 if chunked else size("vocab_size")

    attention = 2 * queries + 2 * keys + 3 * scores + mask
    # State-space and linear-attention layers have a convolution, and save far more than their sizes say.
    familiar = gated and not chosen and heads > 1 and not any(isinstance(m, nn.Conv1d) for m in model.modules())
    fused = familiar and plan.device.type == "cpu" and plan.precision == "fp32" and tp_size == 1
    if fused:
        live, kept, spilled = 4 * inner + 6 * hidden, 3 * inner + 4 * hidden, 2 * inner + 2 * hidden
    elif familiar:
        live, kept, spilled = 7 * inner + 6 * hidden, 4 * inner + 8 * hidden, 2 * inner + 6 * hidden
    else:
        live, kept, spilled = 7 * inner + 6 * hidden, 6 * inner + 8 * hidden, 6 * inner + 8 * hidden
    if not all(placement.trains for placement in plan.placements):
        live += 2 * inner  # an adapter's output, and its sum with the layer's
    itemsize = DTYPES[plan.precision].itemsize
    # On a CPU, 16-bit operators may widen their operands.
    live_itemsize = 4 if plan.device.type == "cpu" else itemsize
    # Only matrices are used slab by slab. A stack of experts is fetched whole, and so is its gradient.
    stack = max((parameter.numel() for parameter in model.parameters() if parameter.ndim > 2), default=0)

    active = chosen / size("num_local_experts", "num_experts", "n_routed_experts", default=chosen) if chosen else 1
    forward, backward, head, head_trains = _products(model, plan, active)
    return Workload(
        lengths=lengths,
        familiar=familiar,
        layers=layers,
        hidden_bytes=itemsize * hidden,
        fixed_bytes=_SCRATCH_BYTES + 4 * 3 * stack,
        live_bytes=live_itemsize * (live + 2 * queries + mask) + 4 * (5 * scores + 4 * logits),
        layer_bytes=itemsize * (kept + attention),
        spilled_layer_bytes=itemsize * (spilled + attention),
        logits_bytes=4 * 2 * logits,
        forward_flops=forward,
        backward_flops=backward,
        head_flops=head,
        # The chunked loss finds the hidden states' gradient on its way forward, and the logits anew for the weight's.
        head_products=(2, 2 * head_trains) if chunked else (1, 1 + head_trains),
        # Two products, each with half of the sequence on average.
        attention_flops=2 * layers * queries * lengths.mean,
    )


def _products(model: Any, plan: Plan, active_experts: float) -> tuple[float, float, float, bool]:
    """The operations of the body's two passes and of one product with the output layer, and whether that trains."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    output = set(model.get_output_embeddings().parameters())
    forward = backward = head = 0.0
    head_trains = False
    for parameter, placement in zip(model.parameters(), plan.placements, strict=True):
        if parameter.ndim < 2:
            continue
        flops = 2.0 * math.prod(
            placement.geometry.shape if placement.layout and placement.geometry else parameter.shape
        )
        if parameter in output:
            head, head_trains = head + flops, head_trains or parameter.requires_grad
        elif parameter not in tables:
            flops *= active_experts if ".experts." in placement.name else 1
            forward, backward = forward + flops, backward + flops * (1 + parameter.requires_grad)
    return forward, backward, head, head_trains
