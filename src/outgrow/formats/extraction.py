"""A checkpoint to a model's folder, in a stream and without the model."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.export import Output, checked_target, write_export
from outgrow.formats.manifest import MAX_PIECE_BYTES, Saved, cut
from outgrow.formats.reading import Checkpoint
from outgrow.formats.sources import CONFIG_FILE
from outgrow.layout import Box

# Relative, and with no part that is hidden or leads upwards.
_FILE_NAME = re.compile(r"\w[\w.+ -]{0,200}(/\w[\w.+ -]{0,200}){0,3}")


def extract(
    checkpoint: Checkpoint,
    path: str | os.PathLike[str],
    dtype: torch.dtype | None,
    *,
    merge: bool = False,
    files: Mapping[str, bytes] | None = None,
) -> None:
    """What `og.export` would have written, with `files` beside it. Only the weights are read, and they are checked."""
    path, as_file = checked_target(path, dtype)
    with checkpoint.checking():
        saved, description = checkpoint.section("model"), checkpoint.section("export")
        if (folder := description["merged" if merge else "own"]) is None:
            raise InputError(
                f"{checkpoint.folder} holds no LoRA adapter that can be merged. Export it without merging."
                if merge
                else f"{checkpoint.folder} does not describe its model's folder. Use og.load(), then og.export()."
            )
        parameters = set(description["parameters"])

        def output(key: str) -> Output:
            tensor = checkpoint.tensors[saved[key].name]
            products = [_product(checkpoint, saved, tensor, term) for term in folder["products"].get(key, [])]
            chosen = dtype if dtype and key in parameters and tensor.dtype.is_floating_point else tensor.dtype
            return Output(chosen, tensor.shape, functools.partial(_pieces, checkpoint, tensor, products))

        outputs = {file: {name: output(key) for name, key in keys.items()} for file, keys in folder["weights"].items()}
        small = {**folder["files"], **(files or {})}
        if not all(isinstance(data, bytes) for data in small.values()):
            raise TypeError("the contents of a file are not bytes")
        if odd := [name for name in (*outputs, *small) if not _FILE_NAME.fullmatch(name)]:
            raise ValueError(f"the file name {odd[0]!r:.80} may point outside the folder")
        config = dict(json.loads(small[CONFIG_FILE])) if CONFIG_FILE in small else None

    def describe(stage: Path, main: torch.dtype) -> None:
        if config is not None:
            small[CONFIG_FILE] = json.dumps(_in_dtype(config, main), indent=2).encode() + b"\n"
        for name, data in small.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_bytes(data)

    if not as_file:
        return write_export(path, outputs, describe)
    if len(outputs) != 1:
        raise InputError(f"{checkpoint.folder} holds {len(outputs)} adapters, which need a folder. Name one.")
    return write_export(path.parent, dict(zip([path.name], outputs.values(), strict=True)))


def _in_dtype(config: dict[str, Any], dtype: torch.dtype, depth: int = 0) -> dict[str, Any]:
    parts = {key: _in_dtype(part, dtype, 1) for key, part in config.items() if isinstance(part, dict) and not depth}
    return config | parts | ({"dtype": str(dtype).removeprefix("torch.")} if "dtype" in config else {})


def _product(
    checkpoint: Checkpoint, saved: Mapping[str, Any], weight: Saved, term: Mapping[str, Any]
) -> tuple[Saved, Saved, float, bool]:
    a, b = (checkpoint.tensors[saved[term[factor]].name] for factor in "ab")
    (rank, columns), (rows, inner) = a.shape, b.shape
    if rank != inner or weight.shape != ((columns, rows) if term["transposed"] else (rows, columns)):
        raise ValueError(f"the factors of {weight.name!r:.80} have other shapes than it needs")
    return a, b, float(term["scale"]), bool(term["transposed"])


def _pieces(
    checkpoint: Checkpoint, tensor: Saved, products: list[tuple[Saved, Saved, float, bool]]
) -> Iterator[Tensor]:
    """Sums are made in fp32, whatever the weight was kept in."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if products else tensor.dtype
    factors = []
    for first, second, scale, transposed in products:
        a, b = (checkpoint.whole(factor.name).to(dtype) for factor in (first, second))
        factors.append((a.T, b.T, scale) if transposed else (b, a, scale))
    boxes = list(cut(Box.whole(tensor.shape), MAX_PIECE_BYTES // dtype.itemsize))
    checkpoint.pieces.expect(piece for box in boxes for piece in tensor.meeting(box))
    for box in boxes:
        checkpoint.read(tensor, box, values := torch.empty(box.shape, dtype=dtype, device="cpu"))
        for left, right, scale in factors:
            rows, columns = box.slices()
            values.addmm_(left[rows], right[:, columns], alpha=scale)
        yield values
