"""Writing files so that a failure leaves the earlier ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from outgrow.errors import DiskError, OutgrowError

_PREFIX = ".outgrow-partial-"


@contextmanager
def staged(folder: Path, nbytes: int) -> Iterator[Path]:
    """Yields an empty folder, whose files replace their namesakes in `folder` once all of them are on disk."""
    stage = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise _failure(folder, nbytes, f"only {free:,} bytes are free")
        stage = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=folder))
        yield stage
        # The largest file goes last, so that weights never appear before the files that describe them.
        files = sorted((path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
        for path in files:
            _sync(path, os.O_RDWR)
        for path in files:
            target = folder / path.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
        if os.name == "posix":
            _sync(folder, os.O_RDONLY)
    except OutgrowError:
        raise
    except OSError as error:
        raise _failure(folder, nbytes, error.strerror or str(error)) from error
    finally:
        if stage:
            shutil.rmtree(stage, ignore_errors=True)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    for stage in folder.glob(f"{_PREFIX}*"):
        pid = stage.name.removeprefix(_PREFIX).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(stage, ignore_errors=True)


def _failure(folder: Path, nbytes: int, cause: str) -> DiskError:
    return DiskError(f"Cannot write {nbytes:,} bytes to {folder}: {cause}. Free some space or choose another folder.")
