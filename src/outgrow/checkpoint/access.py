"""A model's weights and gradients as plain tensors, wherever they are kept."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.engine import engine_of, whole_copy
from outgrow.engine.exporting import write_from
from outgrow.errors import InputError
from outgrow.formats.export import export_model
from outgrow.parallel import exact_source
from outgrow.planning.options import DTYPES


def state_dict(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Copies of the weights (their fp32 masters) and buffers, whole and on the CPU. Every rank must call it."""
    copies = _copies(_select("state_dict", model.state_dict(keep_vars=True), names))
    if (engine := engine_of(model)) is not None:
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        engine.group.broadcast([copies[name] for name in copies if name in buffers], "og.state_dict()")
    return copies


def gradients(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Copies of the gradients that the next step would use, before clipping, where there are any. On every rank."""
    parameters = _select("gradients", dict(model.named_parameters(remove_duplicate=names is None)), names)
    with contextlib.ExitStack() as stack:
        if (engine := engine_of(model)) and engine.parallel and (reducer := engine.parallel.reducer):
            stack.callback(reducer.hide_average)
            reducer.show_average()
        return _copies({name: p.grad for name, p in parameters.items() if p.grad is not None})


def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Streams the weights to safetensors. A Hugging Face or PEFT model gives a folder that `from_pretrained` opens.

    Every rank must call it; the first writes.
    """
    write_from(model, functools.partial(export_model, model, path, DTYPES.get(dtype, dtype)))  # type: ignore[arg-type]


def _select(call: str, everything: Mapping[str, Any], names: Iterable[str] | None) -> dict[str, Any]:
    wanted = list(everything if names is None else [names] if isinstance(names, str) else names)
    if unknown := [name for name in wanted if name not in everything]:
        raise InputError(f"og.{call}(): the model has no {unknown[0]!r}. Its names begin {list(everything)[:3]}.")
    return {name: everything[name] for name in wanted}


def _copies(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors.values() if isinstance(tensor, Tensor)}
    if sources := [source for tensor in distinct.values() if (source := exact_source(tensor)) is not None]:
        nbytes = sum(source.geometry.numel * max(source.dtype.itemsize, 4) for source in sources)
        sources[0].store.make_room(nbytes, f"Copying {len(sources)} whole tensors out of the store")
    copies = {key: _copy(tensor) for key, tensor in distinct.items()}
    return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _copy(tensor: Tensor) -> Tensor:
    copy = whole_copy(tensor)
    return copy if exact_source(tensor) is None else copy.contiguous()
