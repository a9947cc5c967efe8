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
    chosen = DTYPES[dtype] if dtype else None
    write: Callable[[ModelFolder], None]
    if _is_gguf(out):
        write = _gguf_writer(out, dtype, merge, quant)
        chosen = torch.float32  # so that values are rounded once
        merge = True
    else:
        write = _folder_writer(out, quant)
    sources: list[Path | str] = [*_candidates(Path(source).expanduser())]
    *newer, oldest = sources or [os.path.expanduser(source)]
    for folder in newer:
        try:
            return _export(folder, out, write, dtype=chosen, merge=merge)
        except DamagedCheckpointError as error:
            say(f"Passing over a damaged checkpoint. {error}")
    return _export(oldest, out, write, dtype=chosen, merge=merge)


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _folder_writer(out: Path, quant: str | None) -> Callable[[ModelFolder], None]:
    if quant is not None:
        raise InputError(f"--quant is for a GGUF file, and {out} is none. Give a name that ends in .gguf.")
    if is_checkpoint(out):
        raise InputError(f"{out} is a checkpoint. Name another folder for the model.")
    if taken := [out] if out.suffix == ".safetensors" and out.is_file() else sorted(out.glob("*.safetensors")):
        raise InputError(f"{taken[0]} exists already, and is left alone. Name a new folder for the model.")
    return functools.partial(ModelFolder.write, path=export.checked_target(out, None))


def _gguf_writer(out: Path, dtype: str | None, merge: bool | None, quant: str | None) -> Callable[[ModelFolder], None]:
    if dtype is not None:
        raise InputError("--export-dtype is for safetensors. For a GGUF file, pass --quant f16, bf16, q8_0 or q4_0.")
    if merge is False:
        raise InputError("An adapter is always merged into a GGUF file. Leave out --no-merge, or name a folder.")
    if '"' in out.name or not out.name.isprintable():
        raise InputError(f"A Modelfile cannot name {out.name!r}. Choose a name without quotes or control characters.")
    if taken := [path for path in (out, out.with_suffix(".Modelfile")) if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already, and is left alone. Choose another name, or delete it.")
    from outgrow.llm.export.gguf.writing import write_gguf

    return functools.partial(write_gguf, path=out, quant=quant or "q8_0", notify=say)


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
            write(
                _of_checkpoint(
                    resources.enter_context(Checkpoint(source)), dtype, merge, resources, whole=_is_gguf(out)
                )
            )
        else:
            write(_of_model_or_adapter(source, dtype, merge, resources))
    print(printable(f"Exported {source} to {out}"))


def _of_checkpoint(
    checkpoint: Checkpoint, dtype: torch.dtype | None, merge: bool | None, resources: ExitStack, *, whole: bool
) -> ModelFolder:
    extra = checkpoint.section("extra")
    with checkpoint.checking():
        extra = extra if isinstance(extra, dict) else {}
        run = dict(extra.get("outgrow.export", {}))
        files = export.checked_files(run.get("files", {}))
        if dtype is None and run.get("dtype"):
            dtype = DTYPES[run["dtype"]]
        merge = bool(run.get("merge")) if merge is None else merge
        own = checkpoint.section("export")["own"]
        if whole and own is not None and MODEL_FILE in own["weights"]:  # There is no adapter to merge.
            merge = False
        described = export.described_folder(checkpoint, merge=merge)
        has_source = "outgrow.run" in extra or (checkpoint.base is not None and CONFIG_FILE in described["files"])
    if not has_source or MODEL_FILE not in described["weights"]:
        return export.checkpoint_folder(checkpoint, dtype, merge=merge, files=files)
    from outgrow.llm.export import folders  # imports transformers, which is slow

    return folders.of_checkpoint(checkpoint, dtype, resources, merge=merge, files=files, notify=say)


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
