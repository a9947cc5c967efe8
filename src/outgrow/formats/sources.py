"""From what the user named (a file, a folder or a hub id) to safetensors files on this machine."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from outgrow.errors import DiskError, InputError
from outgrow.formats.safetensors import MAX_HEADER_BYTES, PICKLE_ADVICE

MODEL_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def weight_files(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _usual_files(lambda name: path / name if (path / name).is_file() else None, source) or _only_file(path)
    if not isinstance(source, str) or not is_hub_id(source):
        raise InputError(f"There is no file or folder {os.fspath(source)!r}. Check the path.")
    if files := _usual_files(lambda name: hub_file(source, name), source):
        return files
    raise InputError(f"{source!r} has no safetensors weights on the hub or in the local cache. {PICKLE_ADVICE}")


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not name.endswith(
        (".safetensors", *_PICKLES)
    )


def hub_file(repo: str, name: str) -> Path | None:
    """A file of a hub model, downloaded if need be; None if the model has none. Offline, the cache answers."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repo, name))
    except errors.GatedRepoError:
        raise InputError(
            f"The model {repo!r} is gated. Accept its terms on its hub page, then run `hf auth login`."
        ) from None
    except errors.LocalEntryNotFoundError:
        if isinstance(try_to_load_from_cache(repo, CONFIG_FILE), str):
            return None
        raise InputError(
            f"{repo!r} is not a folder, is not in the local cache, and could not be fetched from the hub. "
            "Check the name and the connection."
        ) from None
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        raise InputError(
            f"{repo!r} is neither a folder nor a model that the hub will serve. Check the name; "
            "for a private model, run `hf auth login`."
        ) from None
    except OSError as error:
        raise DiskError(f"Downloading {name} of {repo!r} failed: {error}. Set HF_HOME to use another disk.") from error


def _usual_files(find: Callable[[str], Path | None], source: str | os.PathLike[str]) -> list[Path]:
    if single := find(MODEL_FILE):
        return [single]
    if index := find(INDEX_FILE):
        shards = {name: find(name) for name in _shard_names(index)}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise InputError(f"{os.fspath(source)} lacks {missing[0]}, which {INDEX_FILE} lists. Download it again.")
        return [shard for shard in shards.values() if shard]
    return [adapter] if (adapter := find(ADAPTER_FILE)) else []


def _shard_names(index: Path) -> list[str]:
    try:
        with index.open("rb") as file:
            names = sorted(set(json.loads(file.read(MAX_HEADER_BYTES))["weight_map"].values()))
        outside = [n for n in names if PureWindowsPath(n).anchor or ".." in PurePosixPath(n.replace("\\", "/")).parts]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{index} is not an index of safetensors files. Download or export it again.") from None
    if outside:
        raise InputError(f"{index} points outside its folder, to {outside[0]!r}. Keep the shards beside it.")
    return names


def _only_file(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.safetensors"))
    if len(files) > 1:
        raise InputError(f"{folder} holds {len(files)} safetensors files and no {INDEX_FILE}. Name the file to load.")
    if not files:
        pickled = any(path.suffix in _PICKLES for path in folder.iterdir())
        raise InputError(f"{folder} holds no safetensors weights. {PICKLE_ADVICE if pickled else 'Check the path.'}")
    return files
