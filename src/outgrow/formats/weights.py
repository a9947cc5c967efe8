"""Pretrained weights, opened for streaming into a model."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import FileIO

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.folders import is_checkpoint
from outgrow.formats.huggingface import under_model_names
from outgrow.formats.reading import Checkpoint
from outgrow.formats.safetensors import main_dtype, read_header
from outgrow.formats.sources import weight_files
from outgrow.formats.stored import Fetcher, Reader, Stored
from outgrow.formats.values import Reference
from outgrow.layout import Box


class Weights:
    """The open, validated files of one source. Readers work until it is closed."""

    def __init__(self, source: str, tensors: dict[str, Stored], resources: ExitStack) -> None:
        self._source, self._tensors, self._resources = source, tensors, resources

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @property
    def dtype(self) -> torch.dtype:
        """The floating dtype that holds the most values."""
        return main_dtype((tensor.dtype, tensor.shape) for tensor in self._tensors.values())

    def sample(self) -> Iterator[bytes]:
        """The first values of each tensor, in fp32. They tell two models apart, in a checksum that runs keep."""
        return (_corner(self._tensors[name], torch.float32).numpy().tobytes() for name in sorted(self._tensors))

    def bind(self, model: nn.Module) -> dict[str, Reader]:
        """A reader for each key of the model's state dict that the files provide. Tied keys share one."""
        return {key: stored.read for key, stored in self._matched(model).items()}

    def dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """What the files hold, for each key that `bind` gives a reader."""
        return {key: stored.dtype for key, stored in self._matched(model).items()}

    def _matched(self, model: nn.Module) -> dict[str, Stored]:
        state = {key: t for key, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        found = under_model_names(model, list(state), self._tensors)
        ties = defaultdict(list)
        for key, tensor in state.items():
            ties[id(tensor)].append(key)
        missing = [keys[0] for keys in ties.values() if state[keys[0]].is_meta and found.keys().isdisjoint(keys)]
        if missing or (state and not found):
            raise self._mismatch(f"it lacks {_some(missing or list(state))}")
        if misshapen := [
            f"{key} (stored {list(stored.shape)}, expected {list(state[key].shape)})"
            for key, stored in found.items()
            if stored.shape != tuple(state[key].shape)
        ]:
            raise self._mismatch(f"the shapes differ for {_some(misshapen)}")
        if quantised := [key for key, stored in found.items() if _is_quantised(stored, state[key])]:
            raise InputError(f"{self._source} holds {_some(quantised)} in quantised form. Use unquantised weights.")
        matched: dict[str, Stored] = {}
        for keys in ties.values():
            if copies := [found[key] for key in keys if key in found]:
                if not all(_begin_alike(copies[0], other) for other in copies[1:]):
                    raise self._mismatch(f"the model ties {_some(keys)}, which are stored with different values")
                matched |= dict.fromkeys(keys, copies[0])
        return matched

    def _mismatch(self, cause: str) -> InputError:
        return InputError(f"{self._source} does not match the model: {cause}. Build the model that it was saved from.")


def open_weights(source: str | os.PathLike[str]) -> Weights:
    """Opens a safetensors file, a folder (sharded or not), a checkpoint or a hub id, and checks every header."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"weights= takes a safetensors file, a folder or a hub id, not {source!r:.60}.")
    if is_checkpoint(source):
        return _checkpoint_weights(source)
    fetcher = Fetcher()
    tensors: dict[str, Stored] = {}
    with ExitStack() as resources:
        resources.callback(fetcher.release)
        for path in weight_files(source):
            try:
                file = resources.enter_context(FileIO(os.fspath(path)))
                entries = read_header(file)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from None
            if twice := sorted(tensors.keys() & entries.keys()):
                raise InputError(f"{path} repeats {_some(twice)} from another shard. Download or export it again.")
            tensors |= {name: fetcher.stored(file, entry) for name, entry in entries.items()}
        return Weights(os.fspath(source), tensors, resources.pop_all())


def _checkpoint_weights(source: str | os.PathLike[str]) -> Weights:
    with ExitStack() as resources:
        checkpoint = resources.enter_context(Checkpoint(source))
        with checkpoint.checking():
            found = checkpoint.section("model").items()
            saved = {key: checkpoint.tensors[value.name] for key, value in found if isinstance(value, Reference)}
        tensors = {key: Stored(t.shape, t.dtype, functools.partial(checkpoint.read, t)) for key, t in saved.items()}
        return Weights(os.fspath(source), tensors, resources.pop_all())


def _is_quantised(stored: Stored, tensor: Tensor) -> bool:
    """Whether a cast would be wrong, because the stored values mean nothing without their scales."""
    narrow = not stored.dtype.is_floating_point or stored.dtype.itemsize == 1
    return narrow and isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.dtype != stored.dtype


def _corner(stored: Stored, dtype: torch.dtype) -> Tensor:
    box = Box.whole([min(n, 16 if dim < 2 else 1) for dim, n in enumerate(stored.shape)])
    stored.read(box, out := torch.empty(box.shape, dtype=dtype, device="cpu"))
    return out


def _begin_alike(first: Stored, second: Stored) -> bool:
    return torch.allclose(_corner(first, first.dtype), _corner(second, first.dtype), rtol=0, atol=0, equal_nan=True)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
