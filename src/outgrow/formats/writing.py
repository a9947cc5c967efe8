"""One rank's share of a checkpoint, to its files; and all ranks' reports, to the manifest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    MAX_PIECE_BYTES,
    checksum,
    cut,
    dump,
    key_of,
    parse,
)
from outgrow.formats.safetensors import DTYPE_NAMES, MAX_HEADER_BYTES, bytes_of, encode_header
from outgrow.formats.spool import Spool
from outgrow.layout import Box


class Source(NamedTuple):
    """A box of the tensor `name` that this rank writes. `read` gives its values, valid while they are held."""

    name: str
    dtype: torch.dtype
    box: Box
    read: Callable[[], Tensor]


@dataclass
class Contents:
    """What one data file holds. `checksums` is filled by whatever reads the sources."""

    sources: Sequence[Source]
    checksums: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Widest first, which is the order of the header, and aligns them all.
        self.sources = sorted(self.sources, key=lambda source: -source.dtype.itemsize)
        shapes = {key_of(s.name, box): (s.dtype, box.shape) for s in self.sources for box in _pieces(s)}
        self.header, entries = encode_header(shapes)
        if len(self.header) > MAX_HEADER_BYTES:
            raise InputError(f"og.save(): {len(entries):,} pieces are more than one file can list. Use more ranks.")
        self.nbytes = len(self.header) + sum(entry.nbytes for entry in entries.values())

    def _values(self) -> Iterator[tuple[str, Tensor]]:
        for source in self.sources:
            values = source.read()
            for box in _pieces(source):
                dense = values[box.slices(source.box)].to("cpu", source.dtype).resolve_conj().resolve_neg().contiguous()
                self.checksums[key := key_of(source.name, box)] = checksum(bytes_of(dense))
                yield key, dense

    def write(self, spool: Spool, path: Path) -> None:
        def stream() -> Iterator[Tensor | bytes]:
            yield self.header
            yield from (dense for _, dense in self._values())

        spool.write(path, self.nbytes, stream())

    def link(self, earlier: Written, path: Path) -> bool:
        """Gives the earlier file a second name, if it holds exactly these values and nobody has touched it."""
        if earlier.header != self.header or _stamp(earlier.path) != earlier.stamp:
            return False
        if any(self.checksums[key] != earlier.checksums[key] for key, _ in self._values()):
            return False
        with contextlib.suppress(OSError):  # another file system, or one without hard links
            os.link(earlier.path, path)
            return True
        return False

    def report(self, name: str) -> dict[str, Any]:
        pieces = [
            [source.name, box.start, box.shape, self.checksums[key_of(source.name, box)]]
            for source in self.sources
            for box in _pieces(source)
        ]
        return {"name": name, "bytes": self.nbytes, "header": checksum(self.header), "pieces": pieces}


def _pieces(source: Source) -> Iterator[Box]:
    return cut(source.box, MAX_PIECE_BYTES // source.dtype.itemsize)


@dataclass(frozen=True)
class Written:
    """A data file of a finished save."""

    path: Path
    stamp: tuple[int, ...] | None
    header: bytes
    checksums: Mapping[str, str]

    @classmethod
    def of(cls, path: Path, contents: Contents) -> Written:
        return cls(path, _stamp(path) or (), contents.header, contents.checksums)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def described(dtype: torch.dtype, shape: Sequence[int]) -> dict[str, Any]:
    return {"dtype": DTYPE_NAMES[dtype], "shape": list(shape)}


def manifest_of(reports: Sequence[Mapping[str, Any]], state: Mapping[str, Any]) -> bytes:
    """Each report has a rank's "tensors", "files" and "random" state. What could not be loaded is refused here."""
    tensors: dict[str, Any] = {}
    files: list[dict[str, Any]] = []
    for report in reports:
        for name, description in report["tensors"].items():
            tensors.setdefault(name, {**description, "pieces": []})
        for file in report["files"]:
            for name, *piece in file["pieces"]:
                tensors[name]["pieces"].append([len(files), *piece])
            files.append({key: file[key] for key in ("name", "bytes", "header")})
    text = dump({"files": files, "state": {**state, "random": [r["random"] for r in reports]}, "tensors": tensors})
    if len(text) > MAX_MANIFEST_BYTES:
        raise InputError(
            f"og.save(): the manifest would take {len(text):,} bytes, and its limit is {MAX_MANIFEST_BYTES:,}. Pass "
            "large values in extra= as tensors or bytes."
        )
    try:
        parse(text, Path(MANIFEST))
    except InputError as error:
        raise InputError(f"og.save(): the ranks do not hold one model and optimizer between them. {error}") from None
    return text
