"""How many sequences a micro-batch may hold, from the empty model's sizes and what the budget leaves."""

from dataclasses import dataclass
from typing import Any

from outgrow.memory import MIB

# With less than this to prefetch into, the store waits for the disk, which costs more than a smaller micro-batch.
_PREFETCH_BYTES = 150 * MIB
# The chunked loss's buffers, the operators' per-thread scratch, and the allocator's slack.
_SCRATCH_BYTES = 48 * MIB
# Beyond this, a micro-batch only takes cache from the weights: matrix products are at full speed.
_MOST_USEFUL_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Activations:
    """Bytes for one sequence of the longest length, counted in fp32, to which 16-bit operators may widen."""

    width: int
    live_bytes: int
    """Alive at one moment of the forward or backward pass. These must be in memory."""
    saved_bytes: int
    """Kept for the backward pass. These may be on disk."""
    fixed_bytes: int = _SCRATCH_BYTES
    """Alive at one moment however many sequences there are."""

    def memory_bytes(self, rows: int) -> int:
        return self.fixed_bytes + rows * self.live_bytes

    def rows_within(self, room_bytes: int, batch_size: int) -> int:
        """The rows of the fewest equal micro-batches that leave room to prefetch; one if none does."""
        by_memory = (room_bytes - _PREFETCH_BYTES - self.fixed_bytes) // self.live_bytes
        most = max(1, min(by_memory, _MOST_USEFUL_TOKENS // self.width, batch_size))
        return -(-batch_size // -(-batch_size // most))


def estimate_activations(model: Any, width: int, *, full_logits: bool) -> Activations:
    config = model.config.get_text_config()

    def size(*names: str, default: int = 0) -> int:
        for value in (getattr(config, name, None) for name in names):
            if isinstance(value := max(value) if isinstance(value, list) and value else value, int) and value > 0:
                return value
        return default

    hidden = size("hidden_size", "n_embd", "d_model", default=1024)
    heads = size("num_attention_heads", "n_head", default=1)
    attention = max(hidden, heads * size("head_dim"))
    inner = size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    if experts := size("num_experts_per_tok"):
        routed = experts * (size("moe_intermediate_size", default=inner) + hidden)
        inner = max(inner, routed + size("shared_expert_intermediate_size"))
    # The fused attention kernel never holds a head's scores, but it is not used for dropout on a CPU.
    dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    scores = width * (heads if dropout or config._attn_implementation == "eager" else 1)
    logits = config.vocab_size if full_logits else 0
    # Measured at the peak of backward: about 4 of the inner width, 4 of the scores and 3.5 of the logits.
    live = 7 * inner + 5 * hidden + 3 * attention + 5 * scores + 4 * logits
    layer = 6 * inner + 8 * hidden + 6 * attention + 3 * scores
    saved = size("num_hidden_layers", "n_layer", default=1) * layer + 2 * logits
    # Only matrices are used slab by slab. A stack of experts is fetched whole, and so is its gradient.
    stack = max((parameter.numel() for parameter in model.parameters() if parameter.ndim > 2), default=0)
    return Activations(
        width=width,
        live_bytes=4 * width * live,
        saved_bytes=4 * width * saved,
        fixed_bytes=_SCRATCH_BYTES + 4 * 3 * stack,
    )
