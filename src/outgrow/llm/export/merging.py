"""A base model with its adapter folded in, streamed from the base's own files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import outgrow as og
from outgrow.engine.convert import become
from outgrow.formats import export_model, open_weights
from outgrow.layout import Box
from outgrow.llm.models.hub import weights_folder
from outgrow.llm.models.pretrained import empty_model, load_config

_PIECE_NUMEL = 1 << 20


def export_merged(adapted: Any, base: str, path: Path, dtype: torch.dtype) -> None:
    """Every rank calls this, and the first writes. Sums are made in fp32, whatever the precision of training."""
    layers = {name: layer for name, layer in adapted.get_base_model().named_modules() if hasattr(layer, "lora_A")}
    factors = og.state_dict(adapted, [name for name, p in adapted.named_parameters() if p.requires_grad])
    if og.rank() != 0:
        return
    model = empty_model(base, load_config(base))
    model.generation_config = adapted.get_base_model().generation_config
    with open_weights(weights_folder(base)) as weights:
        readers = weights.bind(model)
        for parameter in model.parameters():
            become(parameter, torch.zeros(()).expand(parameter.shape))  # a shape without memory
        names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}

        def rows(tensor: Tensor) -> Iterator[Tensor]:
            name = names[id(tensor)]
            if name not in readers:
                yield tensor
                return
            layer = layers.get(owner := name.removesuffix(".weight"))
            for box in _row_boxes(tuple(tensor.shape)):
                readers[name](box, piece := torch.empty(box.shape, dtype=tensor.dtype))
                if layer is not None:
                    a, b = (factors[f"base_model.model.{owner}.lora_{part}.default.weight"] for part in "AB")
                    left, right = (a.T, b.T) if layer.fan_in_fan_out else (b, a)
                    piece.addmm_(left[box.slices()[0]], right, alpha=layer.scaling["default"])
                yield piece

        export_model(model, path, dtype, rows)


def _row_boxes(shape: tuple[int, ...]) -> Iterator[Box]:
    if not shape:
        yield Box.whole(shape)
        return
    step = max(1, _PIECE_NUMEL // max(1, Box.whole(shape[1:]).numel))
    for first in range(0, shape[0], step):
        yield Box((first, *(0 for _ in shape[1:])), (min(step, shape[0] - first), *shape[1:]))
