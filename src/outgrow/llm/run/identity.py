"""What makes a run this run, and how a resumed one differs from what was saved."""

import os
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.llm.data.cache import TokenCache
from outgrow.llm.models.hub import weights_folder
from outgrow.llm.options import Options, flag

TRAINING_DATA, HELD_OUT_DATA = "the training data", "the held-out data"
LENGTH = {"--steps", "--epochs"}
_ADAPTERS = ("--lora", "--lora-alpha", "--lora-targets")
_NAMES = {"model": "MODEL", "data": "DATA"}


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

    def check_continues(self, saved: "Identity", out: Path) -> None:
        """One thing may change, such as where the model lies, or a row of the data. Both make another run."""
        changes = self.changes_since(saved)
        causes = [changes[name] for name in _ADAPTERS if name in changes]
        if not causes and self.parameters != saved.parameters:
            causes = [f"its model, {saved.settings.get('MODEL')}, has other parameters"]
        if "MODEL" in changes and TRAINING_DATA in changes:
            causes = causes or [changes["MODEL"], changes[TRAINING_DATA]]
        if causes:
            raise InputError(
                f"{out} holds another run: {'; '.join(causes)}. Resume with that run's flags, or choose another --out."
            )


def identify(options: Options, ranks: int, model: Any, training: TokenCache, held_out: TokenCache) -> Identity:
    given = {field.name: getattr(each, field.name) for each in (options, options.reading) for field in fields(each)}
    settings = {
        _NAMES.get(name, flag(name)): _spelled(value)
        for name, value in given.items()
        if value is not None and name not in ("reading", "out", "resume", "nproc")
    }
    if os.path.isdir(options.model):
        settings["MODEL"] = os.path.abspath(options.model)
    settings |= {"the number of ranks": str(ranks), TRAINING_DATA: training.summary}
    if held_out:
        settings[HELD_OUT_DATA] = held_out.summary
    shapes = sorted((name, list(parameter.shape)) for name, parameter in model.named_parameters())
    checksum = zlib.crc32(repr(shapes).encode())
    if options.lora:  # It goes on training beside the checkpoint's base, and its export is for MODEL.
        with open_weights(weights_folder(options.model)) as base:
            checksum = zlib.crc32(b"".join(base.sample()), checksum)
    return Identity(settings=settings, parameters=f"{checksum:08x}")


def decides_result(name: str) -> bool:
    """Other settings say where and how the same model is computed."""
    machine = "memory disk device device_memory activations zero tp timeout micro_batch_size"
    keeping = "save_every keep_checkpoints tensorboard eval eval_every"
    others = {"DATA", "the number of ranks", HELD_OUT_DATA, *map(flag, f"{machine} {keeping}".split())}
    return name not in others


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return os.path.abspath(value) if isinstance(value, Path) else str(value)
