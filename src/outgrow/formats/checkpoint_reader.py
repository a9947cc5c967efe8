"""Reading a checkpoint. Every byte that is handed out has just been checked against its checksum.

`Checkpoint` opens the folder and gives its state and its tensors. A tensor is stored as pieces, which are boxes of at
most 4 MiB. `PieceReader` fetches them in two ways: `copy` takes many at once, straight to where they belong, and
`bytes_of` gives one at a time, reading ahead along those that `expect` has named.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow.errors import InputError, OutgrowError
from outgrow.formats import manifest, values
from outgrow.formats.files import PagedFile, aligned_bytes, open_regular
from outgrow.formats.manifest import MANIFEST, FileRecord, Manifest, PieceRecord, TensorRecord, checksum, damaged
from outgrow.formats.safetensors import MAX_HEADER_BYTES, HeaderEntry, bytes_of, read_header
from outgrow.formats.tensors import LazyTensor, read_box
from outgrow.formats.values import Reference
from outgrow.layout import Box
from outgrow.memory.pool import PAGE_BYTES, whole_pages
from outgrow.system import HUGE_PAGE_BYTES

_AHEAD = 3
_KEPT = 2  # 8-bit codes and their scales are read in turn
_BUFFERS = _AHEAD + _KEPT
_RUN_BYTES = 14 << 20
_LEAD = 12  # pieces, which take about as long to read as a run of the slowest memory takes to come
READER_BYTES = _BUFFERS * manifest.MAX_PIECE_BYTES + HUGE_PAGE_BYTES
_NOT_THE_FILES_FAULT = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True)
class CheckpointTensor(LazyTensor):
    """A tensor of an open checkpoint, as a source."""

    record: TensorRecord


class Checkpoint:
    """An open checkpoint, whose manifest, file sizes and headers are checked. A save may replace it meanwhile."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = manifest.folder_named(path)
        parsed = _read_manifest(self.folder)
        self.tensors = parsed.tensors
        self.state = parsed.state
        self.base = parsed.base  # None if the checkpoint stands alone
        self.identity = min(parsed.files, default="")  # each save names its files afresh
        self._wholes: dict[str, Tensor] = {}
        with contextlib.ExitStack() as resources:
            locations = self._open_files(parsed, resources)
            with self.checking():
                if unknown := set(values.names_in(self.state)) - self.tensors.keys():
                    raise ValueError(f"it refers to the missing tensor {unknown.pop()!r:.100}")
            self.pieces = resources.enter_context(contextlib.closing(PieceReader(locations)))
            self._resources = resources.pop_all()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Reports as damage whatever the code inside trips over while it takes the state apart."""
        try:
            yield
        except OutgrowError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
            raise damaged(self.folder / MANIFEST, f"its state is malformed ({error!r:.200})") from error

    def _open_files(self, parsed: Manifest, resources: contextlib.ExitStack) -> dict[PieceRecord, _Location]:
        wanted: dict[str, list[PieceRecord]] = {name: [] for name in parsed.files}
        for record in self.tensors.values():
            for piece in record.pieces:
                wanted[piece.file].append(piece)
        locations = {}
        for name, listed in parsed.files.items():
            path = self.folder / name
            with _reading(path):
                opened = resources.enter_context(open_regular(path))
                entries = _read_entries(path, opened, listed)
            file = PagedFile(opened)
            for piece in wanted[name]:
                key = manifest.key_of(piece.name, piece.box)
                entry = entries.pop(key, None)
                if entry is None or (entry.dtype, entry.shape) != (self.tensors[piece.name].dtype, piece.box.shape):
                    raise damaged(path, f"it lacks {key!r:.100} as the manifest describes it")
                locations[piece] = _Location(path, file, entry)
            if entries:
                raise damaged(path, f"the manifest does not list its {next(iter(entries))!r:.100}")
        return locations

    def source(self, name: str, *, in_order: bool = False) -> CheckpointTensor:
        """A tensor by its name. With `in_order`, a read from its start sets off the reading of all its pieces."""
        record = self.tensors[name]

        def fill(box: Box, out: Tensor) -> None:
            if in_order and not any(box.start):
                self.pieces.expect(record.pieces)
            for piece in record.meeting(box):
                shared = piece.box.intersect(box)
                data = self.pieces.bytes_of(piece).view(record.dtype).view(piece.box.shape)
                _copy(out[shared.slices(box)], data[shared.slices(piece.box)])

        return CheckpointTensor(record.shape, record.dtype, fill, record)

    def model_sources(self, *, in_order: bool = False) -> dict[str, LazyTensor]:
        """The dense tensors of the model's state dict, by key, without those that it leaves to its base."""
        with self.checking():
            dense = {key: value for key, value in self.section("model").items() if isinstance(value, Reference)}
        return {key: self.source(reference.name, in_order=in_order) for key, reference in dense.items()}

    def section(self, key: str) -> Any:
        """Part of the state, with references in the place of its tensors."""
        with self.checking():
            return values.decode(self.state.get(key), self._whole_once)

    def resolved(self, value: Any) -> Any:
        """The value with whole CPU tensors in the place of its references. One that is named twice is read once."""
        with self.checking():
            return values.resolved(value, lambda found: self._whole_once(found.name))  # type: ignore[union-attr]

    def _whole_once(self, name: str) -> Tensor:
        if name not in self._wholes:
            self._wholes[name] = read_box(self.source(name))
        return self._wholes[name]


def plain_copies(record: TensorRecord, box: Box, out: Tensor) -> list[PieceCopy] | None:
    """The copies that fill `out` with that box, if whole pieces do so byte for byte."""
    copies = []
    for piece in record.meeting(box):
        if piece.box.intersect(box) != piece.box or not _is_plain(place := out[piece.box.slices(box)], record.dtype):
            return None
        copies.append(PieceCopy(piece, place))
    return copies


def _is_plain(out: Tensor, dtype: torch.dtype) -> bool:
    alike = type(out) is Tensor and out.is_cpu and out.dtype == dtype and not (out.is_conj() or out.is_neg())
    return alike and out.is_contiguous()


def _copy(out: Tensor, source: Tensor) -> None:
    if _is_plain(out, source.dtype) and source.is_contiguous():
        _move(source, out)  # PyTorch's threads would take the cores from those that read, and spin between the pieces.
    else:
        out.copy_(source)


def _read_entries(path: Path, file: FileIO, listed: FileRecord) -> dict[str, HeaderEntry]:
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
    if not manifest.is_checkpoint(folder) and not path.exists():
        found = "is not a checkpoint: it has no " + MANIFEST if folder.exists() else "does not exist"
        raise InputError(f"{folder} {found}. Pass a folder that og.save() wrote; og.prepare(weights=) reads others.")
    with _reading(path), open_regular(path) as file:
        too_long = os.fstat(file.fileno()).st_size > manifest.MAX_MANIFEST_BYTES
        text = file.read(256) if too_long else file.readall()
    if too_long:
        manifest.check_format(text, path)
        raise damaged(path, f"it is longer than the limit of {manifest.MAX_MANIFEST_BYTES:,} bytes")
    return manifest.parse(text, path)


def read_extra(path: str | os.PathLike[str]) -> Any:
    """What was passed to `og.save` as `extra`. Of the data, only its own is read and checked."""
    with Checkpoint(path) as checkpoint:
        return checkpoint.resolved(checkpoint.section("extra"))


def verify(path: str | os.PathLike[str]) -> None:
    """Reads every byte, and raises `DamagedCheckpointError` unless all are as they were saved."""
    with Checkpoint(path) as checkpoint:
        checkpoint.pieces.check(piece for record in checkpoint.tensors.values() for piece in record.pieces)


class _Location(NamedTuple):
    path: Path
    file: PagedFile
    entry: HeaderEntry

    @property
    def buffer_bytes(self) -> int:
        return whole_pages(self.entry.offset % PAGE_BYTES + self.entry.nbytes)


def _in_huge_pages(nbytes: int) -> int:
    """Rounds a large size up. A direct read into small pages is many requests, and less than half as fast."""
    return nbytes if nbytes < HUGE_PAGE_BYTES else nbytes + -nbytes % HUGE_PAGE_BYTES


class PieceCopy(NamedTuple):
    """A piece to read into `out`, which is contiguous CPU memory. Without `out`, it is only checked."""

    piece: PieceRecord
    out: Tensor | None = None


class PieceReader:
    """Reads pieces and checks them, on threads and through a few buffers."""

    def __init__(self, locations: Mapping[PieceRecord, _Location]) -> None:
        self._locations = locations
        self._threads = ThreadPoolExecutor(_BUFFERS, "outgrow-load")
        self._checked: set[PieceRecord] = set()
        self._expected: deque[PieceRecord] = deque()
        self._coming: deque[tuple[PieceRecord, Future[Tensor], Tensor]] = deque()
        self._kept: dict[PieceRecord, tuple[Tensor, Tensor]] = {}
        self._homes: dict[PieceRecord, Tensor] = {}
        self._held: dict[PieceRecord, Tensor] = {}
        self._holding: list[Tensor] = []
        each = max((place.buffer_bytes for place in locations.values()), default=PAGE_BYTES)
        self._idle = list(aligned_bytes(_in_huge_pages(_BUFFERS * each))[: _BUFFERS * each].split(each))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self._coming, self._kept, self._idle, self._homes, self._held, self._holding):
            held.clear()

    def expect(self, pieces: Iterable[PieceRecord]) -> None:
        """Reads ahead along the pieces that `bytes_of` will be asked for, in their order. Others are read on demand."""
        for piece in pieces:
            if piece not in self._held and (not self._expected or self._expected[-1] != piece):
                self._expected.append(piece)

    def check(self, pieces: Iterable[PieceRecord]) -> None:
        """Reads and checks those of the pieces that have not been read yet."""
        self.copy([PieceCopy(piece) for piece in pieces if piece not in self._checked])

    def copy(
        self,
        copies: Sequence[PieceCopy],
        later: Iterable[PieceRecord] = (),
        room_bytes: int = 0,
        allocate: Callable[[int], Tensor] = aligned_bytes,
    ) -> None:
        """Makes the copies, in any order. Also checks the pieces for `later`, and holds `room_bytes` of those."""
        futures.wait([future for _, future, _ in self._coming])
        self._idle += [buffer for *_, buffer in (*self._coming, *self._kept.values())]
        for stale in (self._expected, self._coming, self._kept):
            stale.clear()
        to_keep = list(dict.fromkeys(later))
        at_hand = deque(copy for copy in copies if copy.piece in self._held)
        unread = deque([*(copy for copy in copies if copy.piece not in self._held), *map(PieceCopy, to_keep)])
        workers = [self._threads.submit(self._work, unread, at_hand, buffer) for buffer in self._idle[: len(unread)]]
        try:
            self._find_homes(to_keep, unread, room_bytes, allocate)
            self._place(at_hand)
            futures.wait(workers)
        finally:
            unread.clear()
            at_hand.clear()
            futures.wait(workers)
        for worker in workers:
            worker.result()

    def _find_homes(
        self, pieces: list[PieceRecord], unread: deque[PieceCopy], room_bytes: int, allocate: Callable[[int], Tensor]
    ) -> None:
        """Allocates memory to hold pieces in, from the last backwards, and stops before the disk would wait for it.

        In a virtual machine, memory that the host has yet to provide can be slower than _reading twice.
        """
        sizes = [self._locations[piece].buffer_bytes for piece in pieces]
        left = sum(sizes)
        housed = 0
        while sizes and len(unread) > housed + _LEAD:
            if (size := min(_RUN_BYTES, room_bytes, _in_huge_pages(left))) < sizes[-1]:
                return
            self._holding.append(free := allocate(size))
            while sizes and sizes[-1] <= len(free):
                nbytes = sizes.pop()
                housed += 1
                self._homes[pieces[-housed]] = free[:nbytes]
                free = free[nbytes:]
                left -= nbytes
            room_bytes -= size

    def _work(self, unread: deque[PieceCopy], at_hand: deque[PieceCopy], buffer: Tensor) -> None:
        try:
            for piece, out in _taken_from(unread):
                home = self._homes.get(piece) if out is None else None
                data = self._fetch(piece, buffer if home is None else home)
                if home is not None:
                    self._held[piece] = data
                self._checked.add(piece)
                _move(data, out)
        except BaseException:
            unread.clear()
            raise
        self._place(at_hand)

    def _place(self, at_hand: deque[PieceCopy]) -> None:
        for piece, out in _taken_from(at_hand):
            _move(self._held[piece], out)

    def bytes_of(self, piece: PieceRecord) -> Tensor:
        """The checked bytes of a piece, which are valid until the next call."""
        if piece in self._held:
            return self._held[piece]
        self._read_ahead()
        if self._coming and self._coming[0][0] == piece:
            self._forget(piece)
            _, future, buffer = self._coming[0]
            self._kept[piece] = future.result(), buffer
            self._coming.popleft()
            self._read_ahead()
        elif piece not in self._kept:
            self._forget(piece)
            self._kept[piece] = self._fetch(piece, self._idle[-1]), self._idle.pop()
        self._kept[piece] = self._kept.pop(piece)
        self._checked.add(piece)
        return self._kept[piece][0]

    def _forget(self, new: PieceRecord) -> None:
        if new in self._kept or len(self._kept) == _KEPT:
            self._idle.append(self._kept.pop(new if new in self._kept else next(iter(self._kept)))[1])

    def _read_ahead(self) -> None:
        while self._expected and len(self._coming) < _AHEAD:
            piece = self._expected.popleft()
            buffer = self._idle.pop()
            self._coming.append((piece, self._threads.submit(self._fetch, piece, buffer), buffer))

    def _fetch(self, piece: PieceRecord, buffer: Tensor) -> Tensor:
        path, file, entry = self._locations[piece]
        start = entry.offset % PAGE_BYTES
        end = start + entry.nbytes
        pages = bytes_of(buffer)[: whole_pages(end)]
        with _reading(path):
            if not file.read_all(pages, entry.offset - start, end):
                raise damaged(path, "it was cut while it was being read")
        if checksum(pages[start:end]) != piece.checksum:
            raise damaged(path, f"{piece.name}{piece.box} does not match its checksum")
        return buffer[start:end].clone() if start % entry.dtype.itemsize else buffer[start:end]


def _taken_from(shared: deque[PieceCopy]) -> Iterator[PieceCopy]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()


def _move(data: Tensor, out: Tensor | None) -> None:
    if out is not None:
        if out.nbytes != data.nbytes:
            raise RuntimeError(f"Cannot copy {data.nbytes:,} bytes into {out.nbytes:,}.")
        ctypes.memmove(out.data_ptr(), data.data_ptr(), data.nbytes)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise damaged(path, "it is missing" if error.errno == errno.ENOENT else f"{error.strerror}") from error
