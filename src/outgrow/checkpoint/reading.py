"""An open checkpoint. Every byte that it hands out has just been checked against its checksum."""

from __future__ import annotations

import contextlib
import errno
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outgrow.checkpoint import values
from outgrow.checkpoint.files import PagedFile, aligned_bytes, open_regular
from outgrow.checkpoint.folders import folder_named, is_checkpoint
from outgrow.checkpoint.format import Entry, bytes_of, read_header
from outgrow.checkpoint.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    MAX_PIECE_BYTES,
    Manifest,
    Piece,
    Saved,
    check_format,
    checksum,
    damaged,
    parse,
)
from outgrow.errors import InputError, OutgrowError
from outgrow.layout import Box
from outgrow.memory.pool import PAGE_BYTES, whole_pages

_AHEAD = 3
_KEPT = 2  # 8-bit codes and their scales are read in turn
_NOT_THE_FILES_FAULT = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
READER_BYTES = (_AHEAD + _KEPT) * (MAX_PIECE_BYTES + 2 * PAGE_BYTES)


class Checkpoint:
    """Opening checks the manifest, and each file's size and header. The files stay open, so a save may replace them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = folder_named(path)
        manifest = _read_manifest(self.folder)
        self.tensors, self.state = manifest.tensors, manifest.state
        self.identity = min(manifest.files, default="")  # each save names its files afresh
        self.checked: set[Piece] = set()
        self._files: dict[str, PagedFile] = {}
        self._offsets: dict[Piece, int] = {}
        self._threads = ThreadPoolExecutor(_AHEAD, "outgrow-load")
        self._expected: deque[Piece] = deque()
        self._coming: deque[tuple[Piece, Future[Tensor], Tensor]] = deque()
        self._kept: dict[Piece, tuple[Tensor, Tensor]] = {}
        self._idle: list[Tensor] = []
        self._held: dict[Piece, Tensor] = {}
        self._holding: list[Tensor] = []
        self._wholes: dict[str, Tensor] = {}
        try:
            self._open_files(manifest)
            with self.checking():
                if unknown := set(values.names_in(self.state)) - self.tensors.keys():
                    raise ValueError(f"it refers to the missing tensor {unknown.pop()!r:.100}")
        except BaseException:
            self.close()
            raise
        largest = max((p.box.numel * t.dtype.itemsize for t in self.tensors.values() for p in t.pieces), default=0)
        self._buffer_bytes = largest + 2 * PAGE_BYTES

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self._coming, self._kept, self._idle, self._held, self._holding, self._wholes):
            held.clear()
        for file in self._files.values():
            file.close()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """For code that takes the manifest's state apart: what it trips over is damage."""
        try:
            yield
        except OutgrowError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
            raise damaged(self.folder / MANIFEST, f"its state is malformed ({error!r:.200})") from error

    def _open_files(self, manifest: Manifest) -> None:
        wanted: dict[str, list[Piece]] = {name: [] for name in manifest.files}
        for saved in self.tensors.values():
            for piece in saved.pieces:
                wanted[piece.file].append(piece)
        for name, (nbytes, header_checksum) in manifest.files.items():
            entries = self._open_file(name, nbytes, header_checksum)
            for piece in wanted[name]:
                entry = entries.pop(piece.key, None)
                if entry is None or (entry.dtype, entry.shape) != (self.tensors[piece.name].dtype, piece.box.shape):
                    raise damaged(self.folder / name, f"it lacks {piece.key!r:.100} as the manifest describes it")
                self._offsets[piece] = entry.offset
            if entries:
                raise damaged(self.folder / name, f"the manifest does not list its {next(iter(entries))!r:.100}")

    def _open_file(self, name: str, nbytes: int, header_checksum: str) -> dict[str, Entry]:
        path = self.folder / name
        with _reading(path), contextlib.ExitStack() as stack:
            file = stack.enter_context(open_regular(path))
            if (size := os.fstat(file.fileno()).st_size) != nbytes:
                raise damaged(path, f"it has {size:,} bytes instead of {nbytes:,}")
            length = int.from_bytes(file.read(8), "little")
            file.seek(0)
            if length > min(size, MAX_MANIFEST_BYTES) or checksum(file.read(8 + length)) != header_checksum:
                raise damaged(path, "its header does not match its checksum")
            file.seek(0)
            try:
                entries = read_header(file)
            except InputError:
                raise damaged(path, "its header is malformed") from None
            self._files[name] = PagedFile(file)
            stack.pop_all()
        return entries

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Reads ahead along the pieces that the next calls will need, in their order. Others are read on demand."""
        for piece in pieces:
            if piece not in self._held and (not self._expected or self._expected[-1] != piece):
                self._expected.append(piece)

    def read(self, saved: Saved, box: Box, out: Tensor) -> None:
        """Fills a tensor of the box's shape, of any dtype, strides and device."""
        for piece in saved.meeting(box):
            shared = piece.box.intersect(box)
            source = self._bytes(piece).view(saved.dtype).view(piece.box.shape)
            out[shared.slices(box)].copy_(source[shared.slices(piece.box)])

    def check(self, pieces: Iterable[Piece]) -> None:
        """Reads those that have not been read yet."""
        self.expect(pieces := [piece for piece in pieces if piece not in self.checked])
        for piece in pieces:
            self._bytes(piece)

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

    def hold(self, pieces: Iterable[Piece], room_bytes: int, allocate: Callable[[int], Tensor]) -> None:
        """Checks pieces, and keeps as many as there is room for, so that they need not be read again."""
        coming, others = {}, []
        for piece in dict.fromkeys(pieces):
            nbytes = whole_pages(piece.box.numel * self.tensors[piece.name].dtype.itemsize + PAGE_BYTES)
            if (room_bytes := room_bytes - nbytes) < 0:
                others.append(piece)
                continue
            self._holding.append(buffer := allocate(nbytes))
            coming[piece] = self._threads.submit(self._fetch, piece, buffer)
        self._held |= {piece: future.result() for piece, future in coming.items()}
        self.checked.update(coming)
        self.check(others)

    def _bytes(self, piece: Piece) -> Tensor:
        """Valid until the next call."""
        if piece in self._held:
            return self._held[piece]
        self._read_ahead()
        if self._coming and self._coming[0][0] == piece:
            self._kept.pop(piece, None)
            self._forget_oldest()
            _, future, buffer = self._coming[0]
            self._kept[piece] = future.result(), buffer
            self._coming.popleft()
            self._read_ahead()
        elif piece not in self._kept:
            self._forget_oldest()
            buffer = self._buffer()
            self._kept[piece] = self._fetch(piece, buffer), buffer
        self._kept[piece] = self._kept.pop(piece)
        self.checked.add(piece)
        return self._kept[piece][0]

    def _forget_oldest(self) -> None:
        if len(self._kept) >= _KEPT:
            self._idle.append(self._kept.pop(next(iter(self._kept)))[1])

    def _read_ahead(self) -> None:
        while self._expected and len(self._coming) < _AHEAD:
            piece, buffer = self._expected.popleft(), self._buffer()
            self._coming.append((piece, self._threads.submit(self._fetch, piece, buffer), buffer))

    def _buffer(self) -> Tensor:
        return self._idle.pop() if self._idle else aligned_bytes(self._buffer_bytes)

    def _fetch(self, piece: Piece, buffer: Tensor) -> Tensor:
        offset, itemsize, path = self._offsets[piece], self.tensors[piece.name].dtype.itemsize, self.folder / piece.file
        start = offset % PAGE_BYTES
        end = start + math.prod(piece.box.shape) * itemsize
        pages = bytes_of(buffer)[: whole_pages(end)]
        with _reading(path):
            if not self._files[piece.file].read(pages, offset - start, end):
                raise damaged(path, "it was cut while it was being read")
        if checksum(pages[start:end]) != piece.checksum:
            raise damaged(path, f"{piece.name}{piece.box} does not match its checksum")
        return buffer[start:end].clone() if start % itemsize else buffer[start:end]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise damaged(path, "it is missing" if error.errno == errno.ENOENT else f"{error.strerror}") from error


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_checkpoint(folder) and not path.exists():
        found = "is not a checkpoint: it has no " + MANIFEST if folder.exists() else "does not exist"
        raise InputError(f"{folder} {found}. Pass a folder that og.save() wrote; og.prepare(weights=) reads others.")
    with _reading(path), open_regular(path) as file:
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
        checkpoint.check(piece for saved in checkpoint.tensors.values() for piece in saved.pieces)
