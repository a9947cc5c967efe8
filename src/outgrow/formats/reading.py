"""An open checkpoint. Every byte that it hands out has just been checked against its checksum."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError, OutgrowError
from outgrow.formats import values
from outgrow.formats.files import PagedFile, open_regular
from outgrow.formats.folders import folder_named, is_checkpoint
from outgrow.formats.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    DataFile,
    Manifest,
    Piece,
    Saved,
    check_format,
    checksum,
    damaged,
    parse,
)
from outgrow.formats.pieces import Copy, PieceReader, Place, reading
from outgrow.formats.safetensors import MAX_HEADER_BYTES, Entry, read_header
from outgrow.layout import Box


class Checkpoint:
    """Opening checks the manifest, and each file's size and header. The files stay open, so a save may replace them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = folder_named(path)
        manifest = _read_manifest(self.folder)
        self.tensors, self.state = manifest.tensors, manifest.state
        self.identity = min(manifest.files, default="")  # each save names its files afresh
        self._wholes: dict[str, Tensor] = {}
        with contextlib.ExitStack() as resources:
            places = self._open_files(manifest, resources)
            with self.checking():
                if unknown := set(values.names_in(self.state)) - self.tensors.keys():
                    raise ValueError(f"it refers to the missing tensor {unknown.pop()!r:.100}")
            self.pieces = resources.enter_context(contextlib.closing(PieceReader(places)))
            self._resources = resources.pop_all()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """For code that takes the manifest's state apart: what it trips over is damage."""
        try:
            yield
        except OutgrowError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
            raise damaged(self.folder / MANIFEST, f"its state is malformed ({error!r:.200})") from error

    def _open_files(self, manifest: Manifest, resources: contextlib.ExitStack) -> dict[Piece, Place]:
        wanted: dict[str, list[Piece]] = {name: [] for name in manifest.files}
        for saved in self.tensors.values():
            for piece in saved.pieces:
                wanted[piece.file].append(piece)
        places = {}
        for name, listed in manifest.files.items():
            with reading(path := self.folder / name):
                entries = _read_entries(path, opened := resources.enter_context(open_regular(path)), listed)
            file = PagedFile(opened)
            for piece in wanted[name]:
                entry = entries.pop(piece.key, None)
                if entry is None or (entry.dtype, entry.shape) != (self.tensors[piece.name].dtype, piece.box.shape):
                    raise damaged(path, f"it lacks {piece.key!r:.100} as the manifest describes it")
                places[piece] = Place(path, file, entry)
            if entries:
                raise damaged(path, f"the manifest does not list its {next(iter(entries))!r:.100}")
        return places

    def read(self, saved: Saved, box: Box, out: Tensor) -> None:
        """Fills a tensor of the box's shape, of any dtype, strides and device."""
        if tuple(out.shape) != box.shape:
            raise RuntimeError(f"Cannot read {saved.name}{box} into a tensor of shape {tuple(out.shape)}.")
        for piece in saved.meeting(box):
            shared = piece.box.intersect(box)
            source = self.pieces.bytes_of(piece).view(saved.dtype).view(piece.box.shape)
            _copy(out[shared.slices(box)], source[shared.slices(piece.box)])

    def whole(self, name: str) -> Tensor:
        saved = self.tensors[name]
        out = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        self.read(saved, Box.whole(saved.shape), out)
        return out

    def section(self, key: str) -> Any:
        """Part of the state, with references in the place of its tensors."""
        with self.checking():
            return values.decode(self.state.get(key), self._whole_once)

    def resolved(self, value: Any) -> Any:
        """With whole tensors on the CPU. One that is named twice is one tensor."""
        with self.checking():
            return values.resolved(value, lambda found: self._whole_once(found.name))  # type: ignore[union-attr]

    def _whole_once(self, name: str) -> Tensor:
        if name not in self._wholes:
            self._wholes[name] = self.whole(name)
        return self._wholes[name]


def plain_copies(saved: Saved, box: Box, out: Tensor) -> list[Copy] | None:
    """What fills `out` with that box, if whole pieces do so byte for byte."""
    copies = []
    for piece in saved.meeting(box):
        if piece.box.intersect(box) != piece.box or not _is_plain(place := out[piece.box.slices(box)], saved.dtype):
            return None
        copies.append(Copy(piece, place))
    return copies


def _is_plain(out: Tensor, dtype: torch.dtype) -> bool:
    alike = type(out) is Tensor and out.is_cpu and out.dtype == dtype and not (out.is_conj() or out.is_neg())
    return alike and out.is_contiguous()


def _copy(out: Tensor, source: Tensor) -> None:
    if _is_plain(out, source.dtype) and source.is_contiguous():
        # PyTorch's threads would take the cores from those that read, and spin between the pieces.
        ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        out.copy_(source)


def _read_entries(path: Path, file: FileIO, listed: DataFile) -> dict[str, Entry]:
    if (size := os.fstat(file.fileno()).st_size) != listed.nbytes:
        raise damaged(path, f"it has {size:,} bytes instead of {listed.nbytes:,}")
    length = int.from_bytes(file.read(8), "little")
    file.seek(0)
    if length > min(size, MAX_HEADER_BYTES) or checksum(file.read(8 + length)) != listed.header_checksum:
        raise damaged(path, "its header does not match its checksum")
    file.seek(0)
    try:
        return read_header(file)
    except InputError:
        raise damaged(path, "its header is malformed") from None


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_checkpoint(folder) and not path.exists():
        found = "is not a checkpoint: it has no " + MANIFEST if folder.exists() else "does not exist"
        raise InputError(f"{folder} {found}. Pass a folder that og.save() wrote; og.prepare(weights=) reads others.")
    with reading(path), open_regular(path) as file:
        too_long = os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES
        text = file.read(256) if too_long else file.readall()
    if too_long:
        check_format(text, path)
        raise damaged(path, f"it is longer than the limit of {MAX_MANIFEST_BYTES:,} bytes")
    return parse(text, path)


def read_extra(path: str | os.PathLike[str]) -> Any:
    """What was passed to `og.save` as `extra`. Of the data, only its own is read and checked."""
    with Checkpoint(path) as checkpoint:
        return checkpoint.resolved(checkpoint.section("extra"))


def verify(path: str | os.PathLike[str]) -> None:
    """Reads every byte, and raises `DamagedCheckpointError` unless all are as they were saved."""
    with Checkpoint(path) as checkpoint:
        checkpoint.pieces.check(piece for saved in checkpoint.tensors.values() for piece in saved.pieces)
