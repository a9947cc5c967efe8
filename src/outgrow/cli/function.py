"""`og.finetune`: the command as a function, for scripts and notebooks."""

import gc
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outgrow.cli.launch import launch, missing_library, stream_downloads
from outgrow.errors import InputError, OutgrowError
from outgrow.llm.options import METRICS_FILE


@dataclass(frozen=True)
class FinetuneResult:
    path: Path
    """The run's folder, which holds the model or the adapter."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of its metrics.jsonl: one dict a step."""


def finetune(model: str | os.PathLike[str], data: Any, out: str | os.PathLike[str], **flags: Any) -> FinetuneResult:
    """Runs `outgrow finetune MODEL DATA --out OUT`. The keywords are its flags, with `_` for `-`.

    `data` is a path, a list of paths, a list of rows or a `datasets.Dataset`. So is `eval`, which may also be a share
    of `data`. Errors are raised, and an interrupt saves a checkpoint before it raises KeyboardInterrupt.
    """
    if missing := missing_library():
        raise InputError(f"og.finetune() needs {missing}. Install outgrow again with its [finetune] extra.")
    from outgrow.cli.config import read_keywords
    from outgrow.cli.flags import job_options

    stream_downloads()
    held_out = flags.pop("eval", None)
    values = read_keywords(flags)
    with _scratch_folder(values["disk"]) as scratch:
        sources = _sources(data, scratch / "rows")
        if isinstance(held_out, int | float | str):
            values["eval"] = str(held_out)
        elif held_out is not None:
            first, *others = _sources(held_out, scratch / "held-out-rows")
            if others:
                raise InputError("og.finetune(): eval= names several paths. Pass one file or folder.")
            values["eval"] = str(first)
        options = job_options(os.path.expanduser(model), sources, Path(out), values)
        try:
            launch(options)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | OutgrowError):
                _drop_tracebacks(error)
            raise
        finally:
            gc.collect()
    path = options.out / METRICS_FILE
    lines = path.read_text().splitlines() if path.exists() else []  # Another machine's rank may not see it.
    return FinetuneResult(options.out, [json.loads(line) for line in lines])


def _drop_tracebacks(error: BaseException | None) -> None:
    """A notebook keeps the last error. Its frames would keep the model, and the next run could not have its budget."""
    if error is not None:
        error.__traceback__ = None
        for earlier in {error.__cause__, error.__context__}:
            _drop_tracebacks(earlier)


@contextmanager
def _scratch_folder(disk: Path | None) -> Iterator[Path]:
    if disk is not None:
        disk.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="outgrow-", dir=disk) as name:
        yield Path(name)


def _sources(data: Any, stem: Path) -> list[Path]:
    """The paths that `data` names, or that of a file next to `stem` which now holds its rows."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
        return [Path(os.path.expanduser(each)) for each in data]
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(
            f"og.finetune(): the data is a {type(data).__name__}. Pass paths, a list of rows, or one split of a "
            "data set, such as data['train']."
        )
    if hasattr(data, "to_parquet"):  # Arrow fills a row's absent keys with nulls, which Parquet's reader knows.
        data.to_parquet(str(path := stem.with_suffix(".parquet")))
        return [path]
    with (path := stem.with_suffix(".jsonl")).open("w") as file:
        for number, row in enumerate(data):
            try:
                file.write(json.dumps(row) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"og.finetune(): row {number}: {error}. Use text, numbers, lists and dicts.") from None
    return [path]
