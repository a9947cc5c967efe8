"""`outgrow export`."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from outgrow.cli.text import printable, say
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, export, is_checkpoint
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.export import ModelFolder
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, CONFIG_FILE, MODEL_FILE
from outgrow.llm.models.hub import model_folder
from outgrow.planning.options import DTYPES


def export_source(
    source: str, out: Path, dtype: str | None, merge: bool | None = None, quant: str | None = None
) -> None:
    """Exports a checkpoint, a run's newest whose weights are whole, an adapter or a model.

    An option that is None is as in the run.
    """
    out = out.expanduser()
    if is_checkpoint(out):
        raise InputError(f"{out} is a checkpoint. Name another folder for the model.")
    if taken := [out] if out.suffix == ".safetensors" and out.is_file() else sorted(out.glob("*.safetensors")):
        raise InputError(f"{taken[0]} exists already, and is left alone. Name a new folder for the model.")
    write = functools.partial(ModelFolder.write, path=export.checked_target(out, None))
    chosen = DTYPES[dtype] if dtype else None
    sources: list[Path | str] = [*_candidates(Path(source).expanduser())]
    *newer, oldest = sources or [os.path.expanduser(source)]
    for folder in newer:
        try:
            return _export(folder, out, write, dtype=chosen, merge=merge)
        except DamagedCheckpointError as error:
            say(f"Passing over a damaged checkpoint. {error}")
    return _export(oldest, out, write, dtype=chosen, merge=merge)


def export_checkpoint(source: Path, out: Path, dtype: str | None, merge: bool | None = None) -> None:  # SHIM
    export_source(str(source), out, dtype, merge)


def _candidates(source: Path) -> list[Path]:
    """The checkpoints that `source` stands for, newest first."""
    if is_checkpoint(source):
        return [source]
    for parent in (source / "checkpoints", source):
        if found := [path for path in parent.glob("[!.]*") if is_checkpoint(path)]:
            return sorted(found, key=_recency, reverse=True)
    if (source / "run.json").exists() and not any(source.glob("*.safetensors")):
        raise InputError(f"The run in {source} has saved no checkpoint, and has not finished. Resume it first.")
    return []


def _recency(path: Path) -> tuple[bool, list[int]]:
    """What a run has set aside is from before it went back to an earlier step."""
    return ".damaged" not in path.name, [int(n) for n in re.findall(r"[0-9]+", path.name)]


def _export(
    source: Path | str,
    out: Path,
    write: Callable[[ModelFolder], None],
    *,
    dtype: torch.dtype | None,
    merge: bool | None,
) -> None:
    with ExitStack() as resources:
        if isinstance(source, Path):
            write(_of_checkpoint(resources.enter_context(Checkpoint(source)), dtype, merge, resources))
        else:
            write(_of_model_or_adapter(source, dtype, merge, resources))
    print(printable(f"Exported {source} to {out}"))


def _of_checkpoint(
    checkpoint: Checkpoint, dtype: torch.dtype | None, merge: bool | None, resources: ExitStack
) -> ModelFolder:
    extra = checkpoint.section("extra")
    with checkpoint.checking():
        extra = extra if isinstance(extra, dict) else {}
        run = dict(extra.get("outgrow.export", {}))
        files = export.checked_files(run.get("files", {}))
        if dtype is None and run.get("dtype"):
            dtype = DTYPES[run["dtype"]]
        merge = bool(run.get("merge")) if merge is None else merge
        is_whole_model = MODEL_FILE in export.described_folder(checkpoint, merge=merge)["weights"]
    if "outgrow.run" not in extra or not is_whole_model:
        return export.checkpoint_folder(checkpoint, dtype, merge=merge, files=files)
    from outgrow.llm.export import folders  # imports transformers, which is slow

    return folders.of_run(checkpoint, dtype, resources, merge=merge, files=files, notify=say)


def _of_model_or_adapter(name: str, dtype: torch.dtype | None, merge: bool | None, resources: ExitStack) -> ModelFolder:
    if os.path.isfile(name):
        raise InputError(f"{name} is a file. Name the folder of a checkpoint, a run, an adapter or a model.")
    folder = model_folder(name)
    is_model = (folder / CONFIG_FILE).is_file()
    if not is_model and not (folder / ADAPTER_CONFIG_FILE).is_file():
        raise InputError(f"{name} is not a checkpoint, a run, an adapter or a model. Check the path.")
    from outgrow.llm.export import folders

    if is_model:
        return folders.of_model(name, dtype, resources)
    return folders.of_adapter(name, dtype, resources, merge=bool(merge))
