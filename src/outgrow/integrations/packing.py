"""Which models give the same numbers for a packed row (`fused/forest.py`) as for its sequences, and that row's targets.

Tokens must meet only in our attention, and know their place only from `position_ids`. An empty model cannot show that,
so the families are listed, and a test holds each of them against plain transformers. Any other model gets padded rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outgrow.fused.forest import Forest, on_device
from outgrow.fused.loss import IGNORED
from outgrow.integrations.attention import has_tiled_attention

FAMILIES = frozenset(
    """
    apertus arcee cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma2 gemma3_text
    gemma4_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite granitemoe helium hunyuan_v1_dense llama
    minimax_m2 ministral ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3
    qwen3_moe seed_oss smollm3 stablelm starcoder2
    """.split()  # noqa: SIM905
)
# These take a model of `FAMILIES` for the text, and add only towers.
WITH_TOWERS = frozenset(["gemma3", "gemma4", "idefics3", "mistral3", "smolvlm"])
TENSOR_PARALLEL = "attention is tensor-parallel"
_ATTENTION_LAYERS = frozenset(["full_attention", "sliding_attention"])
_NOISES = ("dropout", "layerdrop", "jitter")


def obstacle_to_packing(model: Any) -> str | None:
    """Why packed rows could give other numbers than padded ones, even in evaluation. None if they cannot."""
    config = model.config.get_text_config()
    if not _ATTENTION_LAYERS.issuperset(getattr(config, "layer_types", None) or ()):
        return "some layers have a running state, or an attention of their own"
    if config.model_type not in FAMILIES or model.config.model_type not in {config.model_type, *WITH_TOWERS}:
        return f"{model.config.model_type} models are not known to allow it"
    if not has_tiled_attention(config):
        return "the model runs its own attention"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    if getattr(config, "output_router_logits", False):
        return "the loss that balances the experts counts every token"
    rope_types = str([getattr(module, "rope_type", None) for module in model.modules()])
    if "dynamic" in rope_types or "longrope" in rope_types:
        return "the rotary embedding depends on the longest sequence of a micro-batch"
    return None


def has_dropout(model: nn.Module) -> bool:
    """Whether the model draws random numbers in training mode, which rows that share tokens would share too."""
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            return True
        rates = (value for name, value in vars(module).items() if any(noise in name for noise in _NOISES))
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


class PackedTargets:
    """What a forest predicts. Where sequences have the same label after the same tokens, they share one target.

    `counts` has the number of sequences of each target.
    """

    def __init__(self, forest: Forest, labels: Sequence[list[int]]) -> None:
        """Takes the unshifted labels of each of the forest's sequences."""
        places = np.concatenate([path[:-1] for path in forest.paths])
        shifted = np.concatenate([np.array(row[1:], dtype=np.int64) for row in labels])
        counted = shifted != IGNORED
        pairs = shifted[counted] * len(forest) + places[counted]
        distinct, self._uses, self.counts = np.unique(pairs, return_inverse=True, return_counts=True)
        self._labels, self._places = np.divmod(distinct, len(forest))
        self._sequences = len(labels)
        self._owners = np.repeat(np.arange(len(labels)), [len(row) - 1 for row in labels])[counted]

    def select(self, by_token: Tensor) -> tuple[Tensor, Tensor]:
        """For each target, the row of `by_token` that predicts it, and its label."""
        return by_token.index_select(0, on_device(self._places, by_token.device)), torch.from_numpy(self._labels)

    def losses(self, logits: Tensor) -> Tensor:
        """Each target's cross-entropy, from the logits of all tokens."""
        places, labels = (on_device(each, logits.device) for each in (self._places, self._labels))
        return -logits.log_softmax(-1, torch.float32)[places, labels]

    def mean(self, losses: Tensor) -> Tensor:
        """Of the targets' losses, with each counted once for each of its sequences."""
        return (losses * on_device(self.counts, losses.device)).sum() / len(self._uses)

    def sums(self, losses: Tensor) -> Tensor:
        """Of the targets' losses, for each sequence."""
        lengths = np.bincount(self._owners, minlength=self._sequences)
        table = np.full((self._sequences, lengths.max()), len(losses))  # the place of the zero that is added below
        table[np.arange(table.shape[1]) < lengths[:, None]] = self._uses
        used = F.pad(losses, (0, 1)).index_select(0, on_device(table.ravel(), losses.device))
        return used.view(table.shape).sum(1)
