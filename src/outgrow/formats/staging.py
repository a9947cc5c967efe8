"""Writing files so that a failure leaves the earlier ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from outgrow import system
from outgrow.errors import DiskError, OutgrowError
from outgrow.formats.files import lock, make_folder, open_regular, sync

STAGE_PREFIX = ".outgrow-partial-"
REMOVED = "removed"
_LOCK = "lock"


class Stage:
    """A hidden folder in `parent` for unfinished work. If its process dies, the next one made there removes it."""

    def __init__(self, parent: Path) -> None:
        make_folder(parent)
        remove_abandoned(parent)
        self.root = Path(tempfile.mkdtemp(prefix=f"{STAGE_PREFIX}{os.getpid()}-", dir=parent))
        self._lock = None
        try:
            self.root.chmod(parent.stat().st_mode & 0o7777 | 0o700)
            files_in(self.root).mkdir()
            if os.name == "posix":
                # It gets its name only once it is held, so that nobody finds it free.
                self._lock = open_regular(self.root / "unlocked", "x")
                if lock(self._lock.fileno()):
                    os.rename(self._lock.name, self.root / _LOCK)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        if self._lock is not None:
            self._lock.close()
        _remove(self.root)


def files_in(stage: Path) -> Path:
    return stage / "files"


def remove_abandoned(folder: Path) -> None:
    for stage in folder.glob(f"{STAGE_PREFIX}*"):
        free = None
        with suppress(OSError), open_regular(stage / _LOCK, "r+") as file:
            free = lock(file.fileno())
        # A lock tells more than a process id, which a restarted container or another machine may have again.
        pid = stage.name.removeprefix(STAGE_PREFIX).partition("-")[0]
        dead = pid.isdecimal() and len(pid) < 10 and not psutil.pid_exists(int(pid))
        if pid == REMOVED or (dead if free is None else free):
            _remove(stage)


def _remove(stage: Path) -> None:
    if not stage.is_symlink():
        for folder in (files_in(stage), stage):  # the lock outlasts all that is large
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing_to(folder: Path, nbytes: int) -> Iterator[None]:
    """Turns the system's errors into one that names the folder and, unless that is 0, all the space needed."""
    try:
        yield
    except OutgrowError:
        raise
    except OSError as error:
        amount = f" {nbytes:,} bytes" if nbytes else ""
        raise DiskError(
            f"Cannot write{amount} to {folder}: {error.strerror or error}. Free some space or choose another "
            "folder. What was there before is unchanged."
        ) from error


def _check_not_open(targets: list[Path]) -> None:
    """Windows replaces no file that is open. Finding one halfway would leave old and new files mixed."""
    for target in filter(Path.exists, targets if system.WINDOWS else ()):
        try:
            system.retry_while_open(os.rename, target, target)
        except PermissionError as error:
            raise DiskError(
                f"Cannot replace {target}: a program has it open, as this one does if its model was loaded from "
                "there. Close it, or choose another folder. What was there before is unchanged."
            ) from error


@contextmanager
def staged(folder: Path, nbytes: int) -> Iterator[Path]:
    """Yields an empty folder, whose files replace their namesakes in `folder` once all of them are on disk."""
    with writing_to(folder, nbytes):
        stage = Stage(folder)
        try:
            if (free := shutil.disk_usage(folder).free) < nbytes:
                raise OSError(f"only {free:,} bytes are free")
            yield (new := files_in(stage.root))
            # The largest file goes last, so that weights never appear before the files that describe them.
            files = sorted((path for path in new.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
            targets = [folder / path.relative_to(new) for path in files]
            for path in files:
                sync(path)
            _check_not_open(targets)
            for path, target in zip(files, targets, strict=True):
                make_folder(target.parent)
                system.retry_while_open(os.replace, path, target)
            for parent in {target.parent for target in targets}:
                sync(parent)
        finally:
            stage.remove()
