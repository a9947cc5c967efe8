"""A run's folder: who may write to it, and run.json, which says whose it is."""

import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from outgrow.errors import DiskError, InputError
from outgrow.formats.files import has_appeared, make_folder
from outgrow.llm.options import CHECKPOINTS_FOLDER, Options
from outgrow.llm.run.crew import Crew
from outgrow.llm.run.identity import Identity
from outgrow.llm.stopping import StopRequest, stop_signals

RECORD_FILE = "run.json"
_FORMAT = 1
_LOCK_FILE = ".lock"
# The ranks of a launcher that was killed take a moment to follow it.
_LOCK_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Record:
    identity: Identity
    finished: bool = False

    @classmethod
    def from_json(cls, stored: Any) -> "Record":
        identity = Identity(settings=dict(stored["identity"]["settings"]), parameters=stored["identity"]["parameters"])
        return cls(identity=identity, finished=stored["finished"] is True)

    def write(self, out: Path) -> None:
        partial = out / f".{RECORD_FILE}.partial"
        try:
            with partial.open("w") as file:
                json.dump({"format": _FORMAT} | dataclasses.asdict(self), file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, out / RECORD_FILE)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            raise DiskError(f"Cannot write {out / RECORD_FILE}: {error.strerror}. Free some space.") from error


def read_record(out: Path) -> Record | None:
    """None also where it is damaged: each checkpoint says whose it is too."""
    try:
        stored = json.loads((out / RECORD_FILE).read_bytes())
        if stored["format"] <= _FORMAT:
            return Record.from_json(stored)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    raise InputError(f"A newer outgrow wrote {out / RECORD_FILE}. Upgrade, or choose another --out.")


@contextmanager
def claimed(options: Options, crew: Crew) -> Iterator[None]:
    """Keeps other runs out. The system drops the lock however this one ends. A refused run leaves no folder."""
    with ExitStack() as claim:
        with crew.together():
            options.check_paths(writes=crew.rank == 0)
            if crew.rank == 0:
                claim.enter_context(_locked(options.out))
        yield


def seen_by_all(out: Path, crew: Crew) -> bool:
    """Whether every rank's --out is the first rank's folder, as checkpoints need."""
    if crew.size == 1:
        return True
    mark = out / crew.gather(f".outgrow-partial-mark-{secrets.token_hex(8)}")[0]
    with crew.together():
        if crew.rank == 0:
            mark.touch()
    seen = all(crew.gather(has_appeared(mark)))
    if crew.rank == 0:
        mark.unlink()
    return seen


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    made = [path for path in (out.absolute(), *out.absolute().parents) if not os.path.lexists(path)]
    make_folder(out)
    lock = filelock.FileLock(out / _LOCK_FILE, timeout=_LOCK_PATIENCE_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"A run that is still going uses {out}. Stop it first, or choose another --out.") from None
    try:
        _sweep(out)
        yield
    finally:
        if not (out / RECORD_FILE).exists():
            # The run is ending already, and a launcher may send its signal just now.
            with StopRequest(lambda: None).listening(stop_signals()), suppress(OSError):
                (out / _LOCK_FILE).unlink()
                for folder in made:
                    folder.rmdir()
        lock.release()


def _sweep(out: Path) -> None:
    """What killed runs were writing. Their process ids prove nothing, since a restarted container has the same."""
    for path in (*out.glob(".outgrow-partial-*"), *out.glob(f"{CHECKPOINTS_FOLDER}/.outgrow-partial-*")):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
