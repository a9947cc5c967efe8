"""Pretrained weights, opened for streaming into a model."""

from __future__ import annotations

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import FileIO

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.huggingface import sort_unplaced, under_model_names
from outgrow.formats.manifest import is_checkpoint
from outgrow.formats.safetensors import SafetensorsFile, main_dtype
from outgrow.formats.sources import weight_files
from outgrow.formats.tensors import LazyTensor, Reader, read_box
from outgrow.layout import Box


class PretrainedWeights:
    """The open, validated files of one source. Its tensors can be read inside its `with` block."""

    def __init__(self, source: str, tensors: dict[str, LazyTensor], resources: ExitStack) -> None:
        self._source = source
        self._resources = resources
        self.tensors = tensors  # by their names in the files

    def __enter__(self) -> PretrainedWeights:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def dtype(self) -> torch.dtype:
        """The floating dtype that holds the most values."""
        return main_dtype((tensor.dtype, tensor.shape) for tensor in self.tensors.values())

    def sample(self) -> Iterator[bytes]:
        """The first values of each tensor, in fp32. They tell two models apart, in a checksum that runs keep."""
        return (_corner(self.tensors[name], torch.float32).numpy().tobytes() for name in sorted(self.tensors))

    def bind(self, model: nn.Module) -> dict[str, Reader]:
        """A reader for each key of the model's state dict that the files provide. Tied keys share one."""
        return {key: stored.read for key, stored in self.sources(model).items()}

    def dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """What the files hold, for each key that `bind` gives a reader."""
        return {key: stored.dtype for key, stored in self.sources(model).items()}

    def sources(self, model: nn.Module) -> dict[str, LazyTensor]:
        """The stored tensor for each key that `bind` gives a reader. Refuses files that do not match the model."""
        state = {key: t for key, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        found, unplaced = under_model_names(model, list(state), self.tensors)
        ties = defaultdict(list)
        for key, tensor in state.items():
            ties[id(tensor)].append(key)
        missing = [keys[0] for keys in ties.values() if state[keys[0]].is_meta and found.keys().isdisjoint(keys)]
        if missing or (state and not found):
            raise self._mismatch(f"it lacks {first_few(missing or list(state))}")
        if misshapen := [
            f"{key} (stored {list(stored.shape)}, expected {list(state[key].shape)})"
            for key, stored in found.items()
            if stored.shape != tuple(state[key].shape)
        ]:
            raise self._mismatch(f"the shapes differ for {first_few(misshapen)}")
        if quantised := [key for key, stored in found.items() if _is_quantised(stored, state[key])]:
            names = first_few(quantised)
            raise InputError(f"{self._source} holds {names} in quantised form. Use unquantised weights.")
        left_out, unexplained = sort_unplaced(model, unplaced)
        if unexplained:
            raise InputError(
                f"{self._source} holds {first_few(unexplained)}, which the model has no place for. Use the config or "
                "the model that the weights were saved from, or save them without these."
            )
        if left_out:
            _remark_once(f"{self._source} also holds {first_few(left_out)}, which this kind of model leaves out.")
        matched: dict[str, LazyTensor] = {}
        for keys in ties.values():
            if copies := [found[key] for key in keys if key in found]:
                if not all(_begin_alike(copies[0], other) for other in copies[1:]):
                    raise self._mismatch(f"the model ties {first_few(keys)}, which are stored with different values")
                matched |= dict.fromkeys(keys, copies[0])
        return matched

    def _mismatch(self, cause: str) -> InputError:
        return InputError(f"{self._source} does not match the model: {cause}. Build the model that it was saved from.")


def open_weights(source: str | os.PathLike[str]) -> PretrainedWeights:
    """Opens a safetensors file, a folder (sharded or not), a checkpoint or a hub id, and checks every header."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"weights= takes a safetensors file, a folder or a hub id, not {source!r:.60}.")
    tensors: dict[str, LazyTensor] = {}
    with ExitStack() as resources:
        if is_checkpoint(source):
            tensors = resources.enter_context(Checkpoint(source)).model_sources()
            return PretrainedWeights(os.fspath(source), tensors, resources.pop_all())
        for path in weight_files(source):
            try:
                file = SafetensorsFile(resources.enter_context(FileIO(os.fspath(path))))
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from None
            if twice := sorted(tensors.keys() & file.entries.keys()):
                raise InputError(f"{path} repeats {first_few(twice)} from another shard. Download or export it again.")
            tensors |= {name: file.source(name) for name in file.entries}
        return PretrainedWeights(os.fspath(source), tensors, resources.pop_all())


@functools.cache  # Planning and preparing match the same files several times.
def _remark_once(text: str) -> None:
    logging.getLogger("outgrow").warning("%s", text)


def _is_quantised(stored: LazyTensor, tensor: Tensor) -> bool:
    """Whether a cast would be wrong, because the stored values mean nothing without their scales."""
    narrow = not stored.dtype.is_floating_point or stored.dtype.itemsize == 1
    return narrow and isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.dtype != stored.dtype


def _corner(stored: LazyTensor, dtype: torch.dtype) -> Tensor:
    return read_box(stored, Box.whole([min(n, 16 if dim < 2 else 1) for dim, n in enumerate(stored.shape)]), dtype)


def _begin_alike(first: LazyTensor, second: LazyTensor) -> bool:
    return torch.allclose(_corner(first, first.dtype), _corner(second, first.dtype), rtol=0, atol=0, equal_nan=True)


def first_few(names: Sequence[str]) -> str:
    """A list of any length, for a message."""
    shown = ", ".join(f"{name:.200}" for name in names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown
