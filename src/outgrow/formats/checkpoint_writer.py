"""Writing a checkpoint: each rank's data files, then the manifest, all in a hidden stage that is published at the end.

A save names its data files afresh, so they can stand beside those of the checkpoint that it replaces. One rename of
the manifest then switches from one to the other, on any file system.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import psutil
import torch
from torch import Tensor

from outgrow import system
from outgrow.errors import DiskError, InputError
from outgrow.formats import manifest
from outgrow.formats.files import Spool, lock, sync, unlock
from outgrow.formats.manifest import DATA_FILE, MANIFEST, MAX_PIECE_BYTES, BaseRecord, checksum, is_checkpoint, key_of
from outgrow.formats.safetensors import MAX_HEADER_BYTES, bytes_of, encode_header
from outgrow.formats.staging import REMOVED, STAGE_PREFIX, Stage, files_in, remove_abandoned, writing_to
from outgrow.formats.tensors import cut
from outgrow.layout import Box
from outgrow.memory.pool import whole_pages

_POLL_SECONDS = 0.01


class BoxToWrite(NamedTuple):
    """A box of the tensor `name` that this rank writes. `read` gives its values, valid while they are held."""

    name: str
    dtype: torch.dtype
    box: Box
    read: Callable[[], Tensor]


class DataFile:
    """A safetensors file of a checkpoint, from before it is written until a later save may link to it."""

    def __init__(self, sources: Sequence[BoxToWrite]) -> None:
        # Widest first, which is the order of the header, and aligns them all.
        self.sources = sorted(sources, key=lambda source: -source.dtype.itemsize)
        self.checksums: dict[str, str] = {}  # filled as the sources are read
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
        spool.write(path, self.nbytes, self.header, (dense for _, dense in self._values()))

    def link(self, earlier: DataFile, path: Path) -> bool:
        """Gives the earlier file a second name, if it holds exactly these values and nobody has touched it."""
        if earlier.header != self.header or _stamp(earlier.path) != earlier.stamp:
            return False
        if any(self.checksums[key] != earlier.checksums[key] for key, _ in self._values()):
            return False
        with contextlib.suppress(OSError):  # another file system, or one without hard links
            os.link(earlier.path, path)
            return True
        return False

    def published_as(self, path: Path) -> None:
        self.path = path
        self.stamp = _stamp(path) or ()

    def report(self, name: str) -> dict[str, Any]:
        """What the manifest is to say of the file."""
        pieces = [
            [source.name, box.start, box.shape, self.checksums[key_of(source.name, box)]]
            for source in self.sources
            for box in _pieces(source)
        ]
        return {"name": name, "bytes": self.nbytes, "header": checksum(self.header), "pieces": pieces}


def _pieces(source: BoxToWrite) -> Iterator[Box]:
    return cut(source.box, MAX_PIECE_BYTES // source.dtype.itemsize)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def disk_bytes(files: Collection[DataFile], described: Any) -> int:
    """At most what one rank's part of a save takes. `described` is all else that it brings to the manifest."""
    # A piece takes at most twice its entry in a header, once in the rank's report and once in the manifest.
    listing = len(json.dumps(described)) + 2 * sum(len(file.header) for file in files)
    return sum(whole_pages(file.nbytes) for file in files) + 2 * whole_pages(listing)


def manifest_of(reports: Sequence[Mapping[str, Any]], state: Mapping[str, Any], base: BaseRecord | None) -> bytes:
    """The manifest, from each rank's "tensors", "files" and "random" state. Refuses one that would not load."""
    tensors: dict[str, Any] = {}
    files: list[dict[str, Any]] = []
    for report in reports:
        for name, description in report["tensors"].items():
            tensors.setdefault(name, {**description, "pieces": []})
        for file in report["files"]:
            for name, *piece in file["pieces"]:
                tensors[name]["pieces"].append([len(files), *piece])
            files.append({key: file[key] for key in ("name", "bytes", "header")})
    state = {**state, "random": [report["random"] for report in reports]}
    document: dict[str, Any] = {"files": files, "state": state, "tensors": tensors}
    if base is not None:
        document["base"] = base.as_json()
    text = manifest.dump(document)
    if len(text) > (limit := manifest.MAX_MANIFEST_BYTES):
        advice = "Pass large values in extra= as tensors or bytes."
        raise InputError(f"og.save(): the manifest would take {len(text):,} bytes, of at most {limit:,}. {advice}")
    try:
        manifest.parse(text, Path(MANIFEST))
    except InputError as error:
        raise InputError(f"og.save(): the ranks do not hold one model and optimizer between them. {error}") from None
    return text


def begin(folder: Path) -> Stage:
    """Somewhere to write the checkpoint that is to be `folder`, on the same file system."""
    _check_replaceable(folder)
    remove_abandoned(folder.parent)
    return Stage(folder if folder.exists() else folder.parent)


def _check_replaceable(folder: Path) -> None:
    if folder.exists() and not is_checkpoint(folder):
        if not folder.is_dir():
            raise InputError(f"og.save(): {folder} is a file, and a checkpoint is a folder. Choose another path.")
        if others := sorted(name for name in os.listdir(folder) if not name.startswith(STAGE_PREFIX)):
            raise InputError(
                f"og.save(): {folder} holds {others[0]!r} and is not a checkpoint, so it is left alone. Choose a new "
                "or empty folder."
            )


def publish(stage: Path, folder: Path, text: bytes) -> None:
    """Makes a stage, whose data files are on the disk, the checkpoint `folder`. That is durable once this returns."""
    new = files_in(stage)
    names = set(os.listdir(new))
    (new / MANIFEST).write_bytes(text)
    sync(new / MANIFEST)
    if not folder.exists():
        sync(new)
        try:
            system.retry_while_open(os.rename, new, folder)
            return sync(folder.parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another save was faster
                raise
    with _alone_in(folder):
        _check_replaceable(folder)
        try:
            for name in names:
                system.retry_while_open(os.rename, new / name, folder / name)
            sync(folder)
            system.retry_while_open(os.replace, new / MANIFEST, folder / MANIFEST)
        except BaseException:
            if (new / MANIFEST).exists():  # so the earlier checkpoint still stands
                for name in names:
                    (folder / name).unlink(missing_ok=True)
            raise
        sync(folder)
        for name in set(filter(DATA_FILE.fullmatch, os.listdir(folder))) - names:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
    return None


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Locks the folder, or one of two saves to it could take the other's new files for old ones."""
    with contextlib.ExitStack() as stack:
        if system.WINDOWS:  # which locks only files
            name = checksum(os.fsencode(os.path.normcase(folder.resolve())))
            stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), f"outgrow-{name}.lock")))
        else:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            stack.callback(unlock, descriptor)
            lock(descriptor, wait=True)
        yield


def remove_checkpoint(path: str | os.PathLike[str]) -> None:
    """Deletes a checkpoint. It loses its name first, so a kill never leaves half a checkpoint under that."""
    folder = manifest.folder_named(path)
    if not is_checkpoint(folder):
        raise InputError(f"{folder} is not a checkpoint, so it is left alone.")
    # No new folder is needed for it, since this may be what frees a full disk.
    hidden = folder.with_name(f"{STAGE_PREFIX}{REMOVED}-{os.urandom(4).hex()}")
    with writing_to(folder.parent, 0):
        system.retry_while_open(os.rename, folder, hidden)
        sync(folder.parent)
    shutil.rmtree(hidden, ignore_errors=True)


@dataclass(frozen=True)
class Rendezvous:
    """How the ranks finish a save: through files in its stage, since a background thread may make no collectives.

    `pids` has each rank's process if it is on this machine. `patience` is in seconds without any progress.
    """

    stage: Path
    index: int
    pids: Sequence[int | None]
    patience: float

    def report(self, report: Any) -> None:
        self._post(f"report-{self.index}", {"value": report})

    def report_failure(self, error: BaseException) -> bool:
        """Tells the first rank of a failure, and returns whether even that could be written."""
        with contextlib.suppress(OSError):
            for file in files_in(self.stage).glob(f"*-rank{self.index}[.-]*"):  # makes room for the report
                file.unlink()
            self._post(f"report-{self.index}", {"failure": f"{error}"})
            return True
        return False

    def reports(self) -> list[Any]:
        """Every rank's report. Waits for all even if one has failed, so that none is still writing afterwards."""
        messages = [self._receive(f"report-{index}", index) for index in range(len(self.pids))]
        return [_opened(message) for message in messages]

    def conclude(self, commit: Callable[[], None]) -> None:
        """The first rank runs `commit`, and all learn how that went."""
        if self.index:
            outcome = self._receive("outcome", 0)
            (self.stage / f"report-{self.index}").unlink(missing_ok=True)
            return _opened(outcome)  # type: ignore[no-any-return]
        try:
            commit()
        except Exception as error:
            shutil.rmtree(files_in(self.stage), ignore_errors=True)
            self._announce({"failure": f"{error}"})
            raise
        return self._announce({"value": None})

    def _announce(self, outcome: Any) -> None:
        """Returns once the others have taken their reports back, since the stage is removed next."""
        with contextlib.suppress(OSError):
            self._post("outcome", outcome)
            for index in range(1, len(self.pids)):
                with contextlib.suppress(DiskError):
                    self._wait(f"report-{index}", index, present=False)

    def _post(self, name: str, message: Any) -> None:
        (draft := self.stage / f"{name}.draft").write_text(json.dumps(message))
        system.retry_while_open(os.replace, draft, self.stage / name)

    def _receive(self, name: str, sender: int) -> Any:
        self._wait(name, sender, present=True)
        return json.loads(system.retry_while_open(Path.read_text, self.stage / name))

    def _wait(self, name: str, index: int, *, present: bool) -> None:
        seen = None
        since = time.monotonic()
        pause = _POLL_SECONDS / 8
        while True:
            alive = _lives(self.pids[index])
            if (name in os.listdir(self.stage)) == present:  # a listing makes a network file system look again
                return
            if time.monotonic() - since > self.patience:
                if (now := self._progress()) == seen:
                    raise DiskError(f"og.save(): rank {index} wrote nothing to {self.stage} for {self.patience:g} s.")
                seen = now
                since = time.monotonic()
            if not alive:
                raise DiskError(f"og.save(): rank {index} ended before the checkpoint was whole.")
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))

    def _progress(self) -> int:
        with contextlib.suppress(OSError):
            return max((path.stat().st_mtime_ns for path in self.stage.rglob("*")), default=0)
        return 0


def _lives(pid: int | None) -> bool:
    try:
        return pid is None or psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _opened(message: Any) -> Any:
    if "failure" in message:
        raise DiskError(message["failure"])
    return message["value"]
