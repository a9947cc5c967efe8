"""Converts 8-bit optimizer state in the store to and from fp32 moments, a slab at a time.

Whole, the moments would take four times the memory of the state, in the tier that computes and outside its budget.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from outgrow.kernels.rules import MOMENTS, state_names
from outgrow.memory import Access
from outgrow.optim.pieces import Algorithm, Settings
from outgrow.params import Handle, Slabs, Stored, whole_source

_SCRATCH_BYTES_PER_VALUE = 32  # the temporaries of a conversion by operators


def decoded(state: Mapping[str, Any], algorithm: Algorithm, settings: Settings) -> dict[str, torch.Tensor] | None:
    """Copies of the moments, as handles that are whole on every rank. None if `state` is not in the store."""
    arrays = _arrays(state, settings)
    if not arrays:
        return None
    codes = arrays[MOMENTS[settings.rule][0]]
    moments = {name: Stored(codes.store, codes.geometry, torch.float32, "other") for name in MOMENTS[settings.rule]}
    for index, box in enumerate(codes.geometry.boxes):
        slabs = {name: array.read(index) for name, array in arrays.items()}
        codes.store.make_compute_room(_SCRATCH_BYTES_PER_VALUE * box.numel, "optimizer.state_dict()")
        for name, values in algorithm.export_state(settings, slabs, box.numel).items():
            moments[name].write(index, values)
    return {name: Handle(moment) for name, moment in moments.items()}


def encode(
    moments: Mapping[str, torch.Tensor], state: Mapping[str, Any], algorithm: Algorithm, settings: Settings
) -> None:
    """Fills `state`, which is in the store, from `moments`, which have the parameter's shape."""
    arrays = _arrays(state, settings)
    codes = arrays[MOMENTS[settings.rule][0]]
    for index, box in enumerate(codes.geometry.boxes):
        with contextlib.ExitStack() as edits:
            parts = {name: codes.geometry.part(index, moment) for name, moment in moments.items()}
            values = {name: part.fetched() if isinstance(part, Handle) else part for name, part in parts.items()}
            slabs = {name: edits.enter_context(array.edit(index, Access.REPLACE)) for name, array in arrays.items()}
            codes.store.make_compute_room(_SCRATCH_BYTES_PER_VALUE * box.numel, "optimizer.load_state_dict()")
            algorithm.import_state(settings, values, slabs)


def _arrays(state: Mapping[str, Any], settings: Settings) -> dict[str, Slabs]:
    """The codes and the scales, by name, as far as they are in the store."""
    return {name: source for name in state_names(settings) if (source := whole_source(state[name])) is not None}
