"""What a checkpoint records of its model's folder, so that it can be exported without the model."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.formats import huggingface


def description_of(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Keys of `state`, and the contents of small files. A folder that cannot be described is None."""
    parameters = set(map(id, model.parameters()))
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    keys = {id(tensor): key for key, tensor in tensors.items()}
    found = {"parameters": [key for key, tensor in tensors.items() if id(tensor) in parameters]}
    folders = dict[str, Any].fromkeys(("own", "merged"))
    for name, describe in (("own", _folder), ("merged", _merged)):
        try:
            folders[name] = describe(model, tensors, keys)
        except Exception:  # in another library's code, as a rule, and never worth the checkpoint
            continue
    return found | folders


def _folder(model: nn.Module, state: Mapping[str, Tensor], keys: Mapping[int, str]) -> dict[str, Any]:
    # Left to itself, PEFT would ask the hub about the base model at each save.
    weights = huggingface.tensors_by_file(model, state, save_embedding_layers=False)
    files = {}
    if huggingface.is_peft(model) or huggingface.is_transformers(model):
        with tempfile.TemporaryDirectory() as name:
            huggingface.save_descriptions(model, folder := Path(name), torch.float32)
            written = (path for path in folder.rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in written}
    named = {file: {name: keys[id(tensor)] for name, tensor in tensors.items()} for file, tensors in weights.items()}
    return {"files": files, "weights": named, "products": {}}


def _merged(model: Any, state: Mapping[str, Tensor], keys: Mapping[int, str]) -> dict[str, Any] | None:
    """The base model, if all that its adapters do is to add products of two factors to its weights."""
    if not huggingface.is_peft(model) or any(config.peft_type != "LORA" for config in model.peft_config.values()):
        return None
    base, products, factors = model.get_base_model(), dict[str, list[Any]](), set[int]()
    uses = [id(parameter) for _, parameter in base.named_parameters(remove_duplicate=False)]
    for layer in (module for module in base.modules() if hasattr(module, "lora_A")):
        weight = layer.get_base_layer().weight
        if layer.merged or getattr(layer, "lora_variant", None) or weight.dim() != 2 or uses.count(id(weight)) > 1:
            return None
        for adapter in layer.scaling:
            embedding = adapter in layer.lora_embedding_A
            a, b = (
                (layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter])
                if embedding
                else (layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
            )
            factors |= {id(a), id(b)}
            if adapter in layer.active_adapters:
                product = {"a": keys[id(a)], "b": keys[id(b)], "scale": float(layer.scaling[adapter])}
                transposed = embedding or bool(layer.fan_in_fan_out)
                products.setdefault(keys[id(weight)], []).append(product | {"transposed": transposed})
    active = tuple(f".modules_to_save.{adapter}." for adapter in model.active_adapters)
    kept = {key: tensor for key, tensor in state.items() if id(tensor) not in factors}
    plain = {huggingface.base_name(key): tensor for key, tensor in kept.items() if ".modules_to_save." not in key}
    copies = {huggingface.base_name(key): t for key, t in kept.items() if any(part in key for part in active)}
    # A trained copy of one of two tied weights unties them, which the base model's config would undo.
    if any("lora_" in key or "token_adapter" in key for key in kept) or any(
        uses.count(id(plain[n])) > 1 for n in copies
    ):
        return None
    return _folder(base, plain | copies, keys) | {"products": products}
