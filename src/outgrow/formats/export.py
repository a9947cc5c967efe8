"""A model to plain safetensors, one piece at a time."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats import huggingface
from outgrow.formats.safetensors import DTYPE_NAMES, encode_header, main_dtype
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, MODEL_FILE
from outgrow.formats.spool import Spool
from outgrow.formats.staging import staged
from outgrow.formats.stored import SCRATCH_BYTES

Rows = Callable[[Tensor], Iterator[Tensor]]
"""Yields a state-dict tensor as consecutive plain CPU pieces along dim 0, each valid until the next."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Output(NamedTuple):
    """A tensor of an exported file. `pieces` yields its values in row-major order, each valid until the next."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Tensor]]


def export_model(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | None, rows: Rows) -> None:
    """Writes a file if `path` ends in .safetensors, else a folder. `dtype` applies to floating parameters only."""
    path, as_file = checked_target(path, dtype)
    state = model.state_dict(keep_vars=True)
    parameters = {id(parameter) for parameter in model.parameters()}
    own = {id(tensor) for tensor in state.values()}

    def output(name: str, tensor: Tensor) -> Output:
        _check_exportable(name, tensor)

        def pieces() -> Iterator[Tensor]:
            # Some PEFT methods compute what they save.
            return rows(tensor) if id(tensor) in own else iter([tensor.detach().cpu()])

        chosen = tensor.dtype
        if id(tensor) in parameters and tensor.is_floating_point():
            # Only a piece tells whether it has a master.
            chosen = dtype or (next(iter(pieces()), tensor).dtype if tensor.dtype.itemsize < 4 else tensor.dtype)
        return Output(chosen, tuple(tensor.shape), pieces)

    files = {path.name: state} if as_file else huggingface.tensors_by_file(model, state)
    outputs = {file: {name: output(name, t) for name, t in tensors.items()} for file, tensors in files.items()}
    if as_file:
        return write_export(path.parent, outputs)
    return write_export(path, outputs, lambda stage, main: huggingface.save_descriptions(model, stage, main))


def checked_target(path: str | os.PathLike[str], dtype: torch.dtype | None) -> tuple[Path, bool]:
    """The path, and whether it names a file."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"export(): dtype is {dtype!r}. Pass None or one of {', '.join(map(str, _DTYPES))}.")
    path = Path(path).expanduser()
    as_file = path.suffix == ".safetensors"
    if path.exists() and path.is_dir() == as_file:
        kind, wanted = ("a folder", "a file") if as_file else ("a file", "a folder")
        raise InputError(f"export(): {path} is {kind}, but its name asks for {wanted}. Choose another path.")
    return path, as_file


def write_export(
    folder: Path,
    files: Mapping[str, Mapping[str, Output]],
    describe: Callable[[Path, torch.dtype], None] = lambda stage, main: None,
) -> None:
    """`describe` adds the small files to the folder that it is given, for weights that are mainly of that dtype."""
    if MODEL_FILE in files and (folder / ADAPTER_CONFIG_FILE).exists():
        raise InputError(f"export(): {folder} holds an adapter, which would load on top of this model. Choose another.")
    headers = {file: encode_header({n: o[:2] for n, o in outputs.items()}) for file, outputs in files.items()}
    sizes = {file: len(head) + sum(e.nbytes for e in entries.values()) for file, (head, entries) in headers.items()}
    with staged(folder, sum(sizes.values())) as stage, contextlib.closing(Spool()) as spool:
        describe(stage, main_dtype(output[:2] for outputs in files.values() for output in outputs.values()))
        pretrained = MODEL_FILE in files and (stage / CONFIG_FILE).exists()
        for file, (header, entries) in headers.items():
            (stage / file).parent.mkdir(parents=True, exist_ok=True)
            values = (dense for name in entries for dense in _dense(name, files[file][name]))
            spool.write(stage / file, sizes[file], itertools.chain([header], values))
        spool.finish()
    if pretrained:
        # Tools that load every shard of a folder would mix an earlier model into this one.
        for stale in (folder / INDEX_FILE, *folder.glob("model-?????-of-?????.safetensors")):
            stale.unlink(missing_ok=True)


def _check_exportable(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype not in DTYPE_NAMES or value.layout != torch.strided:
        raise InputError(f"export(): safetensors cannot hold {name!r}. Use og.save(), or og.state_dict().")
    if value.is_meta:
        raise InputError(f"export(): {name!r} has no values yet. Pass weights= to og.prepare() first.")


def _dense(name: str, output: Output) -> Iterator[Tensor]:
    numel = 0
    for piece in output.pieces():
        for part in _bounded(piece.detach()):
            dense = part.to(output.dtype).resolve_conj().contiguous()
            if dense.dtype == torch.float16 != part.dtype and not dense.isinf().equal(part.isinf()):
                raise InputError(f"export(): {name!r} has values beyond the range of fp16. Export in bf16 or fp32.")
            numel += dense.numel()
            yield dense
    if numel != math.prod(output.shape):
        raise RuntimeError(f"export(): got {numel:,} of the {math.prod(output.shape):,} values of {name!r}.")


def _bounded(piece: Tensor) -> Iterator[Tensor]:
    """Views that cover `piece` in order, each small enough to cast or compact."""
    if piece.nbytes <= SCRATCH_BYTES:
        if piece.numel():
            yield piece
        return
    step = SCRATCH_BYTES // piece[0].nbytes
    for row in range(0, len(piece), step or 1):
        yield from _bounded(piece[row : row + step] if step else piece[row])
