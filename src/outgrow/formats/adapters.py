"""What a LoRA adapter does to its base's weights: as plain data, which a checkpoint can hold, and as a stream.

A term changes one weight, and names its tensors by their keys in the state dict. docs/checkpoints.md lists the kinds.
Sums are made in fp64, so that no choice of kernel or of box shows in the result.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, TensorSource, cut, read_box
from outgrow.layout import Box

Term = dict[str, Any]


def terms_of(model: Any, keys: Mapping[int, str]) -> dict[str, list[Term]] | None:
    """The terms of a PEFT model's active adapters, by the key that they change. None if no weights can stand for them.

    `keys` has the key of each tensor, by its id.
    """
    names = {module: name for name, module in model.named_modules()}
    terms: dict[str, list[Term]] = defaultdict(list)
    for layer in names:
        if hasattr(layer, "trainable_tokens_delta"):
            for adapter in set(layer.active_adapters) & set(layer.trainable_tokens_delta):
                rows = {
                    "rows": list(layer.token_indices[adapter]),
                    "b": keys[id(layer.trainable_tokens_delta[adapter])],
                }
                terms[f"{names[layer.base_layer]}.weight"].append(rows)
        elif hasattr(layer, "lora_A"):
            base = layer.get_base_layer()
            for adapter in (adapter for adapter in layer.active_adapters if adapter in layer.scaling):
                changes = _layer_terms(layer, adapter, keys)
                if changes is None:
                    return None
                for attribute, term in changes.items():
                    terms[f"{names[base]}.{attribute}"].append(term)
    # DoRA's norm is that of the base's weight with its own adapter alone.
    if any(len(each) > 1 and any("magnitude" in term for term in each) for each in terms.values()):
        return None
    return dict(terms)


def _layer_terms(layer: Any, adapter: str, keys: Mapping[int, str]) -> dict[str, Term] | None:
    """One adapter's terms for the attributes of one layer."""
    base = layer.get_base_layer()
    attribute = getattr(layer, "parameter_name", "weight")
    weight = getattr(base, attribute, None)
    is_dora = adapter in layer.lora_magnitude_vector
    is_variant = adapter in getattr(layer, "lora_variant", {})
    experts = getattr(layer, "num_experts", 1)
    if layer.merged or weight is None or weight.dim() != (3 if experts > 1 else 2) or (is_variant and not is_dora):
        return None
    embedding = adapter in layer.lora_embedding_A
    a = layer.lora_embedding_A[adapter] if embedding else layer.lora_A[adapter].weight
    b = layer.lora_embedding_B[adapter] if embedding else layer.lora_B[adapter].weight
    scale = float(layer.scaling[adapter])
    term = {"a": keys[id(a)], "b": keys[id(b)], "scale": scale, "transposed": embedding or bool(layer.fan_in_fan_out)}
    if experts > 1:  # Earlier versions of peft take every stack for (experts, inputs, outputs).
        term |= {"experts": experts, "transposed": not getattr(layer, "_did_swap_in_out_features", False)}
    if is_dora:
        term["magnitude"] = keys[id(layer.lora_magnitude_vector[adapter].weight)]
    if embedding or (bias := layer.lora_B[adapter].bias) is None:
        return {attribute: term}
    if getattr(base, "bias", None) is None:
        return None
    return {attribute: term, "bias": {"b": keys[id(bias)], "scale": scale}}


def with_terms(tensors: Mapping[str, TensorSource], terms: Mapping[str, Sequence[Term]]) -> dict[str, TensorSource]:
    """The tensors with their terms applied. Raises ValueError, TypeError or KeyError for terms that do not fit."""

    @functools.lru_cache(maxsize=4)  # those of the weight that is being read
    def factor(key: str) -> Tensor:
        return read_box(tensors[key], dtype=torch.float64)

    changed = dict(tensors)
    for key, each in terms.items():
        for term in each:
            weight = changed[key]
            if "a" in term:
                _check_factors(weight.shape, tensors[term["a"]].shape, tensors[term["b"]].shape, term)
                changed[key] = _changed(weight, functools.partial(_add_product, term, factor))
            else:
                changed[key] = _changed(weight, functools.partial(_set_rows if "rows" in term else _add, term, factor))
            if "magnitude" in term:
                changed[key] = _with_magnitude(changed[key], tensors[term["magnitude"]], term["transposed"])
    return changed


def _changed(weight: TensorSource, change: Callable[[Box, Tensor], None]) -> LazyTensor:
    def fill(box: Box, out: Tensor) -> None:
        values = read_box(weight, box, torch.float64)
        change(box, values)
        out.copy_(values)

    return LazyTensor(weight.shape, torch.promote_types(weight.dtype, torch.float32), fill)


def _check_factors(weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...], term: Term) -> None:
    rank, inputs = a
    outputs, inner = b
    matrix = (inputs, outputs) if term["transposed"] else (outputs, inputs)
    stack = (term["experts"],) if "experts" in term else ()
    if rank != inner or weight != (*stack, *matrix):
        raise ValueError(f"factors of shapes {a} and {b} do not fit a weight of shape {weight}")


def _add_product(term: Term, factor: Callable[[str], Tensor], box: Box, values: Tensor) -> None:
    experts = term.get("experts", 1)
    *_, rows, columns = box.slices()
    first = box.start[0] if "experts" in term else 0
    for expert, matrix in enumerate(values.view(-1, *box.shape[-2:]), first):
        # peft keeps an expert's rows of `a` together, and interleaves the experts' columns of `b`.
        down = factor(term["a"]).unflatten(0, (experts, -1))[expert]
        up = factor(term["b"])[:, expert::experts]
        left, right = (down.T, up.T) if term["transposed"] else (up, down)
        matrix.addmm_(left[rows], right[:, columns], alpha=float(term["scale"]))


def _add(term: Term, factor: Callable[[str], Tensor], box: Box, values: Tensor) -> None:
    values.add_(factor(term["b"])[box.slices()], alpha=float(term["scale"]))


def _set_rows(term: Term, factor: Callable[[str], Tensor], box: Box, values: Tensor) -> None:
    rows, columns = box.slices()
    for at, row in enumerate(term["rows"]):
        if rows.start <= row < rows.stop:
            values[row - rows.start] = factor(term["b"])[at, columns]


def _with_magnitude(weight: TensorSource, magnitude: TensorSource, transposed: bool) -> LazyTensor:
    """DoRA: each output's weights are scaled to a given length. Their norms take a pass of their own."""
    inputs, outputs = (0, 1) if transposed else (1, 0)

    @functools.cache
    def scales() -> Tensor:
        squares = torch.zeros(weight.shape[outputs], dtype=torch.float64, device="cpu")
        for box in cut(Box.whole(weight.shape), SCRATCH_BYTES // 8):
            squares[box.slices()[outputs]] += read_box(weight, box, torch.float64).square_().sum(inputs)
        return read_box(magnitude, dtype=torch.float64) / squares.sqrt()

    def scale(box: Box, values: Tensor) -> None:
        values.mul_(scales()[box.slices()[outputs]].unsqueeze(inputs))

    return _changed(weight, scale)
