"""Greedy text from a model or an adapter within a budget, by transformers' own `generate`."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import outgrow as og
from outgrow.comm import Group
from outgrow.errors import InputError
from outgrow.formats.sources import ADAPTER_FILE
from outgrow.llm.data.tokenising import encode_bounded, leading_ids
from outgrow.llm.models.hub import model_file, model_folder, weights_folder
from outgrow.llm.models.lora import adapter_config, with_saved_adapter
from outgrow.llm.models.pretrained import (
    empty_model,
    has_file,
    load_config,
    load_generation_config,
    load_tokenizer,
    positions,
)

# A longer prompt is read in parts, so that its activations stay small.
_PREFILL_TOKENS = 512


class Generator:
    """A frozen model or adapter. Empty until `load`, so that a prompt can be refused before any weight is read."""

    def __init__(self, name: str) -> None:
        is_adapter = has_file(name, "adapter_config.json") and not has_file(name, "config.json")
        adapter = adapter_config(model_folder(name)) if is_adapter else None
        self._name = name
        self._base = adapter.base_model_name_or_path if adapter else name
        if adapter and adapter.revision and not Path(self._base).is_dir():
            self._base += f"@{adapter.revision}"
        try:
            config = load_config(self._base)
        except InputError as error:
            raise InputError(f"{name} is an adapter, and needs its base model. {error}") if adapter else error from None
        self.tokenizer = load_tokenizer(name)
        if self.tokenizer is None and adapter:
            self.tokenizer = load_tokenizer(self._base)
        if self.tokenizer is None:
            raise InputError(f"{name} has no tokenizer, so it cannot read a prompt. Add the tokenizer's files.")
        self.model = empty_model(self._base, config)
        if adapter:
            load_generation_config(name, self.model)
            self.model = with_saved_adapter(self.model, adapter, _adapter_file(name))

    def encode(self, prompt: str, *, system: str | None, chat: bool) -> list[int]:
        """The prompt's tokens, as the model expects them."""
        tokenizer = self.tokenizer
        templated = chat and bool(tokenizer.chat_template)
        try:
            (prompt + (system or "")).encode()
        except UnicodeError:
            raise InputError("The prompt is not valid text. Check the terminal's encoding.") from None
        if system is not None and not templated:
            raise InputError("--system needs a chat template, and none is in use. Put its text in the prompt.")
        if templated:
            turns = [{"role": "system", "content": system}] if system is not None else []
            turns.append({"role": "user", "content": prompt})
            try:
                prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            except Exception as error:  # A template is a program, and can raise anything.
                raise InputError(f"The chat template refused the prompt ({error}). Try --no-chat.") from None
        limit = positions(self.model.config)
        ids = encode_bounded(tokenizer, prompt, limit)
        lead = [] if templated else leading_ids(tokenizer)
        ids = ids if ids[: len(lead)] == lead else lead + ids
        if not ids:
            raise InputError("The prompt is empty. Give the model some text to go on from.")
        if max(ids) >= (known := self.model.config.get_text_config().vocab_size):
            token = tokenizer.decode(max(ids))
            raise InputError(f"The prompt's token {token!r} is outside the model's vocabulary of {known:,}. Remove it.")
        if limit and len(ids) >= limit:
            raise InputError(f"{self._name} has {limit:,} positions, and the prompt leaves none for a reply. Cut it.")
        return ids

    def least_bytes(self, **settings: Any) -> int:
        """The smallest budget that `load` accepts."""
        return int(og.plan(self.model, None, weights=weights_folder(self._base), **settings).min_memory_bytes)

    def load(self, **settings: Any) -> None:
        og.prepare(self.model, None, weights=weights_folder(self._base), **settings)


def _adapter_file(name: str) -> Path:
    if (file := model_file(name, ADAPTER_FILE)) is None:
        raise InputError(f"{name} has no {ADAPTER_FILE}. Save the adapter as safetensors: pickles are never opened.")
    return file


@torch.no_grad()
def greedy(
    model: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    group: Group,
    *,
    use_cache: bool = True,
    deadline: float = math.inf,
    streamer: Any = None,
) -> list[int]:
    """The new tokens, up to and with an end token, or until the `deadline` by `time.monotonic()`.

    All of `group` follow its first rank's tokens and clock, so that they stop together whatever their rounding.
    """
    count = min(max_new_tokens, (positions(model.config) or len(prompt) + max_new_tokens) - len(prompt))
    if count < 1:
        return []
    ids = torch.tensor([prompt], device=model.device)

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        chosen[0, group.gather(int(scores.argmax()))[0]] = 1
        return chosen

    def stop(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor(group.gather(time.monotonic() > deadline)[:1], device=tokens.device)

    modes = {module: module.training for module in model.modules()}
    try:
        output = model.eval().generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=use_cache,
            disable_compile=True,
            pad_token_id=0,
            prefill_chunk_size=_PREFILL_TOKENS if use_cache and len(prompt) > _PREFILL_TOKENS else None,
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([stop]),
            streamer=streamer,
        )
    finally:
        for module, training in modes.items():
            module.training = training
    return list(output[0, len(prompt) :].tolist())


def end_ids(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def working_bytes(config: Any, prompt_tokens: int, max_new_tokens: int) -> int:
    """What `greedy` holds beside the weights, in fp32: keys and values, one layer's activations, and the scores."""
    text = config.get_text_config()

    def size(name: str, default: int) -> int:
        return value if isinstance(value := getattr(text, name, None), int) and value > 0 else default

    tokens = min(prompt_tokens + max_new_tokens, positions(config) or prompt_tokens + max_new_tokens)
    heads, hidden = size("num_attention_heads", 1), size("hidden_size", 1024)
    cache = 2 * size("num_hidden_layers", 1) * size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    row = 4 * size("intermediate_size", 4 * hidden) + 8 * hidden + 2 * prompt_tokens
    return 4 * (tokens * (cache + 4 * hidden) + min(prompt_tokens, _PREFILL_TOKENS) * row + 8 * size("vocab_size", 0))
