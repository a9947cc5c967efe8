"""Finds out whether a base model was ever trained to write a token.

Base models reserve tokens for chat templates. Those that pretraining never saw all got the same gradients in the output
layer, so their rows are nearly equal. While that layer is frozen, none of them can outscore the others.
"""

from typing import Any

import torch

from outgrow.formats.tensors import cut, read_box
from outgrow.formats.weights import PretrainedWeights
from outgrow.layout import Box

_PIECE_NUMEL = 1 << 20
_TWIN_DISTANCE = 0.05  # as a share of the median distance from the token's row to the others


def count_twins(model: Any, weights: PretrainedWeights, token: int) -> int:
    """How many other tokens a frozen output layer cannot tell from `token`. 0 if any part of that layer trains."""
    layer = model.get_output_embeddings()
    if layer is None or any(parameter.requires_grad for parameter in layer.parameters()):
        return 0
    key = next(name for name, parameter in model.named_parameters() if parameter is layer.weight)
    stored = weights.sources(model)[key]
    width = stored.shape[1]
    own = read_box(stored, Box((token, 0), (1, width)), torch.float32)
    pieces = cut(Box.whole(stored.shape), max(_PIECE_NUMEL, width))
    distances = torch.cat([read_box(stored, box, torch.float32).sub_(own).norm(dim=1) for box in pieces])
    return int((distances <= _TWIN_DISTANCE * distances.median()).sum()) - 1
