"""The frozen weights that a checkpoint leaves to its base: which a save may leave out, and where a load finds them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from outgrow import comm
from outgrow.checkpoint.shares import holds
from outgrow.engine import engine_of
from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.manifest import BaseFile, BaseRecord
from outgrow.formats.tensors import LazyTensor
from outgrow.formats.weights import difference_from, open_base


def base_to_name(model: nn.Module, group: comm.Group) -> BaseRecord | None:
    """The base of a checkpoint that need not stand alone, or None if that would leave nothing out. A collective."""
    engine = engine_of(model)
    if engine is None or not engine.plan.options.weights_in_place:
        raise InputError(
            "og.save(): with standalone=False, a checkpoint names the files that the frozen weights are read from, and "
            "this model has none. Prepare it with weights= and weights_in_place=True, or leave standalone out."
        )
    base = engine.base
    same = []
    with group.together():
        # Files that have lost their names can still be read from here, but never again by a later run.
        if base is not None and engine.model() is model and all(file.is_at_its_path() for file in base.weights.files):
            for name, parameter in model.named_parameters():
                source = None if parameter.requires_grad else base.sources.get(name)
                if source is not None and (base.is_unedited(name, parameter) or holds(parameter, source)):
                    same.append(name)
    left_out = {id(model.get_parameter(name)) for name in on_every_rank(group, same)}
    if base is None or not left_out:
        return None

    files = base.weights.files
    with group.together():
        mine = [file.checksum for file in files[group.index :: group.size]]
    checksums = group.gather(mine)
    folder = os.path.commonpath([file.path.parent for file in files])
    listed = []
    for at, file in enumerate(files):
        turn, rank = divmod(at, group.size)
        listed.append(BaseFile(file.path.relative_to(folder).as_posix(), file.nbytes, checksums[rank][turn]))
    keys = tuple(key for key, value in model.state_dict(keep_vars=True).items() if id(value) in left_out)
    quantized = tuple(key for key in keys if key in base.quantized)
    return BaseRecord(folder, tuple(listed), keys, quantized, engine.plan.options.quantize if quantized else None)


def on_every_rank(group: comm.Group, names: Iterable[str]) -> set[str]:
    everyone: list[Any] = group.gather(list(names))
    return set(everyone[0]).intersection(*everyone[1:])


def sources_in_base(
    checkpoint: Checkpoint, model: nn.Module, resources: contextlib.ExitStack
) -> tuple[dict[str, LazyTensor], set[str]]:
    """The source of each key that the checkpoint leaves to its base, and the keys that are known to have it already.

    The model's own files serve if they are that base, wherever they have moved to.
    """
    if (record := checkpoint.base) is None:
        return {}, set()
    live = engine.base if (engine := engine_of(model)) else None
    if live is None or difference_from(record, live.weights.files) is not None:
        return resources.enter_context(open_base(record, checkpoint.folder)).left_out_by(record, model), set()
    state: dict[str, Tensor] = model.state_dict(keep_vars=True)
    quantized = dict.fromkeys(record.quantized, record.quantize)
    alike = (key for key in record.keys if key in state and quantized.get(key) == live.quantized.get(key))
    return live.weights.left_out_by(record, model), {key for key in alike if live.is_unedited(key, state[key])}
