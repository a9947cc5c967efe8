"""A model's weights and gradients as plain tensors, wherever they are kept."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from outgrow.errors import InputError
from outgrow.formats import export_model
from outgrow.parallel.joined import exact_source
from outgrow.parallel.layouts import made_whole
from outgrow.parallel.team import team_of
from outgrow.params import Handle, gradient_dtype
from outgrow.planning.options import DTYPES


def state_dict(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
    """Copies of the weights (their fp32 masters) and buffers, whole and on the CPU. Every rank must call it."""
    chosen = _select("state_dict", model.state_dict(keep_vars=True), names)
    if (team := team_of(model)) is None:
        return _copies(chosen)
    copies = _copies(chosen)
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    team.take_first_ranks([copies[name] for name in copies if name in buffers], "og.state_dict()")
    return copies


def gradients(model: nn.Module, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
    """Copies of the gradients that the next step would use, before clipping, where there are any. On every rank."""
    parameters = _select("gradients", dict(model.named_parameters(remove_duplicate=names is None)), names)
    with contextlib.ExitStack() as stack:
        if (team := team_of(model)) is not None and team.reducer is not None:
            stack.callback(team.reducer.hide_average)
            team.reducer.show_average()
        return _copies({name: p.grad for name, p in parameters.items() if p.grad is not None})


def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Streams the weights to safetensors. A Hugging Face or PEFT model gives a folder that `from_pretrained` opens.

    Every rank must call it; the first writes.
    """
    write = functools.partial(export_model, model, path, DTYPES.get(dtype, dtype))  # type: ignore[arg-type]
    if (team := team_of(model)) is None:
        return write(lambda tensor: (_piece(tensor, index) for index in range(_piece_count(tensor))))
    # The writer picks the order, so it names each piece, and the others help to gather it.
    tensors = list(model.state_dict(keep_vars=True).values())
    positions = {id(tensor): at for at, tensor in enumerate(tensors)}

    def next_piece(request: list[int] | None = None) -> torch.Tensor | None:
        request = team.everyone.gather_objects(request, tag="og.export()")[0]
        return None if request is None else _piece(tensors[request[0]], request[1])

    def rows(tensor: torch.Tensor) -> Iterator[Any]:
        return (next_piece([positions[id(tensor)], index]) for index in range(_piece_count(tensor)))

    with team.together("og.export()"):
        if team.everyone.index == 0:
            try:
                write(rows)
            finally:
                next_piece()
        else:
            while next_piece() is not None:
                pass


def _select(call: str, everything: Mapping[str, Any], names: Iterable[str] | None) -> dict[str, Any]:
    wanted = list(everything if names is None else [names] if isinstance(names, str) else names)
    if unknown := [name for name in wanted if name not in everything]:
        raise InputError(f"og.{call}(): the model has no {unknown[0]!r}. Its names begin {list(everything)[:3]}.")
    return {name: everything[name] for name in wanted}


def _copies(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor)}
    sources = [source for tensor in distinct.values() if (source := exact_source(tensor)) is not None]
    if sources:
        nbytes = sum(source.geometry.numel * max(source.dtype.itemsize, 4) for source in sources)
        sources[0].store.make_room(nbytes, f"Copying {len(sources)} whole tensors out of the store")
    copies = {key: _copy(tensor) for key, tensor in distinct.items()}
    return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if (source := exact_source(tensor)) is None:
        return _piece(tensor, 0).clone()
    whole = torch.empty(tensor.shape, dtype=gradient_dtype(source.dtype), device="cpu")
    for index, box in enumerate(source.geometry.boxes):
        whole[box.slices()] = _piece(tensor, index)
    return whole


def _piece_count(tensor: torch.Tensor) -> int:
    return 1 if (source := exact_source(tensor)) is None else len(source.geometry)


def _piece(tensor: torch.Tensor, index: int) -> torch.Tensor:
    """The tensor's rows, at the highest precision that is kept, are its pieces in order."""
    if (source := exact_source(tensor)) is not None:
        return source.geometry.shaped(index, source.read(index)).cpu()
    return made_whole(tensor.fetched() if isinstance(tensor, Handle) else tensor.detach()).cpu()  # type: ignore[no-any-return]
