"""A model to plain safetensors, one piece at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from outgrow.checkpoint import huggingface
from outgrow.checkpoint.format import DTYPE_NAMES, Entry, bytes_of, encode_header, main_dtype
from outgrow.checkpoint.sources import ADAPTER_FILE, INDEX_FILE, MODEL_FILE
from outgrow.checkpoint.staging import staged
from outgrow.checkpoint.stored import SCRATCH_BYTES
from outgrow.errors import InputError

Rows = Callable[[Tensor], Iterator[Tensor]]
"""Yields a state-dict tensor as consecutive plain CPU pieces along dim 0, each valid until the next."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def export_model(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | None, rows: Rows) -> None:
    """Writes a file if `path` ends in .safetensors, else a folder. `dtype` applies to floating parameters only."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"export(): dtype is {dtype!r}. Pass None or one of {', '.join(map(str, _DTYPES))}.")
    path = Path(path).expanduser()
    as_file = path.suffix == ".safetensors"
    if path.exists() and path.is_dir() == as_file:
        kind, wanted = ("a folder", "a file") if as_file else ("a file", "a folder")
        raise InputError(f"export(): {path} is {kind}, but its name asks for {wanted}. Choose another path.")
    state = _tensors(model)
    parameters = {id(parameter) for parameter in model.parameters()}
    own = {id(tensor) for tensor in state.values()}

    def pieces(tensor: Tensor) -> Iterator[Tensor]:
        # Some PEFT methods compute what they save.
        return rows(tensor) if id(tensor) in own else iter([tensor.detach().cpu()])

    def dtype_of(tensor: Tensor) -> torch.dtype:
        if id(tensor) not in parameters or not tensor.is_floating_point():
            return tensor.dtype
        if dtype is None and tensor.dtype.itemsize < 4:  # Only a piece tells whether it has a master.
            return next(iter(pieces(tensor)), tensor).dtype
        return dtype or tensor.dtype

    adapters: dict[str, dict[str, Tensor]] = {}
    pretrained = not as_file and huggingface.is_transformers(model)
    if as_file:
        files = {Path(path.name): state}
    elif huggingface.is_peft(model):
        adapters = huggingface.adapter_states(model, state)
        files = {_adapter_folder(name) / ADAPTER_FILE: tensors for name, tensors in adapters.items()}
    else:
        files = {Path(MODEL_FILE): huggingface.without_declared_ties(model, state) if pretrained else state}
    headers = {
        file: encode_header({name: (dtype_of(tensor), tuple(tensor.shape)) for name, tensor in tensors.items()})
        for file, tensors in files.items()
    }
    nbytes = sum(len(header) + sum(e.nbytes for e in entries.values()) for header, entries in headers.values())
    with staged(path.parent if as_file else path, nbytes) as stage:
        if pretrained:
            _, entries = headers[Path(MODEL_FILE)]
            huggingface.save_configs(model, stage, main_dtype((e.dtype, e.shape) for e in entries.values()))
        for name in adapters:
            huggingface.save_adapter_config(model, name, stage / _adapter_folder(name))
        for file, (header, entries) in headers.items():
            with (stage / file).open("wb") as out:
                out.write(header)
                for name, entry in entries.items():
                    _write(out, name, entry, pieces(files[file][name]))
    if pretrained:
        # Tools that load every shard of a folder would mix an earlier model into this one.
        for stale in (path / INDEX_FILE, *path.glob("model-?????-of-?????.safetensors")):
            stale.unlink(missing_ok=True)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.dtype not in DTYPE_NAMES or value.layout != torch.strided:
            raise InputError(f"export(): safetensors cannot hold {name!r}. Use og.state_dict() and torch.save().")
        if value.is_meta:
            raise InputError(f"export(): {name!r} has no values yet. Pass weights= to og.prepare() first.")
    return dict(state)


def _adapter_folder(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def _write(out: IO[bytes], name: str, entry: Entry, pieces: Iterator[Tensor]) -> None:
    for piece in pieces:
        for part in _bounded(piece.detach()):
            dense = part.to(entry.dtype).resolve_conj().contiguous()
            if dense.dtype == torch.float16 != part.dtype and not dense.isinf().equal(part.isinf()):
                raise InputError(f"export(): {name!r} has values beyond the range of fp16. Export in bf16 or fp32.")
            out.write(bytes_of(dense))
    if (written := out.tell() - entry.offset) != entry.nbytes:
        raise RuntimeError(f"export(): got {written:,} of the {entry.nbytes:,} bytes of {name!r}.")


def _bounded(piece: Tensor) -> Iterator[Tensor]:
    """Views that cover `piece` in order, each small enough to cast or compact."""
    if piece.nbytes <= SCRATCH_BYTES:
        if piece.numel():
            yield piece
        return
    step = SCRATCH_BYTES // piece[0].nbytes
    for row in range(0, len(piece), step or 1):
        yield from _bounded(piece[row : row + step] if step else piece[row])
