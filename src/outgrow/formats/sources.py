"""From what the user named (a file, a folder or a hub id) to safetensors files on this machine."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from outgrow.errors import DiskError, InputError, OutgrowError
from outgrow.formats.safetensors import MAX_HEADER_BYTES, PICKLE_ADVICE

MODEL_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class HubUnreachableError(InputError):
    """A file is not in the local cache, and the hub could not be asked for it or broke off."""


def weight_files(source: str | os.PathLike[str]) -> list[Path]:
    """The safetensors files of a model. Those on the hub are downloaded if need be."""
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _usual_files(lambda name: path / name if (path / name).is_file() else None, source) or _only_file(path)
    if not isinstance(source, str) or not is_hub_id(source):
        raise InputError(f"There is no file or folder {os.fspath(source)!r}. Check the path.")
    return HubModel(source).weight_files()


def is_hub_id(name: str) -> bool:
    """Whether the name has the form `owner/model`, or `owner/model@revision`."""
    repo = split_revision(name)[0]
    return bool(_HUB_ID.fullmatch(name)) and not repo.endswith((".safetensors", *_PICKLES))


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub id's repository, and the branch, tag or commit that it names after "@"."""
    repo, _, revision = name.partition("@")
    return repo, revision or None


class HubModel:
    """The files of one commit of a model on the hub: `commit`, or else that of the first file found."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self._name = name
        self._repo, revision = split_revision(name)
        self._revision = commit or revision

    def weight_files(self) -> list[Path]:
        if files := _usual_files(self.file, self._name):
            return files
        raise InputError(f"{self._name!r} has no safetensors weights on the hub. {PICKLE_ADVICE}")

    def file(self, name: str) -> Path | None:
        """A file, downloaded if need be. None only if the model is known to have no such file."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        known = try_to_load_from_cache(self._repo, name, revision=self._revision) if self._is_pinned() else None
        if known is not None:  # The cache also remembers which files a commit lacks.
            return Path(known) if isinstance(known, str) else None
        try:
            path = Path(hf_hub_download(self._repo, name, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The HTTP library's own errors pass through as they are.
            raise self._explained(error, name) from error
        self._revision = path.parents[name.count("/")].name  # The cache keeps each commit in a folder of that name.
        return path

    def _is_pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self._revision or ""))

    def _explained(self, error: Exception, name: str) -> OutgrowError:
        from huggingface_hub import errors

        model = self._name
        if isinstance(error, errors.GatedRepoError):
            return InputError(f"{model!r} is gated. Accept its terms on its hub page, then run `hf auth login`.")
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{self._repo!r} has no branch, tag or commit {self._revision!r}. Check it on the hub.")
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (400, 401, 403, 404) or isinstance(error, errors.HFValidationError):
            return InputError(
                f"{model!r} is neither a folder nor a model that the hub will serve. Check the name; "
                "for a private model, run `hf auth login`."
            )
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return DiskError(f"Downloading {name} of {model!r} failed: {error}. Set HF_HOME to use another disk.")
        return HubUnreachableError(
            f"{name} of {model!r} is not in the local cache, and could not be fetched from the hub. Check the name, "
            "the connection and HF_HUB_OFFLINE, and try again: the files that have arrived are kept."
        )


def _usual_files(find: Callable[[str], Path | None], source: str | os.PathLike[str]) -> list[Path]:
    unreachable = None
    for name in (MODEL_FILE, INDEX_FILE, ADAPTER_FILE):
        try:
            path = find(name)
        except HubUnreachableError as error:  # The cache may yet hold the weights in another of these forms.
            unreachable = unreachable or error
            continue
        if path is not None and name != INDEX_FILE:
            return [path]
        if path is not None:
            shards = {shard: find(shard) for shard in _shard_names(path)}
            if missing := [shard for shard, file in shards.items() if file is None]:
                raise InputError(f"{os.fspath(source)} lacks {missing[0]}, which {name} lists. Download it again.")
            return [file for file in shards.values() if file]
    if unreachable is not None:
        raise unreachable
    return []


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
