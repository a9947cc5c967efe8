"""What the planner needs to know of a model and its optimizers, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from outgrow.errors import InputError
from outgrow.layout import Grid, Layout
from outgrow.optim import pieces
from outgrow.parallel import TensorParallel, choose_layouts
from outgrow.params import BlockCodec, Handle, span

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
    trains: bool
    state_bytes_per_element: float
    obstacle: str | None
    layout: Layout | None
    codec: BlockCodec | None = None
    quantized: bool = False  # by the option `quantize`, and not in its file
    in_place: bool = False


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """A model and its optimizers, as one rank holds them."""

    entries: tuple[Entry, ...]
    rank: int
    optimizers: tuple[str, ...]  # their class names
    fused_step: bool  # whether our kernels run every update, which ranks can then divide
    summing_layers: tuple[str, ...]  # tensor-parallel layers whose output is a sum over ranks

    def difference(self, now: Inventory) -> str | None:
        """The first thing that has changed, in words."""
        if self.optimizers != now.optimizers:
            return f"it had the optimizers {list(self.optimizers)}, and these are {list(now.optimizers)}"
        for before, after in zip(self.entries, now.entries, strict=False):
            for field in fields(Entry):
                old = getattr(before, field.name)
                new = getattr(after, field.name)
                if old != new:
                    return f"{after.names[0]} had {field.name}={old}, and now has {new}"
        if len(self.entries) != len(now.entries):
            return f"it had {len(self.entries)} parameters, and this has {len(now.entries)}"
        return None


def named_ties(model: nn.Module) -> dict[nn.Parameter, tuple[str, ...]]:
    """Each parameter once, with all of its names."""
    names: dict[nn.Parameter, tuple[str, ...]] = defaultdict(tuple)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter] += (name,)
    return dict(names)


def check_kinds(model: object, optimizers: Sequence[object]) -> None:
    """Refuses arguments that are not a module and optimizers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"og.prepare(): the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise InputError(f"og.prepare(): the optimizer is a {kind}. Pass an Optimizer, a list of them, or None.")


def take_inventory(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    mesh: Grid,
    tensor_parallel: TensorParallel,
    rank: int,
    file_dtypes: Mapping[str, torch.dtype],
) -> Inventory:
    """Lists what `rank` of `mesh` holds. `file_dtypes` are those of the weights that will be read from a file."""
    ties = named_ties(model)
    if lazy := [names[0] for parameter, names in ties.items() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"og.prepare(): {lazy[0]} has no shape yet. Run one batch through the model first.")
    layouts, summing = choose_layouts(model, mesh, tensor_parallel)  # type: ignore[arg-type]
    obstacles = _obstacles(model)
    state_bytes: dict[torch.Tensor, float] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            state_bytes |= dict.fromkeys(group["params"], _state_bytes(optimizer, group))

    entries = []
    for parameter, names in ties.items():
        layout = None if parameter in obstacles else layouts.get(names[0])
        piece: torch.Tensor = parameter
        if layout is not None:
            piece = torch.empty(layout.box(parameter.shape, rank).shape, device="meta")
        source_dtype = file_dtypes.get(names[0], parameter.dtype)
        if not parameter.is_meta:
            source_dtype = torch.promote_types(source_dtype, parameter.dtype)
        entry = Entry(
            names=names,
            shape=tuple(piece.shape),
            stride=piece.stride() if parameter.layout == torch.strided else (),
            layout=layout,
            dtype=parameter.dtype,
            source_dtype=source_dtype,
            trains=bool(optimizers) and (parameter.requires_grad or parameter in state_bytes),
            state_bytes_per_element=state_bytes.get(parameter, 0.0) if parameter.requires_grad else 0.0,
            obstacle=obstacles.get(parameter),
        )
        entries.append(entry)
    return Inventory(
        entries=tuple(entries),
        rank=rank,
        optimizers=tuple(type(optimizer).__name__ for optimizer in optimizers),
        fused_step=bool(optimizers) and all(pieces.algorithm_for(optimizer) is not None for optimizer in optimizers),
        summing_layers=tuple(name for name, module in model.named_modules() if module in summing),
    )


def _state_bytes(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """The optimizer's state for one element of a parameter in `group`."""
    if (algorithm := pieces.algorithm_for(optimizer)) is not None:
        specs = algorithm.state_specs(algorithm.settings(group), pieces.QUANT_BLOCK).values()
        return sum(spec.numel * spec.dtype.itemsize for spec in specs) / pieces.QUANT_BLOCK
    # PyTorch's own are asked by a step on a small matrix. Others' code may do anything, such as wait for another rank.
    if not type(optimizer).__module__.startswith("torch.optim"):
        return _UNKNOWN_STATE_BYTES
    matrix = torch.ones(32, 32, device="cpu", dtype=torch.float32)
    matrix.grad = torch.ones_like(matrix)
    try:
        twin = type(optimizer)([group | {"params": [matrix]}])  # type: ignore[call-arg]
        twin.step()
    except (AssertionError, RuntimeError, TypeError, ValueError):  # it wants a closure, a GPU or sparse gradients
        return _UNKNOWN_STATE_BYTES
    state = [value for value in twin.state[matrix].values() if torch.is_tensor(value) and value.ndim]
    return sum(value.nbytes for value in state) / matrix.numel()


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
