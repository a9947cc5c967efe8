"""From what the user names to data files: a file, a folder, a data set saved by `save_to_disk`, or hf:NAME[:SPLIT]."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.files import FORMATS, Notify, brief, named_format
from outgrow.llm.options import DataOptions

# A data set's folder describes itself in these.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|[.~].*|__macosx", re.IGNORECASE)
_MAX_INDEX_BYTES = 1 << 20
# In a process of its own, since `datasets` and pandas would stay in this one's memory for the whole run.
_LOAD_DATASET = """
import json, sys, datasets

splits = datasets.load_dataset(sys.argv[1])
print("\\n" + json.dumps({key: [file["filename"] for file in part.cache_files] for key, part in splits.items()}))
"""


def data_files(sources: Sequence[Path], options: DataOptions, notify: Notify) -> list[Path]:
    """The files of each source in turn. Those of a folder are in the order of their names."""
    return [file for source in sources for file in _files_of(source, options, notify)]


def python_environment() -> dict[str, str]:
    """The environment in which another Python process imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}


def _files_of(path: Path, options: DataOptions, notify: Notify) -> list[Path]:
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _saved_dataset(path, notify) or _folder(path, options.format is not None, notify)
    if os.path.exists(path):
        raise InputError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
    if str(path).startswith("hf:"):
        return _hub_dataset(path.as_posix(), notify)
    raise InputError(f"There is no data file or folder {str(path)!r}. Check the path.")


def _folder(path: Path, any_name: bool, notify: Notify) -> list[Path]:
    found = sorted(file for file in path.rglob("*") if file.is_file())
    found = [file for file in found if not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts))]
    files = [file for file in found if any_name or named_format(file)]
    if not files:
        raise InputError(f"{path} holds no {', '.join(FORMATS)} files. For other names, pass --format.")
    if len(files) < len(found):
        example = next(file for file in found if not named_format(file))
        notify(f"Passed over {len(found) - len(files):,} files of unknown format in {path}, such as {example.name}.")
    return files


def _saved_dataset(path: Path, notify: Notify) -> list[Path]:
    """The Arrow files that `save_to_disk` wrote, or none for any other folder."""
    splits = [name for name in _index(path / "dataset_dict.json", "splits") if (path / str(name)).is_dir()]
    if splits and all(_index(path / name / "state.json", "_data_files") for name in splits):
        path /= _training_split(splits, path, f"{path / 'SPLIT'}", notify)
    listed = _index(path / "state.json", "_data_files")
    return [path / Path(str(file.get("filename"))).name for file in listed if isinstance(file, dict)]


def _index(file: Path, key: str) -> list[Any]:
    """The list under `key` in a small JSON file, or an empty one if the file is not of that kind."""
    try:
        listed = json.loads(file.read_bytes())[key] if file.stat().st_size <= _MAX_INDEX_BYTES else []
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    return listed if isinstance(listed, list) else []


def _hub_dataset(source: str, notify: Notify) -> list[Path]:
    name, _, split = source.removeprefix("hf:").partition(":")
    if importlib.util.find_spec("datasets") is None:
        raise InputError(f"{source} needs the datasets library. Run: pip install 'outgrow[datasets]'")
    # Versions that can still run a data set's script ask first, and must get no answer.
    environment = python_environment() | {"HF_DATASETS_TRUST_REMOTE_CODE": "0"}
    command = [sys.executable, "-P", "-c", _LOAD_DATASET, name]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", env=environment
    )
    if done.returncode:
        raised = re.split(r"(?m)^[\w.]+(?:Error|Exception): ", done.stderr)[-1]
        raise InputError(f"Cannot load {source}: {' '.join(raised.split())[:400].rstrip('.')}. Check its name.")
    splits = json.loads(done.stdout.splitlines()[-1])
    split = split or _training_split(list(splits), source, f"hf:{name}:SPLIT", notify)
    if split not in splits:
        raise InputError(f"hf:{name} has no split {split!r}. Name one of {brief(list(splits), 300)}.")
    return list(map(Path, splits[split]))


def _training_split(splits: list[str], source: object, spelling: str, notify: Notify) -> str:
    """The split to take where none is named. Learning them all would learn the test set."""
    if len(splits) == 1:
        return splits[0]
    if "train" not in splits:
        raise InputError(f"{source} has the splits {brief(splits, 300)}. Name one, as {spelling}.")
    notify(f"Of the splits {brief(splits, 300)} of {source}, only train is read. Name another as {spelling}.")
    return "train"
