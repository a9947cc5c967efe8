"""From a model's name to a folder on this machine, asking the hub as seldom as possible.

The hub is asked once for a model's commit. Its config, tokenizer and weights then all come from that commit.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.formats.sources import INDEX_FILE, HubModel, is_hub_id, split_revision, weight_files

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
# Without one of these, a model that has it would be read differently.
_NEEDED_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
)
# What a server reads beside a model's config and weights, or what its licence asks to keep.
_SERVING_FILES = (
    *("generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "chat_template.json"),
    *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "vocab.json", "spiece.model", "merges.txt"),
    *("vocab.txt", "tekken.json", "sentencepiece.bpe.model"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md"),
)
_SMALL_FILES = tuple(dict.fromkeys((*_NEEDED_FILES, INDEX_FILE, *_SERVING_FILES)))
_MORE_TEMPLATES = "additional_chat_templates/*"


def model_folder(model: str) -> Path:
    """Holds the model's configs and tokenizer. A hub model's weights come with `weights_folder`."""
    if os.path.isdir(model):
        return Path(model)
    if os.path.exists(model):
        raise InputError(f"{model} is a file. Name the model's folder or hub id first, and the data second.")
    if not is_hub_id(model):
        raise InputError(f"There is no model folder {model!r}. Check the path.")
    return _snapshot(model)


def weights_folder(model: str) -> Path:
    """The model's folder, with its weights downloaded."""
    folder = model_folder(model)
    try:
        weight_files(folder)
    except InputError:
        if os.path.isdir(model):
            raise
        HubModel(model, commit=folder.name).weight_files()  # Downloads what is missing, or says why it cannot.
    return folder


def has_weights(model: str) -> bool:
    """Whether the model's weights are on this machine."""
    try:
        return bool(weight_files(model_folder(model)))
    except InputError:
        return False


def model_file(model: str, name: str) -> Path | None:
    """Any file of the model, downloaded if need be. None if it has no such file."""
    folder = model_folder(model)
    if (folder / name).is_file():
        return folder / name
    return None if os.path.isdir(model) else HubModel(model, commit=folder.name).file(name)


def serving_files(model: str) -> dict[str, bytes]:
    """The model's files for its tokenizer, its processor and generation, and its licence."""
    folder = model_folder(model)
    paths = [*(folder / name for name in _SERVING_FILES), *folder.glob(_MORE_TEMPLATES)]
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


@functools.cache
def _snapshot(model: str) -> Path:
    """The cache's folder for the model's commit, with the small files in it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    repo, revision = split_revision(model)
    # Offline, a cache that transformers filled may lack files that it had no use for.
    for patterns in ([*_SMALL_FILES, _MORE_TEMPLATES], [*_NEEDED_FILES]):
        with contextlib.suppress(Exception):
            folder = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=Silent))
            if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
                return folder
    # File by file, the hub's answer names the cause, and a mirror that cannot list a model's files still serves.
    files = HubModel(model)
    found = [path for name in _SMALL_FILES if (path := files.file(name))]
    if not found:
        raise InputError(f"{model} has no config.json. Name a Hugging Face model's folder or hub id.")
    return found[0].parent
