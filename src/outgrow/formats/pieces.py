"""The bytes of a checkpoint's pieces, read ahead and checked by threads."""

from __future__ import annotations

import contextlib
import ctypes
import errno
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.files import PagedFile, aligned_bytes
from outgrow.formats.manifest import MAX_PIECE_BYTES, Piece, checksum, damaged
from outgrow.formats.safetensors import Entry, bytes_of
from outgrow.memory.pool import PAGE_BYTES, whole_pages

_AHEAD = 3
_KEPT = 2  # 8-bit codes and their scales are read in turn
_HUGE_PAGE_BYTES = 2 << 20
_BUFFERS = _AHEAD + _KEPT
_RUN_BYTES = 14 << 20
_LEAD = 12  # pieces, which take about as long to read as a run of the slowest memory takes to come
READER_BYTES = _BUFFERS * MAX_PIECE_BYTES + _HUGE_PAGE_BYTES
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


class Copy(NamedTuple):
    """`out` is contiguous CPU memory for the piece's bytes. Without it, the piece is only checked."""

    piece: Piece
    out: Tensor | None = None


class PieceReader:
    def __init__(self, places: Mapping[Piece, Place]) -> None:
        self._places = places
        self._threads = ThreadPoolExecutor(_BUFFERS, "outgrow-load")
        self._checked: set[Piece] = set()
        self._expected: deque[Piece] = deque()
        self._coming: deque[tuple[Piece, Future[Tensor], Tensor]] = deque()
        self._kept: dict[Piece, tuple[Tensor, Tensor]] = {}
        self._homes: dict[Piece, Tensor] = {}
        self._held: dict[Piece, Tensor] = {}
        self._holding: list[Tensor] = []
        each = max((place.buffer_bytes for place in places.values()), default=PAGE_BYTES)
        self._idle = list(aligned_bytes(_in_huge_pages(_BUFFERS * each))[: _BUFFERS * each].split(each))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self._coming, self._kept, self._idle, self._homes, self._held, self._holding):
            held.clear()

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Reads ahead along the pieces that `bytes_of` will be asked for, in their order. Others are read on demand."""
        for piece in pieces:
            if piece not in self._held and (not self._expected or self._expected[-1] != piece):
                self._expected.append(piece)

    def check(self, pieces: Iterable[Piece]) -> None:
        """Reads those that have not been read yet."""
        self.copy([Copy(piece) for piece in pieces if piece not in self._checked])

    def copy(
        self,
        copies: Sequence[Copy],
        later: Iterable[Piece] = (),
        room_bytes: int = 0,
        allocate: Callable[[int], Tensor] = aligned_bytes,
    ) -> None:
        """In any order, on all threads. It also checks what is needed `later`, and keeps what it can of that."""
        futures.wait([future for _, future, _ in self._coming])
        self._idle += [buffer for *_, buffer in (*self._coming, *self._kept.values())]
        for stale in (self._expected, self._coming, self._kept):
            stale.clear()
        to_keep = list(dict.fromkeys(later))
        at_hand = deque(copy for copy in copies if copy.piece in self._held)
        unread = deque([*(copy for copy in copies if copy.piece not in self._held), *map(Copy, to_keep)])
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
        self, pieces: list[Piece], unread: deque[Copy], room_bytes: int, allocate: Callable[[int], Tensor]
    ) -> None:
        """From the last piece backwards, until it nears those that are being read. So the disk never waits for it.

        In a virtual machine, memory that the host has yet to provide can be slower than reading twice.
        """
        sizes = [self._places[piece].buffer_bytes for piece in pieces]
        left, housed = sum(sizes), 0
        while sizes and len(unread) > housed + _LEAD:
            if (size := min(_RUN_BYTES, room_bytes, _in_huge_pages(left))) < sizes[-1]:
                return
            self._holding.append(free := allocate(size))
            while sizes and sizes[-1] <= len(free):
                nbytes, housed = sizes.pop(), housed + 1
                self._homes[pieces[-housed]], free, left = free[:nbytes], free[nbytes:], left - nbytes
            room_bytes -= size

    def _work(self, unread: deque[Copy], at_hand: deque[Copy], buffer: Tensor) -> None:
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

    def _place(self, at_hand: deque[Copy]) -> None:
        for piece, out in _taken_from(at_hand):
            _move(self._held[piece], out)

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
            if not file.read_all(pages, entry.offset - start, end):
                raise damaged(path, "it was cut while it was being read")
        if checksum(pages[start:end]) != piece.checksum:
            raise damaged(path, f"{piece.name}{piece.box} does not match its checksum")
        return buffer[start:end].clone() if start % entry.dtype.itemsize else buffer[start:end]


def _taken_from(shared: deque[Copy]) -> Iterator[Copy]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()


def _move(data: Tensor, out: Tensor | None) -> None:
    if out is not None:
        if out.nbytes != data.nbytes:
            raise RuntimeError(f"Cannot copy {data.nbytes:,} bytes into {out.nbytes:,}.")
        ctypes.memmove(out.data_ptr(), data.data_ptr(), data.nbytes)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise damaged(path, "it is missing" if error.errno == errno.ENOENT else f"{error.strerror}") from error
