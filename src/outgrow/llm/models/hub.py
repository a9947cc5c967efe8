"""From a model's name to a folder on this machine, asking the hub as seldom as possible."""

import functools
import os
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.formats.sources import INDEX_FILE, hub_file, is_hub_id, weight_files

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_SMALL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", INDEX_FILE),
    *TOKENIZER_FILES,
    *("merges.txt", "vocab.txt", "tekken.json", "sentencepiece.bpe.model"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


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
    folder = model_folder(model)
    try:
        weight_files(folder)
    except InputError:
        weight_files(model)  # Downloads what is missing, or says why it cannot.
    return folder


@functools.cache
def _snapshot(repo: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        patterns = [*_SMALL_FILES, "additional_chat_templates/*"]
        folder = Path(snapshot_download(repo, allow_patterns=patterns, tqdm_class=Silent))
        if folder.is_dir():
            return folder
    except Exception:  # File by file, the hub's answer names the cause, and a cache that lacks some file still serves.
        pass
    found = [path for name in _SMALL_FILES if (path := hub_file(repo, name))]
    if not found:
        raise InputError(f"{repo} has no config.json. Name a Hugging Face model's folder or hub id.")
    return found[0].parent
