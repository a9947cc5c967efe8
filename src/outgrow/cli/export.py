"""`outgrow export`."""

import re
from pathlib import Path

from outgrow.cli.text import printable, say
from outgrow.errors import InputError


def export_checkpoint(source: Path, out: Path, dtype: str | None, merge: bool | None = None) -> None:
    """`source` is a checkpoint, or a run, for its newest whose weights are whole. None means as the run would."""
    from outgrow.formats import DamagedCheckpointError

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
    from outgrow.formats import is_checkpoint

    for parent in () if is_checkpoint(source) else (source / "checkpoints", source):
        found = [path for path in parent.glob("[!.]*") if is_checkpoint(path)]
        if found:
            return sorted(found, key=_recency, reverse=True)
    if not is_checkpoint(source) and (source / "run.json").exists():
        raise InputError(f"The run in {source} has saved no checkpoint. A finished run is a model folder already.")
    return [source]


def _recency(path: Path) -> tuple[bool, list[int]]:
    """What a run has set aside is from before it went back to an earlier step."""
    return ".damaged" not in path.name, [int(n) for n in re.findall(r"[0-9]+", path.name)]


def _export(folder: Path, out: Path, dtype: str | None, merge: bool | None) -> None:
    from outgrow.formats import is_checkpoint
    from outgrow.formats.extraction import extract
    from outgrow.formats.reading import Checkpoint
    from outgrow.planning.options import DTYPES

    if is_checkpoint(out):
        raise InputError(f"{out} is a checkpoint. Name another folder for the model.")
    with Checkpoint(folder) as checkpoint:
        extra = checkpoint.section("extra")
        with checkpoint.checking():
            run = dict(extra.get("outgrow.export", {})) if isinstance(extra, dict) else {}
            chosen = DTYPES[name] if (name := dtype or run.get("dtype")) else None
            files = dict(run.get("files", {}))
        extract(checkpoint, out, chosen, merge=bool(run.get("merge")) if merge is None else merge, files=files)
    print(printable(f"Exported {folder} to {out}"))
