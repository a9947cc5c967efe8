"""What the planner needs to know of a model and its optimizer, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.optim import pieces
from outgrow.params import Handle, span

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_UNKNOWN_STATE_BYTES = 8.0  # of an optimizer that we cannot ask: two fp32 moments


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One parameter. With a `layout`, `shape` is that of this rank's piece.

    `obstacle` says why it has to stay an ordinary tensor, if it does. `source_dtype` holds its initial values exactly.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    source_dtype: torch.dtype
    device: torch.device
    trains: bool
    state_bytes_per_element: float
    obstacle: str | None
    layout: Layout | None


def named_ties(model: nn.Module) -> dict[nn.Parameter, tuple[str, ...]]:
    """Each parameter once, with all of its names."""
    names: dict[nn.Parameter, tuple[str, ...]] = defaultdict(tuple)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter] += (name,)
    return dict(names)


def check_kinds(model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"og.prepare(): the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InputError(f"og.prepare(): the optimizer is a {type(optimizer).__name__}. Pass an Optimizer, or None.")


def take_inventory(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    layouts: Mapping[str, Layout],
    rank: int,
    file_dtypes: Mapping[str, torch.dtype],
) -> tuple[Entry, ...]:
    ties = named_ties(model)
    if lazy := [names[0] for parameter, names in ties.items() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"og.prepare(): {lazy[0]} has no shape yet. Run one batch through the model first.")
    state_bytes, obstacles = _state_bytes(optimizer), _obstacles(model)

    def piece(parameter: torch.Tensor, name: str) -> torch.Tensor:
        if name not in layouts or parameter in obstacles:
            return parameter
        return torch.empty(layouts[name].box(parameter.shape, rank).shape, device="meta")

    def source_dtype(parameter: torch.Tensor, name: str) -> torch.dtype:
        filed = file_dtypes.get(name, parameter.dtype)
        return filed if parameter.is_meta else torch.promote_types(filed, parameter.dtype)

    return tuple(
        Entry(
            names=names,
            shape=tuple(piece(parameter, names[0]).shape),
            stride=piece(parameter, names[0]).stride() if parameter.layout == torch.strided else (),
            layout=None if parameter in obstacles else layouts.get(names[0]),
            dtype=parameter.dtype,
            source_dtype=source_dtype(parameter, names[0]),
            device=parameter.device,
            trains=optimizer is not None and (parameter.requires_grad or parameter in state_bytes),
            state_bytes_per_element=state_bytes.get(parameter, 0.0) if parameter.requires_grad else 0.0,
            obstacle=obstacles.get(parameter),
        )
        for parameter, names in ties.items()
    )


def _state_bytes(optimizer: torch.optim.Optimizer | None) -> dict[torch.Tensor, float]:
    if optimizer is None:
        return {}
    algorithm, found = pieces.algorithm_for(optimizer), {}
    for group in optimizer.param_groups:
        nbytes = _UNKNOWN_STATE_BYTES
        if algorithm is not None:
            specs = algorithm.state_specs(algorithm.settings(group), pieces.QUANT_BLOCK).values()
            nbytes = sum(spec.numel * spec.dtype.itemsize for spec in specs) / pieces.QUANT_BLOCK
        found.update(dict.fromkeys(group["params"], nbytes))
    return found


def _obstacles(model: nn.Module) -> dict[torch.Tensor, str]:
    found: dict[torch.Tensor, str] = {}
    for parameter in model.parameters():
        if type(parameter) not in (nn.Parameter, Handle):
            found[parameter] = f"is a {type(parameter).__name__}"
        elif parameter.dtype not in _FLOATS or parameter.layout != torch.strided:
            found[parameter] = "is not a dense floating-point tensor"
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            found[module.weight] = "has sparse gradients"
    # A handle is a new tensor, so a view that the model made earlier would go on showing the old values.
    by_storage = defaultdict(list)
    for tensor in set(_held_tensors(model)):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta:
            first, end = (edge * tensor.dtype.itemsize for edge in span(tensor))
            by_storage[tensor.untyped_storage()._cdata].append((first, end, tensor))
    for spans in by_storage.values():
        reach, furthest = 0, spans[0][2]
        for first, end, tensor in sorted(spans, key=lambda item: item[:2]):
            if first < min(reach, end):
                found[tensor] = found[furthest] = "shares memory with another tensor of the model"
            if end > reach:
                reach, furthest = end, tensor
    return found


def _held_tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        for value in vars(module).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, torch.Tensor) and not nn.parameter.is_lazy(item))
