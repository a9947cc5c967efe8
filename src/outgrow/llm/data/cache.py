"""Tokenised data kept between runs, in the user's cache folder.

An entry is a folder of files, named by a digest of all that decides its tokens. It appears whole, by a rename, and is
checked before use. Those used longest ago make way for a new one. Nothing depends on the cache: where it cannot be read
or written, the data is tokenised again.
"""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import filelock
import xxhash

from outgrow import system
from outgrow.errors import InputError
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.options import DataOptions

_SIZE_VARIABLE = "OUTGROW_DATA_CACHE_GIB"
_DEFAULT_GIB = 4
_LEAST_DATA_BYTES = 1 << 18  # Less is tokenised as quickly as a large tokenizer is digested.
_INDEX = "index.json"


class CacheEntry:
    """The place in the cache for the tokens of some files. It may or may not hold them yet."""

    def __init__(self, folder: Path, sources: list[Path]) -> None:
        self._folder = folder
        self._sources = sources
        self._versions = _versions(sources)

    @classmethod
    def of(cls, files: list[Path], encoder: Encoder, options: DataOptions, split: object) -> "CacheEntry | None":
        """The entry for these files, or None if they are not to be cached. `split` tells how they are divided."""
        tokenizer = encoder.tokenizer
        root = system.cache_folder() / "tokens"
        can_digest = tokenizer is None or hasattr(tokenizer, "backend_tokenizer")
        if not (_capacity_bytes() and can_digest):
            return None
        try:
            entry = cls(root, files)
            if sum(map(_unpacked_bytes, files)) < _LEAST_DATA_BYTES:
                return None
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            if system.is_ram_backed(root):
                return None
            parts = [
                [(file.suffixes[-2:], _file_digest(file)) for file in files],
                [_file_digest(module) for module in sorted(Path(__file__).parent.glob("*.py"))],
                dataclasses.replace(options, chat_template=None, seq_len=None),  # The encoder holds these two.
                (encoder.seq_len, encoder.vocab_size, split),
                None if tokenizer is None else _tokenizer_settings(tokenizer),
            ]
        except OSError:
            return None
        entry._folder = root / xxhash.xxh3_128_hexdigest(ascii(parts).encode())
        return entry

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lets one process of this machine make the entry, while the others wait and then find it made."""
        lock = filelock.FileLock(self._folder.with_name(f"{self._folder.name[:2]}.lock"))
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    # If the first leaves no entry, as for data that is too large, the rest work side by side.
                    with lock:
                        pass
            yield

    def load(self) -> tuple[dict[str, IO[bytes]], Any] | None:
        """The entry's files, open, and the facts saved with them. None if it is missing or damaged."""
        with ExitStack() as opened, suppress(OSError, ValueError, KeyError, TypeError):
            index = json.loads((self._folder / _INDEX).read_bytes())
            files: dict[str, IO[bytes]] = {
                name: opened.enter_context((self._folder / name).open("rb")) for name in index["files"]
            }
            if index["digest"] == _entry_digest(files, index["facts"]):
                os.utime(self._folder)
                opened.pop_all()
                return files, index["facts"]
        return None

    def save(self, files: Mapping[str, IO[bytes]], facts: Any) -> None:
        """Stores copies of `files`, and `facts` as JSON, if they fit and the sources have not changed meanwhile."""
        root = self._folder.parent
        partial = root / "partial"  # One process writes at a time, so one that is found was left by a kill.
        with suppress(OSError, NotImplementedError), filelock.FileLock(root / "write.lock"):
            index = json.dumps({"files": list(files), "digest": _entry_digest(files, facts), "facts": facts})
            nbytes = len(index) + sum(file.seek(0, os.SEEK_END) for file in files.values())
            # The run's own files may need this disk.
            if nbytes > min(_capacity_bytes(), shutil.disk_usage(root).free // 10):
                return
            if self._versions != _versions(self._sources):
                return
            shutil.rmtree(partial, ignore_errors=True)
            _make_room(root, _capacity_bytes() - nbytes)
            try:
                partial.mkdir()
                for name, file in files.items():
                    file.seek(0)
                    with (partial / name).open("wb") as copy:
                        shutil.copyfileobj(file, copy)
                (partial / _INDEX).write_text(index)
                shutil.rmtree(self._folder, ignore_errors=True)
                partial.rename(self._folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _capacity_bytes() -> int:
    setting = os.environ.get(_SIZE_VARIABLE) or str(_DEFAULT_GIB)
    with suppress(ValueError, OverflowError):
        if float(setting) >= 0:
            return int(float(setting) * 2**30)
    raise InputError(f"{_SIZE_VARIABLE} is {setting!r}. Set it to a number of GiB, or to 0 for no cache.")


def _make_room(root: Path, allowed_bytes: int) -> None:
    """Removes the entries that were used longest ago, until the rest take at most `allowed_bytes`."""
    entries = [entry for entry in root.iterdir() if entry.is_dir()]
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
        allowed_bytes -= sum(file.stat().st_size for file in entry.iterdir())
        if allowed_bytes < 0:
            shutil.rmtree(entry)


def _tokenizer_settings(tokenizer: Any) -> list[Any]:
    return [
        type(tokenizer).__name__,
        xxhash.xxh3_128_hexdigest(tokenizer.backend_tokenizer.to_str().encode()),
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        tokenizer.chat_template,
        [metadata.version(library) for library in ("transformers", "tokenizers", "jinja2")],
    ]


def _unpacked_bytes(file: Path) -> int:
    """A rough size of the text in a file."""
    is_compressed = file.suffix.lower() in (".gz", ".parquet", ".pq")
    return file.stat().st_size * (16 if is_compressed else 1)


def _versions(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _digest(file)


def _digest(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _entry_digest(files: Mapping[str, IO[bytes]], facts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([facts, *map(_digest, files.values())]).encode())
