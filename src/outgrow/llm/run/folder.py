"""A run's folder: who may write to it, which run it holds, as run.json says, and whether this is the same one."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import filelock

from outgrow import system
from outgrow.comm import Group
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.files import has_appeared, make_folder
from outgrow.formats.staging import staged
from outgrow.llm.models.lora import adapter_file
from outgrow.llm.options import CHECKPOINTS_FOLDER, METRICS_FILE, RECORD_FILE, JobOptions, flag, is_hub_data
from outgrow.llm.run.job import Inputs
from outgrow.llm.stopping import StopRequest, stop_signals

_FORMAT = 1
_TRAINING_DATA = "the training data"
_HELD_OUT_DATA = "the held-out data"
_RANKS = "the number of ranks"
_ADAPTERS = ("--lora", "--lora-alpha", "--lora-targets", "--quantize")
_NAMES = {"model": "MODEL", "adapter": "ADAPTER", "data": "DATA"}
_MACHINE_FLAGS = "--memory --disk --device --device-memory --activations --zero --tp --timeout --micro-batch-size"
_KEEPING_FLAGS = "--disk-writes --save-every --keep-checkpoints --tensorboard --report-to --eval --eval-every"
# These say where and how the same model is computed. Any other setting decides the result.
_INCIDENTAL = {"DATA", _RANKS, _HELD_OUT_DATA, *_MACHINE_FLAGS.split(), *_KEEPING_FLAGS.split()}
# Defaults that a record leaves out, as those from before these flags do.
_UNRECORDED = {"master_bits": 32, "disk_writes": "2TB"}
_LOCK_FILE = ".lock"
# The ranks of a launcher that was killed take a moment to follow it.
_LOCK_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Identity:
    settings: dict[str, str]
    """By flag. An option that is not set has no entry."""
    parameters: str
    """A checksum of the model's parameters' names and shapes. For an adapter, also of some of its base's values."""

    def changes_since(self, saved: "Identity") -> dict[str, str]:
        """A phrase for each setting that differs."""
        before, now = saved.settings, self.settings
        return {
            name: f"{name} was {before.get(name, 'not set')} and is {now.get(name, 'not set')}"
            for name in now | before
            if before.get(name) != now.get(name)
        }

    def has_data_of(self, saved: "Identity", part: str) -> bool:
        """Whether the "training" or the "held_out" rows are the same."""
        return {"training": _TRAINING_DATA, "held_out": _HELD_OUT_DATA}[part] not in self.changes_since(saved)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The contents of run.json."""

    identity: Identity
    finished: bool = False

    @classmethod
    def from_json(cls, stored: Any) -> "RunRecord":
        identity = Identity(settings=dict(stored["identity"]["settings"]), parameters=stored["identity"]["parameters"])
        return cls(identity=identity, finished=stored["finished"] is True)

    def write(self, out: Path) -> None:
        text = json.dumps({"format": _FORMAT} | asdict(self), indent=1)
        with staged(out, len(text)) as stage:
            (stage / RECORD_FILE).write_text(text)


def identify(inputs: Inputs) -> Identity:
    """The first rank's identity, on every rank."""
    options, corpus, group = inputs.options, inputs.corpus, inputs.group
    given = {field.name: getattr(each, field.name) for each in (options, options.reading) for field in fields(each)}
    settings = {
        _NAMES.get(name, flag(name)): _spelled(value)
        for name, value in given.items()
        if value not in (None, _UNRECORDED.get(name)) and name not in ("reading", "out", "resume", "nproc")
    }
    for name in ("MODEL", "ADAPTER"):
        if os.path.isdir(settings.get(name, "")):
            settings[name] = os.path.abspath(settings[name])
    settings |= {_RANKS: str(group.size), _TRAINING_DATA: corpus.training.summary}
    if corpus.held_out:
        settings[_HELD_OUT_DATA] = corpus.held_out.summary
    shapes = sorted((name, list(parameter.shape)) for name, parameter in inputs.trainable.model.named_parameters())
    checksum = zlib.crc32(repr(shapes).encode())
    if options.lora:  # It goes on training beside the checkpoint's base, and its export is for MODEL.
        with group.together(), open_weights(inputs.weights) as base:
            checksum = zlib.crc32(b"".join(base.sample()), checksum)
    if options.adapter:  # It is DPO's reference, and where a run without a checkpoint starts again.
        with group.together(), open_weights(adapter_file(options.adapter)) as adapter:
            checksum = zlib.crc32(b"".join(adapter.sample()), checksum)
    return Identity(**group.gather({"settings": settings, "parameters": f"{checksum:08x}"})[0])


def earlier_record(options: JobOptions, group: Group, saved: Identity | None) -> RunRecord | None:
    """The record of the run to resume. Where run.json is missing or damaged, its checkpoint's identity serves."""
    record = None
    with group.together():
        if options.resume and group.index == 0:
            record = _read_record(options.out) or (RunRecord(identity=saved) if saved else None)
            metrics = options.out / METRICS_FILE
            if record is None and os.path.exists(metrics) and os.path.getsize(metrics):
                raise InputError(f"{options.out} holds a {METRICS_FILE} and no run to resume. Choose another --out.")
    stored = group.gather(record and asdict(record))[0]
    return RunRecord.from_json(stored) if stored else None


def is_complete(out: Path, identity: Identity, earlier: RunRecord, group: Group, *, resumable: bool) -> bool:
    """Whether `out` holds this very run's result already. Refuses a folder that this run may not go on with.

    A finished model is replaced only by more of the same run. One that was deleted is made again.
    """
    changes = identity.changes_since(earlier.identity)
    has_result = group.gather(any(out.glob("*.safetensors")))[0]
    with group.together():
        # One thing may change, such as where the model lies, or a row of the data. Both make another run.
        causes = [changes[name] for name in _ADAPTERS if name in changes]
        if "--task" in changes and "dpo" in (identity.settings.get("--task"), earlier.identity.settings.get("--task")):
            causes.append(changes["--task"])
        if not causes and identity.parameters != earlier.identity.parameters:
            model = earlier.identity.settings.get("ADAPTER", earlier.identity.settings.get("MODEL"))
            causes = [f"its model, {model}, has other parameters"]
        if not causes and "MODEL" in changes and _TRAINING_DATA in changes:
            causes = [changes["MODEL"], changes[_TRAINING_DATA]]
        if causes:
            raise InputError(
                f"{out} holds another run: {'; '.join(causes)}. Resume with that run's flags, or choose another --out."
            )
        if has_result and "--merge" in changes:  # `from_pretrained` would put the adapter on top of the merged model.
            raise InputError(
                f"{out} holds the run's result already, and {changes['--merge']}. Resume as before; `outgrow export` "
                "then writes the other kind to a new folder."
            )
        if not (has_result and earlier.finished):
            return False
        decisive = [text for name, text in changes.items() if name not in _INCIDENTAL]
        if decisive and not (resumable and {"--steps", "--epochs"} & changes.keys()):
            way = "Pass more --steps or --epochs to go on" if resumable else "It kept no checkpoint to go on from"
            raise InputError(
                f"{out} holds a finished run, and {'; '.join(decisive)}. {way}; for a new run, choose another --out."
            )
    return not decisive


def _read_record(out: Path) -> RunRecord | None:
    try:
        stored = json.loads((out / RECORD_FILE).read_bytes())
        if stored["format"] <= _FORMAT:
            return RunRecord.from_json(stored)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    raise InputError(f"A newer outgrow wrote {out / RECORD_FILE}. Upgrade, or choose another --out.")


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ", ".join(map(_spelled, value))
    return os.path.abspath(value) if isinstance(value, Path) and not is_hub_data(value) else str(value)


@contextmanager
def claimed(options: JobOptions, group: Group) -> Iterator[None]:
    """Keeps other runs out. The system drops the lock however this one ends. A refused run leaves no folder."""
    with ExitStack() as claim:
        with group.together():
            options.check_paths(writes=group.index == 0)
            if group.index == 0:
                claim.enter_context(_locked(options.out))
        yield


def seen_by_all(out: Path, group: Group) -> bool:
    """Whether every rank's --out is the first rank's folder, as checkpoints need."""
    if group.size == 1:
        return True
    mark = out / group.gather(f".outgrow-partial-mark-{secrets.token_hex(8)}")[0]
    with group.together():
        if group.index == 0:
            mark.touch()
    seen = all(group.gather(has_appeared(mark)))
    if group.index == 0:
        mark.unlink()
    return seen


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    made = [path for path in (out.absolute(), *out.absolute().parents) if not os.path.lexists(path)]
    make_folder(out)
    lock = filelock.FileLock(out / _LOCK_FILE, timeout=_LOCK_PATIENCE_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"A run that is still going uses {out}. Stop it first, or choose another --out.") from None
    try:
        _sweep(out)
        yield
    finally:
        if not (out / RECORD_FILE).exists():
            # The run is ending already, and a launcher may send its signal just now.
            with StopRequest(lambda: None).listening(stop_signals()), suppress(OSError):
                if system.WINDOWS:  # which deletes no file that is open
                    lock.release()
                (out / _LOCK_FILE).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()
        lock.release()


def _sweep(out: Path) -> None:
    """Removes what killed runs were writing. Process ids prove nothing: a restarted container has the same."""
    for path in (*out.glob(".outgrow-partial-*"), *out.glob(f"{CHECKPOINTS_FOLDER}/.outgrow-partial-*")):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
