"""A checkpoint's folder: telling it from others, putting it in place, and removing it.

A save names its data files afresh, so they can stand beside those of the checkpoint that it replaces. One rename of
the manifest then switches from one to the other, on any file system.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from outgrow.errors import InputError
from outgrow.formats.files import lock, open_regular, sync, unlock
from outgrow.formats.manifest import DATA_FILE, MANIFEST, SIGNATURE
from outgrow.formats.staging import REMOVED, STAGE_PREFIX, Stage, files_in, remove_abandoned, writing_to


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


def publish(stage: Path, folder: Path, manifest: bytes) -> None:
    """The stage's data files are on the disk already. Once this returns, so is the checkpoint."""
    new = files_in(stage)
    names = set(os.listdir(new))
    (new / MANIFEST).write_bytes(manifest)
    sync(new / MANIFEST)
    if not folder.exists():
        sync(new)
        try:
            os.rename(new, folder)
            return sync(folder.parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another save was faster
                raise
    with _alone_in(folder):
        _check_replaceable(folder)
        try:
            for name in names:
                os.rename(new / name, folder / name)
            sync(folder)
            os.replace(new / MANIFEST, folder / MANIFEST)
        except BaseException:
            for name in names if (new / MANIFEST).exists() else ():
                (folder / name).unlink(missing_ok=True)
            raise
        sync(folder)
        for name in set(filter(DATA_FILE.fullmatch, os.listdir(folder))) - names:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
    return None


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Of two processes that save to one path, neither may take the other's new files for old ones."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            stack.callback(unlock, descriptor)
            lock(descriptor, wait=True)
        yield


def remove_checkpoint(path: str | os.PathLike[str]) -> None:
    """The folder loses its name first, so a kill never leaves half a checkpoint under it."""
    folder = folder_named(path)
    if not is_checkpoint(folder):
        raise InputError(f"{folder} is not a checkpoint, so it is left alone.")
    # No new folder is needed for it, since this may be what frees a full disk.
    hidden = folder.with_name(f"{STAGE_PREFIX}{REMOVED}-{os.urandom(4).hex()}")
    with writing_to(folder.parent, 0):
        os.rename(folder, hidden)
        sync(folder.parent)
    shutil.rmtree(hidden, ignore_errors=True)
