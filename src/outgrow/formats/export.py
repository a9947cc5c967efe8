"""A model's folder in plain safetensors, written a box at a time.

`export_model` takes a live model. `described_folder` needs none: it takes what `huggingface.description_of` recorded
and a source for each key, be that in a checkpoint, a base model's files or an adapter's. Every merge goes through
`described_tensors`.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats import huggingface
from outgrow.formats.adapters import with_terms
from outgrow.formats.arrangement import arranged
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.files import Spool
from outgrow.formats.safetensors import DTYPE_NAMES, encode_header, main_dtype
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, MODEL_FILE
from outgrow.formats.staging import staged
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, TensorSource, cut, in_memory, read_box
from outgrow.layout import Box
from outgrow.memory.pool import whole_pages

SHARD_BYTES = 5 * 10**9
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
                for key in {"dtype", "torch_dtype"} & part.keys() if isinstance(part, dict) else ():
                    part[key] = str(dtype).removeprefix("torch.")
            self.files[CONFIG_FILE] = json.dumps(config, indent=2).encode() + b"\n"

    def write(self, path: Path, shard_bytes: int | None = None) -> None:
        """Writes the folder, or the weights alone if `path` ends in .safetensors. A failure changes nothing there."""
        if path.suffix != ".safetensors":
            return self._sharded(shard_bytes or SHARD_BYTES)._write_into(path)
        if len(self.weights) != 1:
            raise InputError(f"export(): there are {len(self.weights)} adapters, which need a folder. Name one.")
        return ModelFolder({path.name: next(iter(self.weights.values()))}, {})._write_into(path.parent)

    def _sharded(self, shard_bytes: int) -> "ModelFolder":
        """A transformers model in files of at most `shard_bytes`, or of one tensor, with their index."""
        if CONFIG_FILE not in self.files or MODEL_FILE not in self.weights:
            return self
        shards: list[dict[str, TensorSource]] = [{}]
        sizes = [0]
        for name, tensor in self.weights[MODEL_FILE].items():
            nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
            if shards[-1] and sizes[-1] + nbytes > shard_bytes:
                shards.append({})
                sizes.append(0)
            shards[-1][name] = tensor
            sizes[-1] += nbytes
        if len(shards) == 1:
            return self
        weights = {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
        weight_map = {name: file for file, shard in weights.items() for name in shard}
        index = json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}, indent=2, sort_keys=True)
        return ModelFolder(weights, self.files | {INDEX_FILE: index.encode() + b"\n"})

    def _write_into(self, folder: Path) -> None:
        is_model = MODEL_FILE in self.weights or INDEX_FILE in self.files
        if is_model and (folder / ADAPTER_CONFIG_FILE).exists():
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
        if is_model and CONFIG_FILE in self.files:
            # Tools that load every shard of a folder would mix an earlier model into this one.
            for path in (folder / MODEL_FILE, folder / INDEX_FILE, *folder.glob("model-?????-of-?????.safetensors")):
                if path.name not in self.weights and path.name not in self.files:
                    path.unlink(missing_ok=True)


def _dense(sources: Sequence[TensorSource]) -> Iterator[Tensor]:
    for source in sources:
        for box in cut(Box.whole(source.shape), SCRATCH_BYTES // max(source.dtype.itemsize, 4)):
            yield read_box(source, box)


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    dtype: torch.dtype | None,
    source_of: Callable[[Tensor], TensorSource],
    *,
    shard_bytes: int | None = None,
    published_names: bool = True,
    adapters: Collection[str] | None = None,
    **peft_options: Any,
) -> None:
    """Exports a live model, whose tensors `source_of` reads. `dtype` applies to floating parameters only.

    With `published_names`, a transformers model's folder has the names and shapes that `save_pretrained` gives.
    """
    if unknown := set(adapters or ()) - set(getattr(model, "peft_config", ())):
        raise InputError(f"export(): the model has no adapter {min(unknown)!r}. Check the name.")
    path = checked_target(path, dtype)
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
        return cast(name, source_of(tensor), dtype if id(tensor) in parameters else None)

    as_file = path.suffix == ".safetensors"
    by_file = {path.name: state} if as_file else huggingface.tensors_by_file(model, state, adapters, **peft_options)
    weights = {file: {name: exported(name, t) for name, t in tensors.items()} for file, tensors in by_file.items()}
    if as_file:
        return ModelFolder(weights, {}).write(path)
    if published_names and (arrangement := huggingface.published_arrangement(model, by_file.get(MODEL_FILE, {}))):
        weights[MODEL_FILE] = arranged(arrangement, weights[MODEL_FILE])
    return ModelFolder(weights, huggingface.config_files(model, adapters)).write(path, shard_bytes)


def checkpoint_folder(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    *,
    merge: bool = False,
    files: Mapping[str, bytes] | None = None,
) -> ModelFolder:
    """What `og.export` would have written, with `files` beside it."""
    with checkpoint.checking():
        described = described_folder(checkpoint, merge=merge)
        parameters = set(checkpoint.section("export")["parameters"])
        tensors = checkpoint.model_sources(in_order=True)
        needed = {key for keys in described["weights"].values() for key in keys.values()}
        if checkpoint.base is not None and not needed.isdisjoint(checkpoint.base.keys):
            raise InputError(
                f"{checkpoint.folder} leaves its frozen weights in {checkpoint.base.path}. Build the model, pass the "
                "checkpoint as weights= to og.prepare(), and call og.export()."
            )
        weights = described_tensors(described, tensors)
        for file, keys in described["weights"].items():
            for name, key in keys.items():
                weights[file][name] = cast(
                    name, weights[file][name], (key in parameters and dtype) or tensors[key].dtype
                )
        if "arrangement" in described:
            weights[MODEL_FILE] = arranged(described["arrangement"], weights[MODEL_FILE])
        return ModelFolder(weights, checked_files({**described["files"], **(files or {})}))


def described_folder(checkpoint: Checkpoint, *, merge: bool) -> Mapping[str, Any]:
    """The checkpoint's description of its model's own folder, or of the merged model's."""
    described: Mapping[str, Any] | None = checkpoint.section("export")["merged" if merge else "own"]
    if described is None and merge:
        raise InputError(f"{checkpoint.folder} holds no LoRA adapter that can be merged. Export it as it is.")
    if described is None:
        raise InputError(f"{checkpoint.folder} does not describe its model. Use og.load(), then og.export().")
    checked_files(dict.fromkeys(described["weights"], b""))
    return described


def described_tensors(
    described: Mapping[str, Any], tensors: Mapping[str, TensorSource]
) -> dict[str, dict[str, TensorSource]]:
    """The tensors of each file, under the model's names. Raises ValueError, TypeError or KeyError on a misfit."""
    tensors = with_terms(tensors, described["products"])
    return {file: {name: tensors[key] for name, key in keys.items()} for file, keys in described["weights"].items()}


def checked_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Files that a checkpoint names. Raises TypeError or ValueError for wrong ones."""
    if not all(isinstance(data, bytes) for data in files.values()):
        raise TypeError("the contents of a file are not bytes")
    if odd := [name for name in files if not _FILE_NAME.fullmatch(name)]:
        raise ValueError(f"the file name {odd[0]!r:.80} may point outside the folder")
    return dict(files)


def cast(name: str, source: TensorSource, dtype: torch.dtype | None) -> TensorSource:
    """A floating source in another dtype."""
    if dtype is None or dtype == source.dtype or not source.dtype.is_floating_point:
        return source

    def fill(box: Box, out: Tensor) -> None:
        exact = read_box(source, box, torch.promote_types(source.dtype, dtype))  # A codec rounds to what it fills.
        rounded = exact.to(dtype)
        if dtype == torch.float16 and not rounded.isinf().equal(exact.isinf()):
            raise InputError(f"export(): {name!r} has values beyond the range of fp16. Export in bf16 or fp32.")
        out.copy_(rounded)

    return LazyTensor(source.shape, dtype, fill)


def checked_target(path: str | os.PathLike[str], dtype: torch.dtype | None) -> Path:
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"export(): dtype is {dtype!r}. Pass None or one of {', '.join(map(str, _DTYPES))}.")
    path = Path(path).expanduser()
    as_file = path.suffix == ".safetensors"
    if path.exists() and path.is_dir() == as_file:
        kind, wanted = ("a folder", "a file") if as_file else ("a file", "a folder")
        raise InputError(f"export(): {path} is {kind}, but its name asks for {wanted}. Choose another path.")
    return path
