"""The bytes of a checkpoint's pieces, read ahead and checked by threads."""

from __future__ import annotations

import contextlib
import errno
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outgrow.checkpoint.files import PagedFile, aligned_bytes
from outgrow.checkpoint.format import Entry, bytes_of
from outgrow.checkpoint.manifest import MAX_PIECE_BYTES, Piece, checksum, damaged
from outgrow.errors import InputError
from outgrow.memory.pool import PAGE_BYTES, whole_pages

_AHEAD = 3
_KEPT = 2  # 8-bit codes and their scales are read in turn
_HUGE_PAGE_BYTES = 2 << 20
_RUN_BYTES = 30 << 20
READER_BYTES = (_AHEAD + _KEPT) * MAX_PIECE_BYTES + _HUGE_PAGE_BYTES
_NOT_THE_FILES_FAULT = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Place(NamedTuple):
    path: Path
    file: PagedFile
    entry: Entry

    @property
    def buffer_bytes(self) -> int:
        return whole_pages(self.entry.offset % PAGE_BYTES + self.entry.nbytes)


def _in_huge_pages(nbytes: int) -> int:
    """A direct read into small pages is many requests, and was less than half as fast."""
    return nbytes if nbytes < _HUGE_PAGE_BYTES else -(-nbytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES


class PieceReader:
    def __init__(self, places: Mapping[Piece, Place]) -> None:
        self._places = places
        self._threads = ThreadPoolExecutor(_AHEAD, "outgrow-load")
        self._checked: set[Piece] = set()
        self._expected: deque[Piece] = deque()
        self._coming: deque[tuple[Piece, Future[Tensor], Tensor]] = deque()
        self._kept: dict[Piece, tuple[Tensor, Tensor]] = {}
        self._held: dict[Piece, Tensor] = {}
        self._holding: list[Tensor] = []
        each, count = max((place.buffer_bytes for place in places.values()), default=PAGE_BYTES), _AHEAD + _KEPT
        self._idle = list(aligned_bytes(_in_huge_pages(count * each))[: count * each].split(each))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self._coming, self._kept, self._idle, self._held, self._holding):
            held.clear()

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Reads ahead along the pieces that the next calls will need, in their order. Others are read on demand."""
        for piece in pieces:
            if piece not in self._held and (not self._expected or self._expected[-1] != piece):
                self._expected.append(piece)

    def check(self, pieces: Iterable[Piece]) -> None:
        """Reads those that have not been read yet."""
        self.expect(pieces := [piece for piece in pieces if piece not in self._checked])
        for piece in pieces:
            self.bytes_of(piece)

    def hold(self, pieces: Iterable[Piece], room_bytes: int, allocate: Callable[[int], Tensor]) -> None:
        """Checks pieces, and keeps as many as there is room for, while that is faster than reading them again."""
        sizes = {piece: self._places[piece].buffer_bytes for piece in pieces}
        left, waiting, coming = sum(sizes.values()), deque(sizes), dict[Piece, Future[Tensor]]()
        read_seconds = None  # for a byte
        while waiting and (size := min(_RUN_BYTES, room_bytes, _in_huge_pages(left))) >= sizes[waiting[0]]:
            start, room_bytes = time.perf_counter(), room_bytes - size
            self._holding.append(free := allocate(size))
            mapped = time.perf_counter()
            while waiting and (nbytes := sizes[waiting[0]]) <= len(free):
                piece = waiting.popleft()
                coming[piece] = self._threads.submit(self._fetch, piece, free[:nbytes])
                free, left = free[nbytes:], left - nbytes
            if read_seconds is None:
                futures.wait(coming.values())
                read_seconds = (time.perf_counter() - mapped) / size
            # In a virtual machine, memory that the host has yet to provide can be slower than reading twice.
            if mapped - start > read_seconds * size:
                break
        self._held |= {piece: future.result() for piece, future in coming.items()}
        self._checked.update(coming)
        self.check(sizes)

    def bytes_of(self, piece: Piece) -> Tensor:
        """Valid until the next call."""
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

    def _forget(self, new: Piece) -> None:
        if new in self._kept or len(self._kept) == _KEPT:
            self._idle.append(self._kept.pop(new if new in self._kept else next(iter(self._kept)))[1])

    def _read_ahead(self) -> None:
        while self._expected and len(self._coming) < _AHEAD:
            piece, buffer = self._expected.popleft(), self._idle.pop()
            self._coming.append((piece, self._threads.submit(self._fetch, piece, buffer), buffer))

    def _fetch(self, piece: Piece, buffer: Tensor) -> Tensor:
        path, file, entry = self._places[piece]
        start = entry.offset % PAGE_BYTES
        end = start + entry.nbytes
        pages = bytes_of(buffer)[: whole_pages(end)]
        with reading(path):
            if not file.read(pages, entry.offset - start, end):
                raise damaged(path, "it was cut while it was being read")
        if checksum(pages[start:end]) != piece.checksum:
            raise damaged(path, f"{piece.name}{piece.box} does not match its checksum")
        return buffer[start:end].clone() if start % entry.dtype.itemsize else buffer[start:end]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise damaged(path, "it is missing" if error.errno == errno.ENOENT else f"{error.strerror}") from error
