"""A model's weights and gradients as plain tensors, wherever they are kept."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from outgrow.checkpoint import export_model
from outgrow.errors import InputError
from outgrow.training.handles import HALF, Handle, whole_source
from outgrow.training.options import DTYPES


def state_dict(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
    """Copies of the weights (their fp32 masters) and buffers, whole and on the CPU. Tied names share one."""
    return _copies(_select("state_dict", model.state_dict(keep_vars=True), names))


def gradients(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
    """Copies of the gradients that the next step would use, before clipping. Parameters without one are left out."""
    parameters = _select("gradients", dict(model.named_parameters(remove_duplicate=names is None)), names)
    return _copies({name: p.grad for name, p in parameters.items() if p.grad is not None})


def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Streams the weights to safetensors. A Hugging Face or PEFT model gives a folder that `from_pretrained` opens."""
    export_model(model, path, DTYPES.get(dtype, dtype), _rows)  # type: ignore[arg-type]


def _select(call: str, everything: Mapping[str, Any], names: Iterable[str] | None) -> dict[str, Any]:
    wanted = list(everything if names is None else [names] if isinstance(names, str) else names)
    if unknown := [name for name in wanted if name not in everything]:
        raise InputError(f"og.{call}(): the model has no {unknown[0]!r}. Its names begin {list(everything)[:3]}.")
    return {name: everything[name] for name in wanted}


def _copies(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor)}
    sources = [source.exact for tensor in distinct.values() if (source := whole_source(tensor)) is not None]
    if sources:
        nbytes = sum(source.geometry.numel * max(source.dtype.itemsize, 4) for source in sources)
        sources[0].store.make_room(nbytes, f"Copying {len(sources)} whole tensors out of the store")
    copies = {key: _copy(tensor) for key, tensor in distinct.items()}
    return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if (source := whole_source(tensor)) is None:
        return tensor.detach().to("cpu", copy=True)
    dtype = torch.float32 if source.dtype in HALF else source.dtype
    whole = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    for box, piece in zip(source.geometry.boxes, _rows(tensor), strict=True):
        whole[box.slices()] = piece
    return whole


def _rows(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if (source := whole_source(tensor)) is None:
        yield (tensor.fetched() if isinstance(tensor, Handle) else tensor.detach()).cpu()
        return
    for index in range(len(source.geometry)):
        yield source.geometry.shaped(index, source.exact.read(index)).cpu()
