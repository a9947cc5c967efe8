"""A Trainer's `checkpoint-N` is written in parts. The last is `trainer_state.json`, which shows that it is finished."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outgrow.formats.staging import staged

STATE_FOLDER = "state"


def is_finished(folder: Path) -> bool:
    return all((folder / name).exists() for name in (STATE_FOLDER, "trainer_state.json"))


def newest_finished(run: Path) -> str | None:
    steps = {path: path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*")}
    for folder in sorted((path for path in steps if steps[path].isdecimal()), key=lambda path: -int(steps[path])):
        if is_finished(folder):
            return str(folder)
        logging.getLogger("outgrow").warning("Passing over %s, which is not a whole checkpoint of og.Trainer.", folder)
    return None


@contextlib.contextmanager
def written_durably(state: Any) -> Iterator[None]:
    """The stock code deletes older checkpoints next, while a power cut could still leave this file empty."""
    stock = state.save_to_json

    def save_to_json(path: str) -> None:
        with staged(Path(path).parent, 0) as stage:
            stock(str(stage / Path(path).name))

    state.save_to_json = save_to_json
    try:
        yield
    finally:
        del state.save_to_json
