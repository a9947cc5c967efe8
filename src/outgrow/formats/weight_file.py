"""One safetensors file of a model, held open and read a box at a time."""

import ctypes
import functools
import math
import os
import threading
import weakref
from io import FileIO
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from outgrow.errors import DiskError, InputError
from outgrow.formats.files import PagedFile, aligned_bytes
from outgrow.formats.safetensors import HeaderEntry, bytes_of, read_header
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor
from outgrow.layout import Box
from outgrow.memory.pool import PAGE_BYTES, whole_pages

_STAGE_BYTES = 2 << 20  # one huge page
_stages = threading.local()


class WeightFile:
    """The tensors of a file, which any thread may read. With `direct`, reads go past the page cache.

    The file may be moved, replaced or deleted while it is open. If it is written to, the next read raises. It closes
    by itself once nothing refers to it or to its tensors.
    """

    def __init__(self, path: Path, *, direct: bool = False) -> None:
        self.path = Path(os.path.abspath(path))
        try:
            self._file = FileIO(os.fspath(path))
            self.close = weakref.finalize(self, self._file.close)
            self._first_stamp = self._stamp()
            self.entries = read_header(self._file)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.nbytes = self._first_stamp[0]
        self._paged = PagedFile(self._file) if direct else None
        self._seeking = threading.Lock()

    def source(self, name: str) -> LazyTensor:
        return self._source(self.entries[name])

    def raw(self, name: str) -> LazyTensor:
        """A tensor's bytes, flat."""
        entry = self.entries[name]
        return self._source(HeaderEntry(torch.uint8, (entry.nbytes,), entry.offset))

    @functools.cached_property
    def checksum(self) -> str:
        """Of the whole file, as a checkpoint's manifest has it."""
        digest = xxhash.xxh3_128()
        buffer = torch.empty(min(SCRATCH_BYTES, self.nbytes), dtype=torch.uint8, device="cpu")
        for offset in range(0, self.nbytes, len(buffer)):
            part = buffer[: self.nbytes - offset]
            self._read_into(part, offset)
            digest.update(bytes_of(part))
        return digest.hexdigest()

    def is_at_its_path(self) -> bool:
        """Whether opening the path again would give these very bytes."""
        try:
            same = os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))
        except OSError:
            return False
        return same and self._stamp() == self._first_stamp

    def _check_unchanged(self) -> None:
        if self._stamp() != self._first_stamp:
            raise InputError(
                f"{self.path} was changed while the model was reading its weights from it. Restore the file and start "
                "again. A program that overwrites its source must leave out weights_in_place=True."
            )

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _source(self, entry: HeaderEntry) -> LazyTensor:
        return LazyTensor(entry.shape, entry.dtype, functools.partial(self._fill, entry))

    def _fill(self, entry: HeaderEntry, box: Box, out: Tensor) -> None:
        if not entry.shape:
            return self._fill(HeaderEntry(entry.dtype, (1,), entry.offset), Box.whole((1,)), out.unsqueeze(0))
        row_shape = entry.shape[1:]
        row_bytes = math.prod(row_shape) * entry.dtype.itemsize
        first = entry.offset + box.start[0] * row_bytes
        if box.shape[1:] == row_shape and out.dtype == entry.dtype and out.is_cpu and out.is_contiguous():
            return self._read_into(out, first)
        within_row = Box(box.start[1:], box.shape[1:])
        if row_bytes > SCRATCH_BYTES:
            for row in range(len(out)):
                self._fill(HeaderEntry(entry.dtype, row_shape, first + row * row_bytes), within_row, out[row])
            return None
        step = min(len(out), SCRATCH_BYTES // row_bytes)
        scratch = torch.empty((step, *row_shape), dtype=entry.dtype, device="cpu")
        for row in range(0, len(out), step):
            rows = scratch[: len(out) - row]
            self._read_into(rows, first + row * row_bytes)
            out[row : row + step].copy_(rows[:, *within_row.slices()])
        return None

    def _read_into(self, out: Tensor, offset: int) -> None:
        read = self._read_cached if self._paged is None else functools.partial(_read_direct, self._paged)
        try:
            missing = read(out, offset)
        except OSError as error:
            raise DiskError(f"Reading {out.nbytes:,} bytes from {self.path} failed: {error.strerror}.") from error
        if missing:
            raise DiskError(f"{self.path} was cut while it was being read: {missing:,} bytes are missing. Restore it.")
        if self._paged is not None:
            self._check_unchanged()  # after the read, since a writer moves the file's time before its bytes

    def _read_cached(self, out: Tensor, offset: int) -> int:
        """Returns how many bytes the file lacked."""
        rest = bytes_of(out)
        with self._seeking:
            self._file.seek(offset)
            while rest and (count := self._file.readinto(rest)):
                rest = rest[count:]
        return len(rest)


def _read_direct(file: PagedFile, out: Tensor, offset: int) -> int:
    """Returns how many bytes were left unread. Tensors do not begin on a page, so whole pages go through a stage."""
    if not hasattr(_stages, "own"):
        _stages.own = aligned_bytes(_STAGE_BYTES)
    stage = _stages.own
    done = 0
    while done < out.nbytes:
        lead = (offset + done) % PAGE_BYTES
        count = min(out.nbytes - done, _STAGE_BYTES - lead)
        if not file.read_all(bytes_of(stage)[: whole_pages(lead + count)], offset + done - lead, lead + count):
            break
        ctypes.memmove(out.data_ptr() + done, stage.data_ptr() + lead, count)
        done += count
    return out.nbytes - done
