"""`outgrow export`."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from outgrow.cli.text import printable, say
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, TensorSource, export, is_checkpoint
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.planning.options import DTYPES


def export_checkpoint(source: Path, out: Path, dtype: str | None, merge: bool | None = None) -> None:
    """Exports a checkpoint, or a run's newest whose weights are whole. An option that is None is as in the run."""
    out = out.expanduser()
    if taken := [out] if out.suffix == ".safetensors" and out.is_file() else sorted(out.glob("*.safetensors")):
        raise InputError(f"{taken[0]} exists already, and is left alone. Name a new folder for the model.")
    *newer, oldest = _candidates(source.expanduser())
    for folder in newer:
        try:
            return _export(folder, out, dtype, merge)
        except DamagedCheckpointError as error:
            say(f"Passing over a damaged checkpoint. {error}")
    return _export(oldest, out, dtype, merge)


def _candidates(source: Path) -> list[Path]:
    """The checkpoints that `source` stands for, newest first."""
    if is_checkpoint(source):
        return [source]
    for parent in (source / "checkpoints", source):
        if found := [path for path in parent.glob("[!.]*") if is_checkpoint(path)]:
            return sorted(found, key=_recency, reverse=True)
    if (source / "run.json").exists():
        raise InputError(f"The run in {source} has saved no checkpoint. A finished run is a model folder already.")
    return [source]


def _recency(path: Path) -> tuple[bool, list[int]]:
    """What a run has set aside is from before it went back to an earlier step."""
    return ".damaged" not in path.name, [int(n) for n in re.findall(r"[0-9]+", path.name)]


def _export(folder: Path, out: Path, dtype: str | None, merge: bool | None) -> None:
    if is_checkpoint(out):
        raise InputError(f"{out} is a checkpoint. Name another folder for the model.")
    with Checkpoint(folder) as checkpoint, ExitStack() as resources:
        extra = checkpoint.section("extra")
        with checkpoint.checking():
            run = dict(extra.get("outgrow.export", {})) if isinstance(extra, dict) else {}
            chosen = DTYPES[name] if (name := dtype or run.get("dtype")) else None
            files = dict(run.get("files", {}))
            merge = bool(run.get("merge")) if merge is None else merge
            rounded = run and extra.get("outgrow.run", {}).get("precision") in ("bf16", "fp16")
            base = _base_weights(checkpoint, resources) if merge and rounded else {}
        export.export_checkpoint(checkpoint, out, chosen, merge=merge, files=files, instead=base)
    print(printable(f"Exported {folder} to {out}"))


def _base_weights(checkpoint: Checkpoint, resources: ExitStack) -> Mapping[str, TensorSource]:
    from outgrow.llm.export import merging  # imports transformers, which is slow

    try:
        return merging.unrounded_base(checkpoint, resources)
    except DamagedCheckpointError:
        raise
    except InputError as error:
        say(f"Merging into the checkpoint's 16-bit copy of the base model. {error}")
        return {}
