"""A checkpoint's manifest, as docs/checkpoints.md specifies it. It is released: what it accepts may never shrink."""

import bisect
import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
import xxhash

from outgrow.errors import InputError
from outgrow.formats.files import open_regular
from outgrow.formats.safetensors import DTYPES
from outgrow.layout import Box

FORMAT = 2  # the newest; a checkpoint that names no base is written in format 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 128 << 20
MAX_PIECE_BYTES = 4 << 20
MAX_CUT_DIMS = 6
DATA_FILE = re.compile(r"[0-9a-f]{16}-rank[0-9]{1,9}(-frozen)?\.safetensors")
SIGNATURE = re.compile(rb'\s*\{\s*"kind"\s*:\s*"outgrow checkpoint"\s*,\s*"format"\s*:\s*([0-9]{1,9})')
_CHECKSUM = re.compile(r"[0-9a-f]{32}")


class DamagedCheckpointError(InputError):
    """A checkpoint's own files are cut, altered or missing."""


def damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {cause}. Restore it, or use an earlier checkpoint.")


def folder_named(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"A checkpoint's path must name a folder; got {path!r:.60}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether the folder was written as a checkpoint, whole or not."""
    folder = folder_named(path)
    with contextlib.suppress(OSError), open_regular(folder / MANIFEST) as file:
        if SIGNATURE.match(file.read(256)):
            return True
    with contextlib.suppress(OSError):
        return any(map(DATA_FILE.fullmatch, os.listdir(folder)))
    return False


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class PieceRecord(NamedTuple):
    """One box of the tensor `name`, which is one entry of a safetensors file."""

    name: str
    file: str
    box: Box
    checksum: str


def key_of(name: str, box: Box) -> str:
    return f"{name}@{','.join(map(str, box.start))}"


@dataclass(frozen=True)
class TensorRecord:
    """A whole tensor of a checkpoint. Its `pieces` cover it exactly once, and are sorted by where they start."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: tuple[PieceRecord, ...]

    @functools.cached_property
    def _most_rows(self) -> int:
        return max((piece.box.shape[0] for piece in self.pieces), default=0)

    def meeting(self, box: Box) -> Sequence[PieceRecord]:
        """The pieces that hold any of the box."""
        if not self.shape:
            return self.pieces
        first, end = (
            bisect.bisect_left(self.pieces, row, key=lambda piece: piece.box.start[0])
            for row in (box.start[0] - self._most_rows + 1, box.start[0] + box.shape[0])
        )
        return [piece for piece in self.pieces[first:end] if piece.box.intersect(box).numel]


class FileRecord(NamedTuple):
    nbytes: int
    header_checksum: str


class BaseFile(NamedTuple):
    name: str
    nbytes: int
    checksum: str


@dataclass(frozen=True)
class BaseRecord:
    """The model in the folder `path`, whose files hold the `keys` of the state dict that a checkpoint leaves out.

    Those in `quantized` have the values that the option `quantize` makes of the files'.
    """

    path: str
    files: tuple[BaseFile, ...]
    keys: tuple[str, ...]
    quantized: tuple[str, ...]
    quantize: str | None  # None if it changed no weight

    def as_json(self) -> dict[str, Any]:
        files = [{"name": file.name, "bytes": file.nbytes, "checksum": file.checksum} for file in self.files]
        return {"path": self.path, "files": files, "keys": self.keys, self.quantize or "nf4": self.quantized}


@dataclass(frozen=True)
class Manifest:
    """A parsed manifest. `state` is what was saved, as `values.encode` writes it."""

    files: Mapping[str, FileRecord]
    tensors: Mapping[str, TensorRecord]
    state: Mapping[str, Any]
    base: BaseRecord | None


def dump(document: Mapping[str, Any]) -> bytes:
    """JSON whose first line holds the checksum of all others."""
    rest = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()[1:] + b"\n"
    return _first_line(2 if "base" in document else 1, rest) + rest


def _first_line(version: int, rest: bytes) -> bytes:
    return f'{{"kind":"outgrow checkpoint","format":{version},"checksum":"{checksum(rest)}",\n'.encode()


def check_format(text: bytes, path: Path) -> None:
    if (signature := SIGNATURE.match(text)) and (version := int(signature[1])) > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this outgrow's format {FORMAT}. Upgrade outgrow.")


def parse(text: bytes, path: Path) -> Manifest:
    """Checks all that can be checked without the other files."""
    check_format(text, path)
    start = text.find(b"\n") + 1
    signature = SIGNATURE.match(text)
    if signature is None or not int(signature[1]) or text[:start] != _first_line(int(signature[1]), text[start:]):
        raise damaged(path, "it does not match its checksum")
    try:
        return _manifest(json.loads(text.decode()))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{error}"[:300]) from None


def _manifest(document: Any) -> Manifest:
    match document:
        case {"files": list(listed), "tensors": dict(tensors), "state": dict(state)}:
            files = dict(map(_file, listed))
            if len(files) != len(listed):
                raise ValueError("it lists a file twice")
            names = list(files)
            if document["format"] == 1 and "base" in document:
                raise ValueError("format 1 cannot name a base")
            records = {name: _tensor(name, fields, names) for name, fields in tensors.items()}
            return Manifest(files, records, state, _base(document.get("base")) if document["format"] > 1 else None)
    raise ValueError("it lacks the files, the tensors or the state")


def _base(fields: Any) -> BaseRecord:
    match fields:
        case {"path": str(path), "files": [_, *_] as files, "keys": list(keys)} if "\0" not in path:
            quantize = "int8" if "int8" in fields else "nf4"
            quantized = fields.get(quantize)
            if isinstance(quantized, list) and all(isinstance(key, str) for key in (*keys, *quantized)):
                listed = tuple(map(_base_file, files))
                return BaseRecord(path, listed, tuple(keys), tuple(quantized), quantize if quantized else None)
    raise ValueError("its base is malformed")


def _base_file(fields: Any) -> BaseFile:
    match fields:
        case {"name": str(name), "bytes": nbytes, "checksum": str(digest)} if _are_sizes([nbytes]):
            inside = not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
            if inside and "\0" not in name and _CHECKSUM.fullmatch(digest):
                return BaseFile(name, nbytes, digest)
    raise ValueError("an entry for a file of its base is malformed")


def _file(fields: Any) -> tuple[str, FileRecord]:
    match fields:
        case {"name": str(name), "bytes": nbytes, "header": str(header)} if _are_sizes([nbytes]):
            if not DATA_FILE.fullmatch(name):
                raise ValueError(f"{name!r:.100} is not the name of one of its files, and may point outside the folder")
            return name, FileRecord(nbytes, header)
    raise ValueError("an entry for a file is malformed")


def _tensor(name: str, fields: Any, files: Sequence[str]) -> TensorRecord:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "pieces": [*listed]} if dtype in DTYPES and _are_sizes(shape):
            pieces = [_piece(name, piece, files, len(shape), DTYPES[dtype].itemsize) for piece in listed]
            if not tiles([piece.box for piece in pieces], tuple(shape)):
                raise ValueError(f"the pieces of {name!r:.100} do not cover it exactly once")
            pieces.sort(key=lambda piece: piece.box.start)
            return TensorRecord(name, DTYPES[dtype], tuple(shape), tuple(pieces))
    raise ValueError(f"the entry for {name!r:.100} is malformed")


def _piece(name: str, fields: Any, files: Sequence[str], ndim: int, itemsize: int) -> PieceRecord:
    match fields:
        case [file, list(start), list(shape), str(digest)] if (
            _are_sizes([file])
            and file < len(files)
            and len(start) == len(shape) == ndim
            and all(type(n) is int and 0 <= n < 1 << 56 for n in start)
            and _are_sizes(shape)
            and 0 < math.prod(shape) * itemsize <= MAX_PIECE_BYTES
            and _CHECKSUM.fullmatch(digest)
        ):
            return PieceRecord(name, files[file], Box(tuple(start), tuple(shape)), digest)
    raise ValueError(f"a piece of {name!r:.100} is malformed")


def _are_sizes(values: Sequence[Any]) -> bool:
    plain = len(values) <= 64 and all(type(n) is int and 0 <= n < 1 << 56 for n in values)
    return plain and math.prod(filter(None, values)) < 1 << 56


def tiles(boxes: Sequence[Box], shape: tuple[int, ...]) -> bool:
    """Whether boxes that are not empty cover `shape` exactly once.

    A box is the sum of the orthants at its corners, with alternating signs. So they do if their corners cancel the
    whole's, which takes linear time.
    """
    if 0 in shape:
        return not boxes
    dims = [dim for dim, n in enumerate(shape) if any(box.start[dim] or box.shape[dim] != n for box in boxes)]
    if len(dims) > MAX_CUT_DIMS:
        return False
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(dims))]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in ((-1, Box.whole(shape)), *((1, box) for box in boxes)):
        edges = ((box.start[dim], box.start[dim] + box.shape[dim]) for dim in dims)
        for sign, corner in zip(signs, itertools.product(*edges), strict=True):
            corners[corner] += sign * weight
    return not any(corners.values())
