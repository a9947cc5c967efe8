"""Pretrained weights, opened for streaming into a model."""

from __future__ import annotations

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.huggingface import sort_unplaced, under_model_names
from outgrow.formats.manifest import BaseRecord, is_checkpoint
from outgrow.formats.quantised import QuantisedTensor, check_scheme, decoded_tensors, settings_beside
from outgrow.formats.quantising import quantisable_weights, stores_transposed, with_quantised
from outgrow.formats.safetensors import main_dtype
from outgrow.formats.sources import weight_files
from outgrow.formats.tensors import LazyTensor, Reader, read_box
from outgrow.formats.weight_file import WeightFile
from outgrow.layout import Box


class PretrainedWeights:
    """The open, validated files of one source. Its tensors can be read until its `with` block ends.

    `tensors` are by their names in the files. Quantised ones are decoded, and named as in the unquantised model.
    """

    def __init__(
        self, source: str, stored: dict[str, LazyTensor], resources: ExitStack, files: Sequence[WeightFile] = ()
    ) -> None:
        self._source = source
        self._resources = resources
        self._stored = stored
        self._settings = settings_beside(files[0].path) if files else {}
        self.files = files  # none for a checkpoint
        self.tensors = decoded_tensors(source, files, self._settings) if files else stored

    def __enter__(self) -> PretrainedWeights:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def dtype(self) -> torch.dtype:
        """The floating dtype that holds the most values; of a quantised source, the 16 bits that it decodes to."""
        quantised = [tensor for tensor in self.tensors.values() if isinstance(tensor, QuantisedTensor)]
        return main_dtype((tensor.dtype, tensor.shape) for tensor in quantised or self.tensors.values())

    @property
    def scheme(self) -> str | None:
        """How the files are quantised: "NF4", "MXFP4", "FP8" or not at all."""
        quantised = (tensor for tensor in self.tensors.values() if isinstance(tensor, QuantisedTensor))
        return next((tensor.scheme.name for tensor in quantised), None)

    def sample(self) -> Iterator[bytes]:
        """The first values of each tensor, in fp32. They tell two models apart, in a checksum that runs keep."""
        return (_corner(self.tensors[name], torch.float32).numpy().tobytes() for name in sorted(self.tensors))

    def bind(self, model: nn.Module) -> dict[str, Reader]:
        """A reader for each key of the model's state dict that the files provide. Tied keys share one."""
        return {key: stored.read for key, stored in self.sources(model).items()}

    def dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """The dtype that holds a tensor's values exactly, for each key that `bind` gives a reader."""
        return {key: exact_dtype(stored) for key, stored in self.sources(model).items()}

    def sources(self, model: nn.Module, quantize: str | None = None) -> dict[str, LazyTensor]:
        """The stored tensor for each key that `bind` gives a reader. Refuses files that do not match the model.

        With `quantize`, they have the values that this option of `prepare` gives to frozen weights.
        """
        try:
            matched = self._matched(model)
        except InputError:
            if self._settings:  # a better reason, if it has one
                check_scheme(self._source, self._settings)
            raise
        return with_quantised(matched, model, quantisable_weights(model, quantize) if quantize else (), quantize)

    def left_out_by(self, record: BaseRecord, model: nn.Module) -> dict[str, LazyTensor]:
        """The source of each key of the model that a checkpoint leaves to these files."""
        state = _tensors_of(model)
        found, _ = self._paired(model, state)
        by_tensor = {id(state[key]): stored for key, stored in found.items()}  # a file has tied weights once
        sources = {key: by_tensor[id(state[key])] for key in record.keys if id(state.get(key)) in by_tensor}
        return with_quantised(sources, model, record.quantized, record.quantize)

    def _paired(self, model: nn.Module, state: dict[str, Tensor]) -> tuple[dict[str, LazyTensor], dict[str, str]]:
        # A model with quantised layers of its own has places for the codes and the scales.
        takes_codes = not state.keys().isdisjoint(self._stored.keys() - self.tensors.keys())
        found, unplaced = under_model_names(model, list(state), self._stored if takes_codes else self.tensors)
        if self.scheme == "NF4":
            for key, stored in found.items():
                if isinstance(stored, QuantisedTensor) and stores_transposed(model, key):
                    found[key] = stored.transpose(0, 1)
        return found, unplaced

    def _matched(self, model: nn.Module) -> dict[str, LazyTensor]:
        state = _tensors_of(model)
        found, unplaced = self._paired(model, state)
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


class _CheckpointWeights(PretrainedWeights):
    """A checkpoint's weights, completed from its base if it names one."""

    def __init__(self, source: str, checkpoint: Checkpoint, resources: ExitStack) -> None:
        super().__init__(source, checkpoint.model_sources(), resources)
        self._record = checkpoint.base
        self._base = self._record and resources.enter_context(open_base(self._record, checkpoint.folder))

    def _paired(self, model: nn.Module, state: dict[str, Tensor]) -> tuple[dict[str, LazyTensor], dict[str, str]]:
        found, unplaced = super()._paired(model, state)
        if self._record and self._base:
            found |= self._base.left_out_by(self._record, model)
        return found, unplaced


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def open_weights(source: str | os.PathLike[str], *, in_place: bool = False) -> PretrainedWeights:
    """Opens a safetensors file, a folder (sharded or not), a checkpoint or a hub id, and checks every header.

    With `in_place`, files are read past the page cache, and each read checks that its file has not changed.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"weights= takes a safetensors file, a folder or a hub id, not {source!r:.60}.")
    if not is_checkpoint(source):
        return _open_files(os.fspath(source), weight_files(source), in_place=in_place)
    with ExitStack() as on_failure:
        resources = on_failure.enter_context(ExitStack())
        weights = _CheckpointWeights(os.fspath(source), resources.enter_context(Checkpoint(source)), resources)
        on_failure.pop_all()
    return weights


def open_base(
    record: BaseRecord, checkpoint: Path, elsewhere: str | os.PathLike[str] | None = None
) -> PretrainedWeights:
    """Opens the base that a checkpoint names, where it was or else `elsewhere`, and checks every byte of it."""
    place = record.path if elsewhere is None else os.fspath(elsewhere)
    paths = [Path(record.path, file.name) for file in record.files] if elsewhere is None else weight_files(elsewhere)
    if gone := [path for path in paths if not path.is_file()]:
        cause = f"there is no file {gone[0]}"
    else:
        with ExitStack() as on_failure:
            weights = on_failure.enter_context(_open_files(place, paths, in_place=True))
            if (difference := difference_from(record, weights.files)) is None:
                on_failure.pop_all()
                return weights
        cause = difference
    raise InputError(
        f"{checkpoint} holds only what was trained, and needs the frozen weights that were in {record.path}: {cause}. "
        "Put that model back, or name the place that it has moved to: as the command's model, or as weights= of "
        "og.prepare() with weights_in_place=True."
    )


def difference_from(record: BaseRecord, files: Sequence[WeightFile]) -> str | None:
    """Why the files are not a checkpoint's base, if they are not. Their names do not matter."""
    if len(files) != len(record.files):
        return f"the model has {len(files)} files of weights instead of {len(record.files)}"
    for file, listed in zip(files, record.files, strict=True):
        if file.nbytes != listed.nbytes or file.checksum != listed.checksum:
            return f"{file.path} has other contents"
    return None


def _open_files(source: str, paths: Sequence[Path], *, in_place: bool) -> PretrainedWeights:
    tensors: dict[str, LazyTensor] = {}
    files = []
    with ExitStack() as on_failure:
        resources = on_failure.enter_context(ExitStack())
        for path in paths:
            file = WeightFile(path, direct=in_place)
            resources.callback(file.close)
            if twice := sorted(tensors.keys() & file.entries.keys()):
                raise InputError(f"{path} repeats {first_few(twice)} from another shard. Download or export it again.")
            tensors |= {name: file.source(name) for name in file.entries}
            files.append(file)
        weights = PretrainedWeights(source, tensors, resources, files)
        on_failure.pop_all()
    return weights


def exact_dtype(source: LazyTensor) -> torch.dtype:
    """A dtype that holds the source's values without rounding."""
    return torch.float32 if isinstance(source, QuantisedTensor) else source.dtype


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
