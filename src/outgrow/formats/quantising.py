"""The option `quantize`: which weights it takes, and what it makes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from outgrow.formats.int8 import to_int8
from outgrow.formats.nf4 import to_nf4
from outgrow.formats.quantised import QuantisedTensor
from outgrow.formats.tensors import LazyTensor

QUANTISERS = {"nf4": to_nf4, "int8": to_int8}


def quantise(source: LazyTensor, quantize: str | None, *, transposed: bool = False) -> LazyTensor:
    """The source as that option leaves it, unless it is quantised already. Nothing is read until the result is."""
    if quantize is None or isinstance(source, QuantisedTensor):
        return source
    if transposed:
        return QUANTISERS[quantize](source.transpose(0, 1)).transpose(0, 1)
    return QUANTISERS[quantize](source)


def with_quantised(
    sources: Mapping[str, LazyTensor], model: nn.Module, names: Iterable[str], quantize: str | None
) -> dict[str, LazyTensor]:
    """The sources of the model's tensors, with those of `names` quantised. Tied weights still share one."""
    made: dict[int, LazyTensor] = {}
    result = dict(sources)
    for name in sources.keys() & set(names):
        source = quantise(sources[name], quantize, transposed=stores_transposed(model, name))
        result[name] = made.setdefault(id(sources[name]), source)
    return result


def quantisable_weights(model: nn.Module, quantize: str | None = None) -> dict[str, bool]:
    """The weights of linear layers and experts, but not of the output layer, an adapter or anything tied.

    "int8" also takes a language model's output layer, under all names of its weight. With each name is whether its
    layer `stores_transposed`.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    spared = {id(parameter) for layer in _output_layers(model) for parameter in layer.parameters()}
    found = {}
    for name, parameter in model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        transposed = stores_transposed(model, name)
        # As in transformers, a subclass of Linear is left alone.
        linear = (type(layer) is nn.Linear or transposed) and attribute == "weight"
        experts = parameter.dim() == 3 and "expert" in f"{owner} {type(layer).__name__}".lower()
        own = "lora_" not in name and ".modules_to_save." not in name
        free = uses[id(parameter)] == 1 and id(parameter) not in spared
        if (linear or experts) and own and free and parameter.numel():
            found[name] = transposed
    return found | (_vocabulary_weights(model) if quantize == "int8" else {})


def _vocabulary_weights(model: nn.Module) -> dict[str, bool]:
    """The weight of `get_output_embeddings()`, with or without an adapter, and of any embedding that is tied to it."""
    owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]
    heads = (owner.get_output_embeddings() for owner in owners)
    layers = (getattr(head, "base_layer", head) for head in heads)
    weights = {id(layer.weight) for layer in layers if type(layer) is nn.Linear and layer.weight.numel()}
    return {name: False for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in weights}


def _output_layers(model: nn.Module) -> list[nn.Module]:
    layers: list[Any] = [module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            layers.append(module.get_output_embeddings())  # type: ignore[operator]
        if getattr(module, "base_model", module) is not module and hasattr(type(module), "base_model_prefix"):
            layers += list(module.children())[-1:]  # the head of a classifier, unless the body comes last
            layers = [layer for layer in layers if layer is not module.base_model]
    return [layer for layer in layers if layer is not None]


def stores_transposed(model: nn.Module, name: str) -> bool:
    """Whether the weight is of GPT-2's `Conv1D`, which bitsandbytes quantises as the linear layer that it is."""
    owner = model.get_submodule(name.rpartition(".")[0])
    return type(owner).__name__ == "Conv1D" and hasattr(owner, "nf")
