"""What `outgrow plan` is asked about, read without a weight: the model, its data, and the size of this process."""

import importlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import outgrow as og
from outgrow import system
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.safetensors import main_dtype
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.forecast.workload import Lengths
from outgrow.llm.models.hub import model_folder
from outgrow.llm.models.pretrained import load_config, load_encoder
from outgrow.llm.models.trainable import TrainableModel, empty_trainable_model
from outgrow.llm.options import Options
from outgrow.memory import MIB, trim_heap

_SIZE = re.compile(r"(\d{1,6}(?:\.\d{1,6})?)([MBT])", re.IGNORECASE | re.ASCII)
_UNITS = {"M": 1e6, "B": 1e9, "T": 1e12}
_SIZES = (1e7, 2e12)
# Data is read this far, which takes a few seconds.
_MOST_TOKENS = 1 << 20
# What reading and tokenising data leaves in a process, for a plan that is given none.
_READING_BYTES = 24 * MIB


@dataclass(frozen=True, kw_only=True)
class Built:
    trainee: TrainableModel
    file_dtypes: dict[str, torch.dtype]
    process_bytes: int
    process_peak_bytes: int

    @property
    def source_dtype(self) -> torch.dtype:
        named = self.trainee.model.named_parameters()
        return main_dtype((self.file_dtypes[name], p.shape) for name, p in named if name in self.file_dtypes)


class Subject:
    """`sequences` is None where the data has not been counted."""

    def __init__(self, options: Options, notes: list[str]) -> None:
        importlib.import_module("outgrow.llm.run.finetune")  # A job's process holds this code too.
        self._options, self._built = options, dict[int | None, Built]()
        self.config = load_config(options.model)
        self._dtype = self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32
        self._encoder = load_encoder(options.model, self.config, options.reading)
        self.lengths, self.sequences = _read(options, self._encoder, notes)

    def built(self, options: Options) -> Built:
        if options.lora not in self._built:
            with og.empty():
                trainee = empty_trainable_model(options, self.config)
            dtypes = self._file_dtypes(trainee.model)
            trim_heap()
            unread = _READING_BYTES * (options.data is None)
            now = Built(
                trainee=trainee,
                file_dtypes=dtypes,
                process_bytes=system.resident_bytes() + unread,
                process_peak_bytes=system.peak_resident_bytes() + unread,
            )
            # This process has grown since its first model, as no job would.
            first = next(iter(self._built.values()), now)
            self._built[options.lora] = replace(first, trainee=trainee, file_dtypes=dtypes)
        built = self._built[options.lora]
        for group in built.trainee.optimizer.param_groups:
            group["state_bits"] = options.state_bits
        return built

    def _file_dtypes(self, model: Any) -> dict[str, torch.dtype]:
        """From the files' headers where those are at hand, and else from the config."""
        with suppress(InputError), open_weights(model_folder(self._options.model)) as weights:
            return weights.dtypes(model)
        return {name: self._dtype for name, _ in model.named_parameters() if "lora_" not in name}


def _read(options: Options, encoder: Encoder, notes: list[str]) -> tuple[Lengths, int | None]:
    limit = encoder.seq_len
    if options.data is None:
        notes.append(f"Every sequence is taken to have {limit:,} tokens. Name the data for their real lengths.")
        return Lengths(longest=limit, mean=limit), None
    longest = total = count = 0
    for path in (options.data, options.eval):
        for tokens in encoder.sequences(path, options.reading, lambda _: None) if isinstance(path, Path) else ():
            longest, total, count = max(longest, tokens.length), total + tokens.length, count + 1
            if total > _MOST_TOKENS:
                notes.append(f"The first {count:,} sequences were read. The longest is taken to have {limit:,} tokens.")
                return Lengths(longest=limit, mean=total / count), None
        if path is options.data:
            training = count - int(count * options.eval if isinstance(options.eval, float) else 0)
    return Lengths(longest=longest, mean=total / count), training


@contextmanager
def with_config(options: Options, notes: list[str]) -> Iterator[Options]:
    """Where the model is a plain size, such as 70B, gives it the config of a Llama with usual proportions."""
    size = None if os.path.lexists(options.model) else _SIZE.fullmatch(options.model)
    if size is None:
        yield options
        return
    parameters = float(size[1]) * _UNITS[size[2].upper()]
    if not _SIZES[0] <= parameters <= _SIZES[1]:
        raise InputError(f"A model of {options.model} parameters is out of range. Name a size from 10M to 2T.")
    config = _llama(parameters)
    notes.append(f"The model is taken to be a Llama of {config.num_hidden_layers} layers, {config.hidden_size:,} wide.")
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        yield replace(options, model=folder)


def _llama(parameters: float) -> Any:
    # A layer has about 13 squares of its width in weights, and there are about 100 of width to a layer.
    hidden = 128 * max(1, round((parameters * 100 / 13) ** (1 / 3) / 128))
    hidden = hidden if hidden < 2048 else 1024 * round(hidden / 1024)
    heads, vocabulary = hidden // 128, min(128_000, max(1000, int(parameters / 16 / hidden)))
    keys = min(heads, 8) if heads % 8 == 0 else heads
    body, attention = parameters - 2 * vocabulary * hidden, 2 * hidden * 128 * (heads + keys)
    layers = max(1, round(body / (attention + 10.5 * hidden**2)))
    return transformers.AutoConfig.for_model(
        "llama",
        hidden_size=hidden,
        intermediate_size=8 * round((body / layers - attention) / (3 * hidden) / 8),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=keys,
        vocab_size=vocabulary,
        max_position_embeddings=1 << 20,
        dtype="bfloat16",
    )
