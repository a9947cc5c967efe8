"""How the ranks finish a save: through files in its stage, since a background thread may make no collectives."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from outgrow.errors import DiskError
from outgrow.formats.staging import files_in

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Rendezvous:
    """`pids` has each rank's process if it is on this machine. `patience` is in seconds without any progress."""

    stage: Path
    index: int
    pids: Sequence[int | None]
    patience: float

    def report(self, report: Any) -> None:
        self._post(f"report-{self.index}", {"value": report})

    def report_failure(self, error: BaseException) -> bool:
        """Whether even that could be written."""
        with contextlib.suppress(OSError):
            for file in files_in(self.stage).glob(f"*-rank{self.index}[.-]*"):  # makes room for the report
                file.unlink()
            self._post(f"report-{self.index}", {"failure": f"{error}"})
            return True
        return False

    def reports(self) -> list[Any]:
        """For the first rank. It waits for all even if one has failed, so that none is still writing afterwards."""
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
        os.replace(draft, self.stage / name)

    def _receive(self, name: str, sender: int) -> Any:
        self._wait(name, sender, present=True)
        return json.loads((self.stage / name).read_text())

    def _wait(self, name: str, index: int, *, present: bool) -> None:
        seen, since, pause = None, time.monotonic(), _POLL_SECONDS / 8
        while True:
            alive = _lives(self.pids[index])
            if (name in os.listdir(self.stage)) == present:  # a listing makes a network file system look again
                return
            if time.monotonic() - since > self.patience:
                if (now := self._progress()) == seen:
                    raise DiskError(f"og.save(): rank {index} wrote nothing to {self.stage} for {self.patience:g} s.")
                seen, since = now, time.monotonic()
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
