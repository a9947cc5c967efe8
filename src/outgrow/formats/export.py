"""A model's folder in plain safetensors, written a box at a time.

`export_model` takes a live model. `described_folder` needs none: it takes what `huggingface.description_of` recorded
and a source for each key, be that in a checkpoint, a base model's files or an adapter's. Every merge goes through it.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats import huggingface
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.files import Spool
from outgrow.formats.safetensors import DTYPE_NAMES, encode_header, main_dtype
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, MODEL_FILE
from outgrow.formats.staging import staged
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, TensorSource, cut, in_memory, read_box
from outgrow.layout import Box
from outgrow.memory.pool import whole_pages

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Relative, and with no part that is hidden or leads upwards.
_FILE_NAME = re.compile(r"\w[\w.+ -]{0,200}(/\w[\w.+ -]{0,200}){0,3}")


class ModelFolder:
    """What an export writes: safetensors files, each with its tensors by name, and small files with their bytes."""

    def __init__(self, weights: Mapping[str, Mapping[str, TensorSource]], files: Mapping[str, bytes]) -> None:
        self.weights = weights
        self.files = dict(files)
        if CONFIG_FILE in files:
            dtype = main_dtype((t.dtype, t.shape) for tensors in weights.values() for t in tensors.values())
            config = dict(json.loads(files[CONFIG_FILE]))
            for part in (config, *config.values()):
                if isinstance(part, dict) and "dtype" in part:
                    part["dtype"] = str(dtype).removeprefix("torch.")
            self.files[CONFIG_FILE] = json.dumps(config, indent=2).encode() + b"\n"

    def write(self, path: Path) -> None:
        """Writes the folder, or the weights alone if `path` ends in .safetensors. A failure changes nothing there."""
        if path.suffix != ".safetensors":
            return self._write_into(path)
        if len(self.weights) != 1:
            raise InputError(f"export(): there are {len(self.weights)} adapters, which need a folder. Name one.")
        return ModelFolder({path.name: next(iter(self.weights.values()))}, {})._write_into(path.parent)

    def _write_into(self, folder: Path) -> None:
        if MODEL_FILE in self.weights and (folder / ADAPTER_CONFIG_FILE).exists():
            raise InputError(f"export(): {folder} holds an adapter, which would load on this model. Choose another.")
        headers = {}
        sizes = {}
        for file, tensors in self.weights.items():
            headers[file] = header, entries = encode_header({n: (t.dtype, t.shape) for n, t in tensors.items()})
            sizes[file] = len(header) + sum(entry.nbytes for entry in entries.values())
        needed_bytes = sum(map(whole_pages, (*sizes.values(), *map(len, self.files.values()))))
        with staged(folder, needed_bytes) as stage, contextlib.closing(Spool()) as spool:
            for file in (*self.files, *self.weights):
                (stage / file).parent.mkdir(parents=True, exist_ok=True)
            for file, data in self.files.items():
                (stage / file).write_bytes(data)
            for file, (header, entries) in headers.items():
                spool.write(stage / file, sizes[file], header, _dense([self.weights[file][name] for name in entries]))
            spool.finish()
        if MODEL_FILE in self.weights and CONFIG_FILE in self.files:
            # Tools that load every shard of a folder would mix an earlier model into this one.
            for stale in (folder / INDEX_FILE, *folder.glob("model-?????-of-?????.safetensors")):
                stale.unlink(missing_ok=True)


def _dense(sources: Sequence[TensorSource]) -> Iterator[Tensor]:
    for source in sources:
        for box in cut(Box.whole(source.shape), SCRATCH_BYTES // max(source.dtype.itemsize, 4)):
            yield read_box(source, box)


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    dtype: torch.dtype | None,
    source_of: Callable[[Tensor], TensorSource],
) -> None:
    """Exports a live model, whose tensors `source_of` reads. `dtype` applies to floating parameters only."""
    path = _checked_target(path, dtype)
    state = model.state_dict(keep_vars=True)
    parameters = set(map(id, model.parameters()))
    own = set(map(id, state.values()))

    def exported(name: str, tensor: Tensor) -> TensorSource:
        if not isinstance(tensor, Tensor) or tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise InputError(f"export(): safetensors cannot hold {name!r}. Use og.save(), or og.state_dict().")
        if tensor.is_meta:
            raise InputError(f"export(): {name!r} has no values yet. Pass weights= to og.prepare() first.")
        if id(tensor) not in own:  # Some PEFT methods compute what they save.
            return in_memory(tensor)
        return _cast(name, source_of(tensor), dtype if id(tensor) in parameters else None)

    as_file = path.suffix == ".safetensors"
    by_file = {path.name: state} if as_file else huggingface.tensors_by_file(model, state)
    weights = {file: {name: exported(name, t) for name, t in tensors.items()} for file, tensors in by_file.items()}
    ModelFolder(weights, {} if as_file else huggingface.config_files(model)).write(path)


def export_checkpoint(
    checkpoint: Checkpoint,
    path: str | os.PathLike[str],
    dtype: torch.dtype | None,
    *,
    merge: bool = False,
    files: Mapping[str, bytes] | None = None,
    instead: Mapping[str, TensorSource] | None = None,
) -> None:
    """Writes what `og.export` would have, with `files` beside it. The keys in `instead` are read from there."""
    path = _checked_target(path, dtype)
    with checkpoint.checking():
        description = checkpoint.section("export")
        if merge and description["merged"] is None:
            raise InputError(f"{checkpoint.folder} holds no LoRA adapter that can be merged. Export it as it is.")
        if not merge and description["own"] is None:
            raise InputError(f"{checkpoint.folder} does not describe its model. Use og.load(), then og.export().")
        tensors = {**checkpoint.model_sources(in_order=True), **(instead or {})}
        folder = described_folder(description, "merged" if merge else "own", tensors, dtype, files or {})
    folder.write(path)


def described_folder(
    description: Mapping[str, Any],
    which: str,
    tensors: Mapping[str, TensorSource],
    dtype: torch.dtype | None,
    more_files: Mapping[str, bytes],
) -> ModelFolder:
    """The "own" or the "merged" folder of a description. Raises ValueError, TypeError or KeyError for a wrong one."""
    folder = description[which]
    parameters = set(description["parameters"])

    def exported(name: str, key: str) -> TensorSource:
        source = tensors[key]
        for term in folder["products"].get(key, []):
            source = _plus_product(source, tensors[term["a"]], tensors[term["b"]], term["scale"], term["transposed"])
        return _cast(name, source, (key in parameters and dtype) or tensors[key].dtype)

    weights = {file: {n: exported(n, key) for n, key in keys.items()} for file, keys in folder["weights"].items()}
    files = {**folder["files"], **more_files}
    if not all(isinstance(data, bytes) for data in files.values()):
        raise TypeError("the contents of a file are not bytes")
    if odd := [name for name in (*weights, *files) if not _FILE_NAME.fullmatch(name)]:
        raise ValueError(f"the file name {odd[0]!r:.80} may point outside the folder")
    return ModelFolder(weights, files)


def _plus_product(weight: TensorSource, a: TensorSource, b: TensorSource, scale: float, transposed: bool) -> LazyTensor:
    """`weight + scale * b @ a`, or with the product transposed. Summed in fp64, so no choice of kernel shows in it."""
    (rank, columns), (rows, inner) = a.shape, b.shape
    if rank != inner or weight.shape != ((columns, rows) if transposed else (rows, columns)):
        raise ValueError(f"factors of shapes {a.shape} and {b.shape} do not fit a weight of shape {weight.shape}")
    alpha = float(scale)
    factors: list[Tensor] = []

    def fill(box: Box, out: Tensor) -> None:
        if not factors:
            down, up = (read_box(factor, dtype=torch.float64) for factor in (a, b))
            factors.extend((down.T, up.T) if transposed else (up, down))
        left, right = factors
        box_rows, box_columns = box.slices()
        out.copy_(read_box(weight, box, torch.float64).addmm_(left[box_rows], right[:, box_columns], alpha=alpha))
        if (box_rows.stop, box_columns.stop) == weight.shape:  # or the factors of all layers would pile up
            factors.clear()

    return LazyTensor(weight.shape, torch.promote_types(weight.dtype, torch.float32), fill)


def _cast(name: str, source: TensorSource, dtype: torch.dtype | None) -> TensorSource:
    """A floating source in another dtype."""
    if dtype is None or dtype == source.dtype or not source.dtype.is_floating_point:
        return source

    def fill(box: Box, out: Tensor) -> None:
        exact = read_box(source, box)
        rounded = exact.to(dtype)
        if dtype == torch.float16 and not rounded.isinf().equal(exact.isinf()):
            raise InputError(f"export(): {name!r} has values beyond the range of fp16. Export in bf16 or fp32.")
        out.copy_(rounded)

    return LazyTensor(source.shape, dtype, fill)


def _checked_target(path: str | os.PathLike[str], dtype: torch.dtype | None) -> Path:
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"export(): dtype is {dtype!r}. Pass None or one of {', '.join(map(str, _DTYPES))}.")
    path = Path(path).expanduser()
    as_file = path.suffix == ".safetensors"
    if path.exists() and path.is_dir() == as_file:
        kind, wanted = ("a folder", "a file") if as_file else ("a file", "a folder")
        raise InputError(f"export(): {path} is {kind}, but its name asks for {wanted}. Choose another path.")
    return path
